"""Rebuilds a fully connected network from its state dict: its layers, their order and its batch norms.

In eval mode a batch normalisation is an affine map, so it is folded into a neighbouring linear layer.
"""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.architectures.mlp import rectifier

ARCH_HINT = "Name its architecture with --arch: a torchvision model, or package.module:factory."
EPSILON = 1e-5  # PyTorch's default. A state dict does not record it.
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky-relu": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "softplus": nn.Softplus,
    "mish": nn.Mish,
    "relu6": nn.ReLU6,
    "hardswish": nn.Hardswish,
    "identity": nn.Identity,
}
_NEVER_NEGATIVE = (nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Softplus)


@dataclass(frozen=True, eq=False)
class _NamedWeights:
    """A layer's place in a state dict. Its name hints at the order in which the layers run."""

    name: str  # its keys, less "weight" or "bias"

    @property
    def stem(self) -> str:
        """The name without its numbers: the same for fc1 and fc2."""
        return re.sub(r"\d+", "#", self.name)

    @property
    def numbers(self) -> list[int]:
        """The numbers in the name, in their order."""
        return [int(number) for number in re.findall(r"\d+", self.name)]


@dataclass(frozen=True, eq=False)
class LinearLayer(_NamedWeights):
    """The weights of one linear layer."""

    weight: Tensor  # (outputs, inputs)
    bias: Tensor  # (outputs,)


@dataclass(frozen=True, eq=False)
class _BatchNorm(_NamedWeights):
    """A batch normalisation in eval mode: x * factor + shift, each (width,) float64."""

    factor: Tensor
    shift: Tensor
    running_mean: Tensor  # (width,), of what it saw in training


def activation_named(text: str) -> nn.Module:
    """The activation called `text`: one of ACTIVATIONS or leaky-relu:SLOPE, in any case, hyphen or none."""
    name, colon, slope = text.strip().lower().replace("_", "").partition(":")
    kind = {key.replace("-", ""): value for key, value in ACTIVATIONS.items()}.get(name.replace("-", ""))
    if kind is not None and not colon:
        return kind()
    try:
        if kind is nn.LeakyReLU and math.isfinite(float(slope)):
            return nn.LeakyReLU(float(slope))
    except ValueError:
        pass
    raise InputError(
        f"There is no activation {text!r}. Use one of {', '.join(ACTIVATIONS)}, or a slope: leaky-relu:0.1."
    )


def precision_of(tensors: Mapping[str, Tensor]) -> torch.dtype:
    """The precision in which these weights run: float64 if they are stored so, and else float32."""
    weights = [tensor for tensor in tensors.values() if tensor.ndim > 1]
    return torch.float64 if any(weight.dtype == torch.float64 for weight in weights) else torch.float32


def as_chain(layers: Sequence[LinearLayer], activation: nn.Module, dtype: torch.dtype) -> nn.Sequential:
    """A network of `layers` with `activation` between them. A single logit z becomes the pair (0, z)."""
    modules: list[nn.Module] = []
    for index, layer in enumerate(layers, 1):
        weight, bias = layer.weight, layer.bias
        if index == len(layers) and len(bias) == 1:
            weight, bias = (torch.cat([torch.zeros_like(part), part]) for part in (weight, bias))
        linear = nn.Linear(weight.shape[1], len(bias), device="meta")
        linear.weight, linear.bias = (
            nn.Parameter(part.to("cpu", dtype, copy=True).contiguous()) for part in (weight, bias)
        )
        modules += [linear, copy.copy(activation)]
    return nn.Sequential(*modules[:-1]).requires_grad_(False).eval()


def read_mlp(
    tensors: Mapping[str, Tensor], ordered: bool, activation: nn.Module, path: Path
) -> tuple[nn.Sequential, list[str]]:
    """The MLP with these weights, and what was assumed. `ordered`: they are in the order of definition."""
    norms, rest = _split_norms(tensors)
    layers, notes = _in_forward_order(_linear_layers(rest, path), ordered, path), list[str]()
    if norms:
        layers, notes = _fold_norms(layers, norms, isinstance(activation, _NEVER_NEGATIVE), path)
    if len(layers[-1].bias) == 1:
        notes.append("Its one output is read as the logit of the second of two classes.")
    return as_chain(layers, activation, precision_of(tensors)), notes


def chain_like(tensors: Mapping[str, Tensor], slope: float) -> nn.Sequential | None:
    """The plain MLP that a module with these weights may be. Only its answers can show that it is."""
    if not all(isinstance(tensor, Tensor) and tensor.ndim <= 2 for tensor in tensors.values()):
        return None
    try:
        return read_mlp(tensors, True, rectifier(slope), Path())[0]
    except InputError:
        return None


def _linear_layers(tensors: Mapping[str, Tensor], path: Path) -> list[LinearLayer]:
    """The linear layers in `tensors`. Each tensor must belong to one: ignoring it would change the model."""
    layers, unused = [], dict(tensors)
    for key, weight in tensors.items():
        if (
            not weight.is_floating_point()
            or weight.ndim != 2
            or not weight.numel()
            or not key.endswith("weight")
        ):
            continue
        name = key.removesuffix("weight")
        bias = unused.pop(f"{name}bias", weight.new_zeros(len(weight)))
        if bias.shape != weight.shape[:1]:
            raise InputError(
                f"In {path}, {name}bias has shape {tuple(bias.shape)}, but {key} has {len(weight)} rows."
            )
        layers.append(LinearLayer(name, unused.pop(key), bias))
    if unused or not layers:
        found = f"it holds {', '.join(list(unused)[:3])}" if unused else "it is empty"
        raise InputError(f"{path} is not a plain MLP: {found}. {ARCH_HINT}")
    return layers


def _in_forward_order(layers: list[LinearLayer], ordered: bool, path: Path) -> list[LinearLayer]:
    """The layers from input to output: by their names' numbers, else the file's order, else their shapes."""
    candidates = []
    if len({layer.stem for layer in layers}) == 1:
        candidates.append(sorted(layers, key=attrgetter("numbers")))
    if ordered:
        candidates.append(layers)
    by_shape = [chain for first in layers if (chain := _chain_from(first, layers))]
    if len(by_shape) == 1:
        candidates += by_shape
    for candidate in candidates:
        if all(len(before.bias) == after.weight.shape[1] for before, after in pairwise(candidate)):
            return candidate
    shapes = ", ".join(f"{layer.name}weight {tuple(layer.weight.shape)}" for layer in layers)
    raise InputError(f"The layers in {path} form no clear chain: {shapes}. {ARCH_HINT}")


def _chain_from(first: LinearLayer, layers: Sequence[LinearLayer]) -> list[LinearLayer] | None:
    """All layers in the one order that fits after `first`, keeping fc1, fc2, ... in order."""
    chain = [first]
    rest = sorted((layer for layer in layers if layer is not first), key=attrgetter("numbers"))
    while rest:
        width = len(chain[-1].bias)
        fitting = [layer for layer in rest if layer.weight.shape[1] == width]
        # A square layer must come before the one that leaves this width.
        fitting = [layer for layer in fitting if len(layer.bias) == width] or fitting
        if len({layer.stem for layer in fitting}) != 1:
            return None
        chain.append(fitting[0])
        rest = [layer for layer in rest if layer is not fitting[0]]
    return chain


def _split_norms(tensors: Mapping[str, Tensor]) -> tuple[list[_BatchNorm], dict[str, Tensor]]:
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
        norms.append(_BatchNorm(name, factor, shift, mean))
    return sorted(norms, key=lambda norm: norm.numbers), rest


def _fold_norms(
    layers: Sequence[LinearLayer], norms: Sequence[_BatchNorm], rectified: bool, path: Path
) -> tuple[list[LinearLayer], list[str]]:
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


def _places(layers: Sequence[LinearLayer], norms: Sequence[_BatchNorm], path: Path) -> list[int]:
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


def _before_activation(norm: _BatchNorm, layer: LinearLayer, rectified: bool) -> bool:
    if rectified and (norm.running_mean < 0).any():
        return True
    if norm.stem == layer.stem:  # in one Sequential, whose numbers show whether something lies between
        return norm.numbers == [*layer.numbers[:-1], layer.numbers[-1] + 1]
    # Means that are all positive came through the ReLU. Those that are all 0 were never trained.
    return not (rectified and (norm.running_mean > 0).any())
