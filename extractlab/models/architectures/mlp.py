"""Fully connected networks, and the input scaling that lets one recipe train them on any table."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from extractlab.models.architectures.rule_sum import RuleSum
from extractlab.seeds import seeded

# In the paper the defender's proxy and the attacker's student share one architecture. So do ours.
STUDENT_HIDDEN = (64, 64)
CACHED_ROWS = 1024


def rectifier(slope: float) -> nn.Module:
    """A ReLU, or a Leaky ReLU if `slope` is not 0."""
    return nn.LeakyReLU(slope) if slope else nn.ReLU()


def mlp(
    widths: Sequence[int], *, seed: int = 0, slope: float = 0.0, dtype: torch.dtype = torch.float32
) -> nn.Sequential:
    """Linear layers through `widths`, input first, with ReLU between (Leaky ReLU if `slope` is not 0)."""
    layers: list[nn.Module] = []
    with seeded(seed, "weights"):
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs, dtype=dtype), rectifier(slope)]
    return nn.Sequential(*layers[:-1])


def layer_widths(network: nn.Module) -> tuple[int, ...]:
    """The widths of a fully connected network, input first. A sum of rules has its input and its output."""
    for layer in network.modules():
        if isinstance(layer, RuleSum):
            return layer.features, layer.classes
    linear = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    return (linear[0].in_features, *(layer.out_features for layer in linear))


def is_plain(network: nn.Module) -> bool:
    """Whether `network` is a chain of Linear layers with ReLU or Leaky ReLU between them."""
    layers = list(network) if isinstance(network, nn.Sequential) else []
    return (
        len(layers) % 2 == 1
        and all(isinstance(layer, nn.Linear) for layer in layers[::2])
        and all(isinstance(layer, nn.ReLU | nn.LeakyReLU) for layer in layers[1::2])
    )


def slope_of(network: nn.Module) -> float:
    """The slope below zero of the network's first Leaky ReLU, or 0 if it has none."""
    return next((layer.negative_slope for layer in network.modules() if isinstance(layer, nn.LeakyReLU)), 0.0)


def lean_forward(network: nn.Sequential, x: Tensor) -> Tensor:
    """A plain network's outputs, to rounding and without gradients, in under half the time.

    It works in place, on blocks that stay in the cache, with a column for each row: narrow weights multiply
    those far faster.
    """
    blocks = x.split(CACHED_ROWS) if x.is_cpu else (x,)
    return torch.cat([_columns_forward(network, block.T).T for block in blocks]).contiguous()


def _columns_forward(network: nn.Sequential, x: Tensor) -> Tensor:
    for layer in network:
        if isinstance(layer, nn.Linear):
            x = layer.weight.mm(x)
            x = x if layer.bias is None else x.add_(layer.bias[:, None])
        else:
            x = x.relu_() if isinstance(layer, nn.ReLU) else layer(x)
    return x
