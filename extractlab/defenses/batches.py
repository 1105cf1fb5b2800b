"""Runs networks on rows that may be many, held as bytes, and on another device."""

import torch
from torch import Tensor, nn

# Input values in a batch. That is 170 CIFAR images, on which a ResNet-20's gradient takes under 1 GB.
BATCH_VALUES = 2**19


def batch_rows(x: Tensor) -> int:
    """How many rows of `x`, (n, d), make a batch."""
    return max(1, BATCH_VALUES // x.shape[1])


def as_input(network: nn.Module, x: Tensor) -> Tensor:
    """`x` in the precision of the network's weights, and on their device."""
    return x.to(next(network.parameters()))


@torch.no_grad()
def outputs(network: nn.Module, x: Tensor) -> Tensor:
    """(n, d) -> (n, K) float64, on the device of `x`."""
    parts = [network(as_input(network, batch)) for batch in x.split(batch_rows(x))]
    return torch.cat(parts).to(x.device, torch.float64)
