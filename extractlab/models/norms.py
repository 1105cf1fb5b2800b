"""Folds an MLP's batch normalisation into its linear layers: in eval mode it is an affine map."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from extractlab.errors import InputError
from extractlab.models.linear import ARCH_HINT, Layer, Named

EPSILON = 1e-5  # PyTorch's default. A state dict does not record it.


@dataclass(frozen=True, eq=False)
class Norm(Named):
    """x * factor + shift, each (width,) float64."""

    factor: Tensor
    shift: Tensor
    means: Tensor  # of what it saw in training


def split_norms(tensors: Mapping[str, Tensor]) -> tuple[list[Norm], dict[str, Tensor]]:
    """The batch normalisations, and all other tensors."""
    norms, rest = [], dict(tensors)
    for key, mean in tensors.items():
        name = key.removesuffix("running_mean")
        parts = [tensors.get(name + part) for part in ("running_var", "weight", "bias")]
        if (
            name == key
            or parts[0] is None
            or any(p is not None and p.shape != (mean.numel(),) for p in parts)
        ):
            continue
        del rest[key]
        rest.pop(f"{name}num_batches_tracked", None)
        factor = (rest.pop(f"{name}running_var").double() + EPSILON).rsqrt()
        factor = factor * rest.pop(f"{name}weight", factor.new_ones(())).double()
        shift = rest.pop(f"{name}bias", factor.new_zeros(())).double() - mean.double() * factor
        norms.append(Norm(name, factor, shift, mean))
    return sorted(norms, key=lambda norm: norm.numbers), rest


def fold_norms(
    layers: Sequence[Layer], norms: Sequence[Norm], rectified: bool, path: Path
) -> tuple[list[Layer], list[str]]:
    """`layers` with `norms` folded in, and what was assumed. `rectified`: no activation is below 0."""
    folded = [replace(layer, weight=layer.weight.double(), bias=layer.bias.double()) for layer in layers]
    sides = set()
    for norm, place in zip(norms, _places(layers, norms, path), strict=True):
        hidden = 0 < place < len(layers)
        before = _before_activation(norm, layers[place - 1], rectified) if hidden else place > 0
        if hidden:
            sides.add("before" if before else "after")
        if before:
            layer = folded[place - 1]
            weight, bias = layer.weight * norm.factor[:, None], layer.bias * norm.factor + norm.shift
        else:
            layer = folded[place]
            weight, bias = layer.weight * norm.factor, layer.bias + layer.weight @ norm.shift
        folded[place - before] = replace(layer, weight=weight, bias=bias)
    where = f", {' and '.join(sorted(sides))} the activation" if sides else ""
    return folded, [
        f"Batch normalisation was taken to use its running statistics and ε = {EPSILON:g}{where}."
    ]


def _places(layers: Sequence[Layer], norms: Sequence[Norm], path: Path) -> list[int]:
    """For each norm, the number of linear layers that run before it."""
    widths = [layers[0].weight.shape[1], *(len(layer.bias) for layer in layers)]
    places: list[int] = []
    for index, norm in enumerate(norms):
        fitting = [place for place, width in enumerate(widths) if width == len(norm.factor)]
        siblings = [layer for layer in layers if layer.stem == norm.stem]
        if siblings and siblings == list(layers[: len(siblings)]):
            place = sum(layer.numbers < norm.numbers for layer in siblings)
        elif len(fitting) == 1:
            place = fitting[0]
        elif [len(other.factor) for other in norms] == widths[1:-1] and len({n.stem for n in norms}) == 1:
            place = index + 1
        else:
            namesakes = [at for at, layer in enumerate(layers, 1) if layer.numbers == norm.numbers]
            place = namesakes[0] if len(namesakes) == 1 else -1
        if place not in fitting or place in places:
            raise InputError(f"{path} does not show where {norm.name.rstrip('.')} runs. {ARCH_HINT}")
        places.append(place)
    return places


def _before_activation(norm: Norm, layer: Layer, rectified: bool) -> bool:
    if rectified and (norm.means < 0).any():
        return True
    if norm.stem == layer.stem:  # in one Sequential, whose numbers show whether something lies between
        return norm.numbers == [*layer.numbers[:-1], layer.numbers[-1] + 1]
    # Means that are all positive came through the ReLU. Those that are all 0 were never trained.
    return not (rectified and (norm.means > 0).any())
