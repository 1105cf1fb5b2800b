"""Runs a network on any number of rows, in bounded memory."""

from itertools import chain

import torch
from torch import Tensor, nn

from extractlab.rows.numbers import Standardise

# Input values in a batch. A convolution's maps are many times larger than its input, and should stay cached.
DENSE_BATCH_VALUES = 2**24
CPU_IMAGE_BATCH_VALUES = 2**17
GPU_IMAGE_BATCH_VALUES = 2**21
# For any other work on rows. That is 170 CIFAR images, on which a ResNet-20's gradient takes under 1 GB.
CHUNK_VALUES = 2**19


def chunk_rows(x: Tensor) -> int:
    """How many rows of `x`, (n, d), to take at a time where no network says."""
    return max(1, CHUNK_VALUES // x.shape[1])


def batch_rows(network: nn.Module, input_dim: int) -> int:
    """How many rows `network` should take at a time."""
    convolution = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    if convolution is None:
        return max(1, DENSE_BATCH_VALUES // input_dim)
    values = CPU_IMAGE_BATCH_VALUES if convolution.weight.is_cpu else GPU_IMAGE_BATCH_VALUES
    return max(1, values // input_dim)


def as_input(network: nn.Module, x: Tensor) -> Tensor:
    """`x` on the network's device and in its precision. One that standardises first needs all the digits."""
    weight, first = next(chain(network.parameters(), network.buffers())), network
    while isinstance(first, nn.Sequential):
        first = next(iter(first))
    return x.to(weight.device) if isinstance(first, Standardise) else x.to(weight)


@torch.no_grad()
def outputs(network: nn.Module, x: Tensor, rows: int | None = None) -> Tensor:
    """A network's outputs, (n, d) -> (n, K) float64, on the device of `x`, `rows` at a time if given."""
    parts = [network(as_input(network, batch)) for batch in x.split(rows or batch_rows(network, x.shape[1]))]
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(x.device, torch.float64)
