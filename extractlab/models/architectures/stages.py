"""The shape of a plain convolutional network without its weights, as an owner may grant it to an attacker."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.rows.pictures import Image

NO_CHAIN = (
    "Only the architecture of a PyTorch module that is a chain of Conv2d layers, with any pooling, and then "
    "Linear layers can be granted. Leave it out, and the attack looks for one itself."
)


@dataclass(frozen=True)
class ConvStage:
    """A convolution, and the max pooling that follows it."""

    channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    pooling: int = 1


@dataclass(frozen=True)
class Shape:
    """Convolutions, and then dense hidden layers."""

    stages: tuple[ConvStage, ...]
    widths: tuple[int, ...]
    image: Image | None = None  # what the first convolution reads, channel by channel


def shape_of(network: nn.Module, run: Callable[[Tensor], object], input_dim: int) -> Shape:
    """The shape of the layers of `network` that `run` passes a flat row through. They must be a chain."""
    calls: list[tuple[nn.Module, torch.Size, torch.Size]] = []  # with the shapes that each read and made
    hooks = [
        each.register_forward_hook(lambda layer, x, y: calls.append((layer, x[0].shape, y.shape)))
        for each in network.modules()
        if isinstance(each, nn.Conv2d | nn.Linear)
    ]
    try:
        run(torch.zeros(1, input_dim, dtype=torch.float64))
    finally:
        for hook in hooks:
            hook.remove()
    stages = [
        _stage(layer, made, read)
        for (layer, _, made), (_, read, _) in pairwise(calls)
        if isinstance(layer, nn.Conv2d)
    ]
    dense = [layer for layer, _, _ in calls[len(stages) :] if isinstance(layer, nn.Linear)]
    if not stages or len(stages) + len(dense) != len(calls) or calls[0][1].numel() != input_dim:
        raise InputError(NO_CHAIN)
    return Shape(tuple(stages), tuple(layer.out_features for layer in dense[:-1]), Image(*calls[0][1][-3:]))


def _stage(layer: nn.Conv2d, made: torch.Size, read: torch.Size) -> ConvStage:
    """The pooling shows in how much smaller than what it `made` is what the next layer `read`."""
    channels, height, width = made[-3:]
    poolings = {
        channels * (height // each) * (width // each): each for each in range(min(height, width), 0, -1)
    }
    if read.numel() not in poolings or layer.groups > 1 or layer.dilation != (1, 1):
        raise InputError(NO_CHAIN)
    kernel, stride = ((pair[0], pair[1]) for pair in (layer.kernel_size, layer.stride))
    half = (kernel[0] // 2, kernel[1] // 2) if layer.padding == "same" else (0, 0)
    padding = half if isinstance(layer.padding, str) else (layer.padding[0], layer.padding[1])
    return ConvStage(channels, kernel, stride, padding, poolings[read.numel()])
