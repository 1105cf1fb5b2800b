"""Using a row whose weights are partly unknown, by getting at least its on and off right.

A weight stays unknown when the neuron never switches where that feature shows. So wherever it shows, the
neuron is either off, and the weight does not matter, or on, and the next layer can make up for a wrong one
by reading the feature directly. All that is needed is a weight that keeps the neuron in its true state.
Walks give that state: along one that does not cross the neuron, it is the same as where the row is known.
"""

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TINY, add_at, identity, where
from extractlab.attacks.cryptanalysis.prefix import EstimatedLayer, with_bias
from extractlab.attacks.cryptanalysis.settings import PersistentSettings


def gated(layer: EstimatedLayer, ends: Tensor, chain: Tensor, settings: PersistentSettings) -> EstimatedLayer:
    """The layer with its unknown weights chosen, and no longer counted as doubt.

    `ends` holds the features at both ends of the segments, (2, s, m), and `chain` their walks, (s,).
    """
    features, walks = with_bias(ends).flatten(0, 1), chain.unique(return_inverse=True)[1].repeat(2)
    rows, spreads = layer.rows.clone(), layer.spread.clone()
    for index in where(spreads.flatten(1).norm(dim=1) > settings.unknown_spread).tolist():
        axes, sizes, _ = torch.linalg.svd(spreads[index])
        unknown = (axes * sizes)[:, sizes > settings.unknown_spread]
        spreads[index] = axes * sizes * (sizes <= settings.unknown_spread)
        error = (features @ layer.spread[index]).norm(dim=1).clamp_min(TINY)
        values, sensitivity = features @ rows[index] / error, features @ unknown / error[:, None]
        rows[index] += unknown @ _shift(values, sensitivity, walks, settings)
    return EstimatedLayer(rows, spreads)


def _shift(values: Tensor, sensitivity: Tensor, walks: Tensor, settings: PersistentSettings) -> Tensor:
    """Choose the unknown weights, in units of their prior, that keep the neuron on one side along each walk.

    They change its (n,) `values` by `sensitivity @ shift`.
    """
    above, below = (
        _any_in_walk(side, walks) for side in (values > settings.confident, values < -settings.confident)
    )
    open_points = (
        (values.abs() <= 3 * settings.confident) & (sensitivity.norm(dim=1) > 0.5) & ~(above & below)
    )
    side = above.double() - below.double()
    shift = _logistic(values[open_points], sensitivity[open_points], side[open_points], settings)
    # Walks that never touch known ground take the side that the others suggest.
    leaning = add_at(torch.zeros_like(values), walks, (values + sensitivity @ shift).tanh())[walks].sign()
    side = torch.where(side == 0, leaning, side)
    return _logistic(values[open_points], sensitivity[open_points], side[open_points], settings)


def _any_in_walk(mask: Tensor, walks: Tensor) -> Tensor:
    return torch.zeros_like(walks).index_add_(0, walks, mask.long())[walks] > 0


def _logistic(values: Tensor, sensitivity: Tensor, side: Tensor, settings: PersistentSettings) -> Tensor:
    """Fit the shift that puts each value on its `side`, by ridge logistic regression."""
    values, sensitivity = settings.sharpness * side * values, settings.sharpness * side[:, None] * sensitivity
    shift = sensitivity.new_zeros(sensitivity.shape[1])

    def loss(shift: Tensor) -> Tensor:
        return torch.nn.functional.softplus(-values - sensitivity @ shift).sum() + shift @ shift / 2

    for _ in range(settings.newton_steps):
        wrong = torch.sigmoid(-values - sensitivity @ shift)
        hessian = (sensitivity.T * wrong * (1 - wrong)) @ sensitivity + identity(len(shift), shift)
        step = torch.linalg.solve(hessian, wrong @ sensitivity - shift)
        shift = min(
            (shift + step * length for length in (1.0, 0.25, 0.05, 0.0)), key=lambda trial: float(loss(trial))
        )
    return shift
