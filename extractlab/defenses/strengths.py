"""Chooses the strengths to try. They have no common scale, so they come from the victim's flip thresholds."""

from collections.abc import Sequence

import torch
from torch import Tensor

# The edge of the paper's inert window, its phase transition, and the onset of its saturation.
REGIME_QUANTILES = (0.05, 0.5, 0.8)
# Far enough past the last regime that the margin budget, not the strength, limits nearly every row.
SATURATION_FACTOR = 10


def strength_grid(thresholds: Tensor, quantiles: Sequence[float] = REGIME_QUANTILES) -> tuple[float, ...]:
    """Rising strengths, to two digits: `quantiles` of the `thresholds`, (n,), then one that saturates."""
    usable = thresholds[thresholds.isfinite() & (thresholds > 0)]
    if len(usable) == 0:  # no strength changes a label, so one is as good as another
        usable = thresholds.new_ones(1)
    strengths = [float(torch.quantile(usable, quantile)) for quantile in quantiles]
    strengths.append(SATURATION_FACTOR * float(torch.quantile(usable, REGIME_QUANTILES[-1])))
    return tuple(sorted({float(f"{strength:.2g}") for strength in strengths}))
