"""Lines a copy's neurons up with the victim's, hidden layer by hidden layer, and measures how they differ."""

import math
from dataclasses import dataclass
from typing import TypeGuard

import scipy  # its parts load on first use, so a worker that only trains students does not wait for them
import torch
from torch import Tensor, nn

from extractlab.models.architectures.mlp import is_plain, slope_of
from extractlab.models.architectures.mlp_weights import ACTIVATIONS
from extractlab.rows.numbers import feature_scales

# Two neurons are one if their pre-activations, each in units of its own spread, differ by less than this in
# root mean square. That is a correlation above 0.9987, and switching surfaces that lie together too.
SAME_NEURON = 0.05
# Far above rounding and far below any real difference: a victim may hold both a neuron and its mirror image.
FLIP_TIE = 1e-9


@dataclass(frozen=True)
class LayerAlignment:
    """One hidden layer of the victim, against the copy's layer at the same depth."""

    neurons: int
    found: int
    wrong_signs: int  # among those found
    row_error: float | None  # the largest among those found; None if none was
    dead: int  # of the victim's neurons: off on every sample input
    persistent: int  # ... and on for every one
    copy_neurons: int
    copy_persistent: int  # the copy's units that match no neuron, and are linear on the sample
    span_angle: float | None  # radians; None unless both sides have such units


@dataclass(frozen=True)
class _Layer:
    weight: Tensor  # (w, m)
    bias: Tensor  # (w,)
    inputs: Tensor  # (n, m)
    values: Tensor  # (n, w) pre-activations
    activation: nn.Module

    @property
    def bends(self) -> bool:
        """Whether its units are linear on either side of zero."""
        return isinstance(self.activation, nn.ReLU | nn.LeakyReLU)

    def always(self, on: bool) -> Tensor:
        """The units that are on, or off, for every input: (w,) bool. A smooth unit is never either."""
        return ((self.values > 0) == on).all(0) & self.bends

    def linear_units(self, matched: Tensor) -> Tensor:
        """The unmatched units that never switch and still pass a signal on: (w,) bool."""
        linear = self.always(True) | (self.always(False) & bool(slope_of(self.activation)))
        return linear.index_fill(0, matched, False)


@dataclass(frozen=True)
class _Pairs:
    """Unit `copy[i]` is `scale[i]` times neuron `victim[i]`, up to sign. All are (p,)."""

    victim: Tensor
    copy: Tensor
    scale: Tensor


def is_chain(network: object) -> TypeGuard[nn.Sequential]:
    """Whether it is Linear layers with one activation between them, as `align` needs."""
    layers = list(network) if isinstance(network, nn.Sequential) else []
    kinds = {type(layer) for layer in layers[1::2]}
    linear = len(layers) % 2 == 1 and all(isinstance(layer, nn.Linear) for layer in layers[::2])
    return linear and (
        is_plain(nn.Sequential(*layers)) or (len(kinds) == 1 and kinds <= set(ACTIVATIONS.values()))
    )


@torch.no_grad()
def align(copy: nn.Sequential, victim: nn.Sequential, inputs: Tensor) -> tuple[LayerAlignment, ...]:
    """One entry for each hidden layer of `victim`. `inputs`, (n, d), are typical rows, with n far above d."""
    inputs = inputs.to("cpu", torch.float64)
    features = torch.arange(inputs.shape[1])
    below = _Pairs(features, features, torch.ones_like(inputs[0]))
    copied, layers = _hidden_layers(copy, inputs), []
    for depth, true in enumerate(_hidden_layers(victim, inputs)):
        absent = _Layer(true.weight[:0], true.bias[:0], true.inputs, true.values[:, :0], nn.ReLU())
        layer, below = _compare(copied[depth] if depth < len(copied) else absent, true, below)
        layers.append(layer)
    return tuple(layers)


def _hidden_layers(network: nn.Sequential, x: Tensor) -> list[_Layer]:
    """A network's hidden layers in float64, with the first restated for standardised features.

    In raw units, the weights of a feature with a large scale are so small that no error in them would show.
    """
    activation = next((module for module in network if not isinstance(module, nn.Linear)), nn.ReLU())
    layers: list[_Layer] = []
    for linear in [module for module in network if isinstance(module, nn.Linear)][:-1]:
        weight = linear.weight.to(x)
        bias = x.new_zeros(len(weight)) if linear.bias is None else linear.bias.to(x)
        if not layers:
            centre, scale = x.mean(0), feature_scales(x)
            weight, bias, x = weight * scale, bias + weight @ centre, (x - centre) / scale
        layers.append(_Layer(weight, bias, x, x @ weight.T + bias, activation))
        x = activation(layers[-1].values.clone())  # it may work in place
    return layers


def _compare(copy: _Layer, true: _Layer, below: _Pairs) -> tuple[LayerAlignment, _Pairs]:
    true_rows, copy_rows = _rows(true, below.victim, 1.0), _rows(copy, below.copy, below.scale)
    true_length, copy_length = true_rows[:, :-1].norm(dim=1), copy_rows[:, :-1].norm(dim=1)
    distance, flipped = _distances(copy, true, below)
    # A row with no weight on any matched neuron below has nothing that could be compared.
    close = (distance < SAME_NEURON) & (true_length[:, None] > 0) & (copy_length > 0)
    assigned = scipy.optimize.linear_sum_assignment(torch.where(close, distance, 1.0).numpy())
    neurons, units = (torch.from_numpy(side) for side in assigned)
    found = close[neurons, units]
    neurons, units = neurons[found], units[found]
    wrong = flipped[neurons, units]
    signed_length = torch.where(wrong, -copy_length[units], copy_length[units])
    errors = copy_rows[units] / signed_length[:, None] - true_rows[neurons] / true_length[neurons, None]
    carriers, odd = (
        copy.linear_units(units),
        isinstance(true.activation, nn.Tanh),
    )  # whose signs do not matter
    layer = LayerAlignment(
        neurons=len(true.bias),
        found=len(neurons),
        wrong_signs=0 if odd else int(wrong.sum()),
        row_error=float(errors.abs().max()) if len(neurons) else None,
        dead=int(true.always(False).sum()),
        persistent=int(true.always(True).sum()),
        copy_neurons=len(copy.bias),
        copy_persistent=int(carriers.sum()),
        span_angle=_span_angle(_signals(copy, carriers), _signals(true, true.linear_units(neurons))),
    )
    return layer, _Pairs(
        neurons, units, (signed_length if odd else copy_length[units]) / true_length[neurons]
    )


def _rows(layer: _Layer, matched: Tensor, scale: Tensor | float) -> Tensor:
    """The weights on the `matched` inputs, then the bias: (w, p + 1).

    The mean of what the other inputs add goes into the bias. That cancels the lift of a persistent unit,
    and makes a neuron that is missing below, or one too many, count as an error.
    """
    others = layer.inputs.mean(0).index_fill(0, matched, 0.0)
    return torch.column_stack([layer.weight[:, matched] * scale, layer.bias + layer.weight @ others])


def _distances(copy: _Layer, true: _Layer, below: _Pairs) -> tuple[Tensor, Tensor]:
    """The distance from each neuron to each unit of the copy, and whether flipping is nearer: (w, w')."""
    # A wrong sign below distorts every pre-activation above it, and is already counted where it is.
    mended = copy.inputs.index_copy(1, below.copy, true.inputs[:, below.victim] * below.scale)
    target = _in_spreads(true.values)
    candidates = [_in_spreads(values) for values in (copy.values, mended @ copy.weight.T + copy.bias)]
    straight, mirrored = (
        torch.stack(
            [torch.cdist(target, sign * c, compute_mode="donot_use_mm_for_euclid_dist") for c in candidates]
        )
        .nan_to_num(math.inf, math.inf)
        .amin(0)
        for sign in (1, -1)
    )
    mirrored = mirrored + FLIP_TIE
    return straight.minimum(mirrored), mirrored < straight


def _in_spreads(values: Tensor) -> Tensor:
    """The values, scaled so that distances are root mean squares: (n, w) -> (w, n)."""
    return (values / (values - values.mean(0)).norm(dim=0)).T.contiguous()


def _signals(layer: _Layer, units: Tensor) -> Tensor:
    """What the `units` carry, centred and of length 1: (n, p). Unlike rows, this needs no common basis."""
    signals = (layer.inputs - layer.inputs.mean(0)) @ layer.weight[units].T
    signals = signals / signals.norm(dim=0)
    return signals[:, signals.isfinite().all(0)]


def _span_angle(copy: Tensor, true: Tensor) -> float | None:
    if not (copy.shape[1] and true.shape[1]):
        return None
    carried, needed = scipy.linalg.orth(copy.numpy()), scipy.linalg.orth(true.numpy())
    # Principal angles pair up only as many directions as the smaller span has, and would hide the rest.
    if carried.shape[1] < needed.shape[1]:
        return math.pi / 2
    return float(scipy.linalg.subspace_angles(carried, needed).max())
