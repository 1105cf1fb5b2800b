"""Runs a network on any number of rows, in bounded memory."""

import torch
from torch import Tensor, nn

# Input values in a batch. A convolution's maps are many times larger than its input, and should stay cached.
DENSE_BATCH_VALUES = 2**24
CPU_IMAGE_BATCH_VALUES = 2**17
GPU_IMAGE_BATCH_VALUES = 2**21


def batch_rows(network: nn.Module, input_dim: int) -> int:
    """How many rows `network` should take at a time."""
    convolution = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    if convolution is None:
        return max(1, DENSE_BATCH_VALUES // input_dim)
    values = CPU_IMAGE_BATCH_VALUES if convolution.weight.is_cpu else GPU_IMAGE_BATCH_VALUES
    return max(1, values // input_dim)


@torch.no_grad()
def outputs(network: nn.Module, x: Tensor) -> Tensor:
    """The logits of a network that casts its own rows, as a Blueprint's do: (n, d) -> (n, K), beside `x`."""
    device = next(network.parameters()).device
    batches = x.split(batch_rows(network, x.shape[1]))
    return torch.cat([network(batch.to(device)).to(x.device) for batch in batches])
