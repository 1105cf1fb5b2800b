"""Using a row whose weights are partly unknown, by getting at least its on and off right.

A weight stays unknown when the neuron never switches where that feature shows. So wherever it shows, the
neuron is either off, and the weight does not matter, or on, and the next layer can make up for a wrong one
by reading the feature directly. All that is needed is a weight that keeps the neuron in its true state.
Walks give that state: along one that does not cross the neuron, it is the same as where the row is known.
"""

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TINY, identity, where
from extractlab.attacks.cryptanalysis.prefix import Layer, with_bias

UNKNOWN = 0.02  # the spread, in a row whose gradient has length 1, of a direction that no dual has seen
CONFIDENT = 1.5  # standard errors
SHARPNESS = 8.0  # of the logistic loss, per standard error
NEWTON_STEPS = 6


def gated(layer: Layer, ends: Tensor, chain: Tensor) -> Layer:
    """The layer with its unknown weights chosen, and no longer counted as doubt.

    `ends` holds the features at both ends of the segments, (2, s, m), and `chain` their walks, (s,).
    """
    features, walks = with_bias(ends).flatten(0, 1), chain.unique(return_inverse=True)[1].repeat(2)
    rows, spreads = layer.rows.clone(), layer.spread.clone()
    for index in where(spreads.flatten(1).norm(dim=1) > UNKNOWN).tolist():
        axes, sizes, _ = torch.linalg.svd(spreads[index])
        unknown = (axes * sizes)[:, sizes > UNKNOWN]
        spreads[index] = axes * sizes * (sizes <= UNKNOWN)
        error = (features @ layer.spread[index]).norm(dim=1).clamp_min(TINY)
        values, reach = features @ rows[index] / error, features @ unknown / error[:, None]
        rows[index] += unknown @ _shift(values, reach, walks)
    return Layer(rows, spreads)


def _shift(values: Tensor, reach: Tensor, walks: Tensor) -> Tensor:
    """The unknown part, in units of its prior, that keeps `values + reach @ shift` on one side along each
    walk."""
    above, below = (_any_in_walk(side, walks) for side in (values > CONFIDENT, values < -CONFIDENT))
    open_points = (values.abs() <= 3 * CONFIDENT) & (reach.norm(dim=1) > 0.5) & ~(above & below)
    side = above.double() - below.double()
    shift = _logistic(values[open_points], reach[open_points], side[open_points])
    # Walks that never touch known ground take the side that the others suggest.
    leaning = torch.zeros_like(values).index_add_(0, walks, (values + reach @ shift).tanh())[walks].sign()
    side = torch.where(side == 0, leaning, side)
    return _logistic(values[open_points], reach[open_points], side[open_points])


def _any_in_walk(mask: Tensor, walks: Tensor) -> Tensor:
    return torch.zeros_like(walks).index_add_(0, walks, mask.long())[walks] > 0


def _logistic(values: Tensor, reach: Tensor, side: Tensor) -> Tensor:
    values, reach = SHARPNESS * side * values, SHARPNESS * side[:, None] * reach
    shift = reach.new_zeros(reach.shape[1])

    def loss(shift: Tensor) -> Tensor:
        return torch.nn.functional.softplus(-values - reach @ shift).sum() + shift @ shift / 2

    for _ in range(NEWTON_STEPS):
        wrong = torch.sigmoid(-values - reach @ shift)
        hessian = (reach.T * wrong * (1 - wrong)) @ reach + identity(len(shift), shift)
        step = torch.linalg.solve(hessian, wrong @ reach - shift)
        shift = min(
            (shift + step * length for length in (1.0, 0.25, 0.05, 0.0)), key=lambda trial: float(loss(trial))
        )
    return shift
