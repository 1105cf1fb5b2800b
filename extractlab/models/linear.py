"""Finds the linear layers in a state dict, and the order in which they run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from pathlib import Path

from torch import Tensor

from extractlab.errors import InputError

ARCH_HINT = "Name its architecture with --arch: a torchvision model, or package.module:factory."


@dataclass(frozen=True, eq=False)
class Named:
    name: str  # its keys, less "weight" or "bias"

    @property
    def stem(self) -> str:
        """The name without its numbers: the same for fc1 and fc2."""
        return re.sub(r"\d+", "#", self.name)

    @property
    def numbers(self) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", self.name)]


@dataclass(frozen=True, eq=False)
class Layer(Named):
    weight: Tensor  # (outputs, inputs)
    bias: Tensor  # (outputs,)


def read_layers(tensors: Mapping[str, Tensor], ordered: bool, path: Path) -> list[Layer]:
    """The layers from input to output. `ordered` says that `tensors` is in the order of definition."""
    return _in_forward_order(_linear_layers(tensors, path), ordered, path)


def _linear_layers(tensors: Mapping[str, Tensor], path: Path) -> list[Layer]:
    """Every tensor must belong to a linear layer: ignoring one would audit a different model."""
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
        layers.append(Layer(name, unused.pop(key), bias))
    if unused or not layers:
        found = f"it holds {', '.join(list(unused)[:3])}" if unused else "it is empty"
        raise InputError(f"{path} is not a plain MLP: {found}. {ARCH_HINT}")
    return layers


def _in_forward_order(layers: list[Layer], ordered: bool, path: Path) -> list[Layer]:
    """By the numbers in the names, else by the order in the file, else by shapes that leave no doubt."""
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


def _chain_from(first: Layer, layers: Sequence[Layer]) -> list[Layer] | None:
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
