"""The activation's slope below zero, read from the first layer's bends."""

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import dot
from extractlab.attacks.cryptanalysis.duals import Duals
from extractlab.attacks.cryptanalysis.rows import Rows

# Duals must agree on the slope this closely. They scatter far more while a row is missing.
AGREEMENT = 0.01
SMALLEST = 1e-4  # anything less is ReLU's zero, measured with an error


def find_slope(rows: Rows, duals: Duals) -> float | None:
    """At a neuron's bend, its share of the normal changes by the slope and all other shares stay.

    Returns None while the rows are too few, or too many, to tell the shares apart.
    """
    weights = rows.layer.rows[:, :-1]
    if not 1 < len(weights) <= weights.shape[1]:
        return None
    own = torch.cat([torch.full_like(members, index) for index, members in enumerate(rows.members)])
    bends, inverse = duals[torch.cat(rows.members)], torch.linalg.pinv(weights)
    (before, others_before), (after, others_after) = (
        _split(n @ inverse, own) for n in (bends.before, bends.after)
    )
    before = before * dot(others_after, others_before) / dot(others_before, others_before)
    ratios = torch.where(before.abs() < after.abs(), before / after, after / before).nan_to_num(0.0)
    slope = ratios.median()
    scatter = float((ratios - slope).abs().median())
    if scatter > AGREEMENT * max(float(slope), 0.1):
        return None
    return float(slope) if slope > max(SMALLEST, 3 * scatter) else 0.0


def _split(shares: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    return shares.gather(1, own[:, None])[:, 0], shares.scatter(1, own[:, None], 0.0)
