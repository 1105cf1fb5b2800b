"""Random victims whose structure is known, as the cryptanalytic literature builds them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import nn

from extractlab.models.architectures.mlp import rectifier

CALIBRATION_ROWS = 20_000
PERSISTENT_SHIFT = 25.0  # standard deviations added to a bias, so that its neuron is always on


def balanced(
    widths: Sequence[int], seed: int, *, slope: float = 0.0, persistent: Mapping[int, int] | None = None
) -> nn.Sequential:
    """A float64 network in which every neuron is on for half of all N(0, 1) inputs.

    Weight matrices are orthonormal, scaled so that a layer's output has mean norm 1. `persistent` maps a
    hidden layer, counted from 1, to how many of its first neurons are always on instead.
    """
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(CALIBRATION_ROWS, widths[0], generator=generator, dtype=torch.float64)
    layers: list[nn.Module] = []
    for depth, (fan_in, fan_out) in enumerate(pairwise(widths), 1):
        size = max(fan_in, fan_out)
        square = torch.randn(size, size, generator=generator, dtype=torch.float64)
        weight = torch.linalg.qr(square).Q[:fan_out, :fan_in]
        weight = weight / ((x - x.mean(0)) @ weight.T).norm(dim=1).mean()
        z = x @ weight.T
        bias = -z.median(0).values
        planted = (persistent or {}).get(depth, 0)
        bias[:planted] += PERSISTENT_SHIFT * z.std(0)[:planted]
        linear = nn.utils.skip_init(nn.Linear, fan_in, fan_out, dtype=torch.float64)
        linear.load_state_dict({"weight": weight, "bias": bias})
        layers += [linear, rectifier(slope)]
        x = layers[-1](z + bias)
    return nn.Sequential(*layers[:-1]).requires_grad_(False).eval()
