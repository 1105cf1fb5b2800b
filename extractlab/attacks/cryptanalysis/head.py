"""The output layer, from the flat segments. Finding one that fits is also how the depth is found."""

from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TINY, dot, identity, where
from extractlab.attacks.cryptanalysis.prefix import Local, with_bias

ITERATIONS = 10
FIT_MARGIN = 30.0  # standard errors
FIT_FLOOR = 1e-5  # what the normal equations can resolve
FIT_CEILING = 0.03  # a hidden layer too few leaves normals further off than this


@dataclass(frozen=True)
class Head:
    rows: Tensor  # (K, m + 1), summing to zero over the classes seen
    fits: Tensor  # (n,) bool: the segment's normal and position are reproduced
    miss: float  # the median relative residual

    @property
    def share(self) -> float:
        return float(self.fits.double().mean())


def fit_head(local: Local, normal: Tensor, error: Tensor, classes: Tensor, count: int, ridge: Tensor) -> Head:
    """Rows R for `count` classes with R_b − R_a zero on each segment, and its gradient along the normal.

    Those equations fix no scale, so each slope across the boundary is also pulled, very weakly, towards 1.
    `ridge` (m + 1,) says which features to avoid where the segments leave a choice.
    """
    size = local.value.shape[1] + 1
    gradient = torch.nn.functional.pad(local.gradient, (0, 1))
    across = (normal[:, None] @ gradient)[:, 0]
    features = with_bias(local.value)
    # Divided by the point's length, an error of position is comparable to one of direction.
    position = features / features.norm(dim=1, keepdim=True) * gradient.flatten(1).norm(dim=1, keepdim=True)
    equations = torch.cat([gradient - normal[:, :, None] * across[:, None], position[:, None] / size**0.5], 1)
    tolerance = (FIT_MARGIN * error).clamp(FIT_FLOOR, FIT_CEILING)
    pull = float(tolerance.median()) ** 2 / 10
    seen, classes = classes.unique(return_inverse=True)
    rows_of_all, count = across.new_zeros(count, size), len(seen)
    pairs = classes.sort(1).values
    groups = [(a, b, where((pairs[:, 0] == a) & (pairs[:, 1] == b))) for a, b in pairs.unique(dim=0).tolist()]
    weight = torch.ones_like(error)
    for _ in range(ITERATIONS):
        matrix = across.new_zeros(count, size, count, size)
        for a, b, rows in groups:
            root = weight[rows, None].sqrt()
            stacked = torch.cat(
                [(root[:, :, None] * equations[rows]).flatten(0, 1), pull**0.5 * root * across[rows]]
            )
            block = stacked.T @ stacked
            for row, column, sign in ((a, a, 1), (b, b, 1), (a, b, -1), (b, a, -1)):
                matrix[row, :, column] += sign * block
        pulls = pull * weight[:, None] * across
        target = (
            across.new_zeros(count, size)
            .index_add_(0, classes[:, 1], pulls)
            .index_add_(0, classes[:, 0], -pulls)
        )
        matrix = matrix.view(count * size, -1)
        floor = 1e-14 * matrix.diagonal().max() + 1e-3 * pull
        matrix = matrix + floor * ridge.repeat(count) * identity(len(matrix), matrix)
        solution = torch.linalg.solve(matrix, target.flatten()).view(count, size)
        difference = solution[classes[:, 1]] - solution[classes[:, 0]]
        rise = dot(across, difference)
        miss = (equations @ difference[:, :, None]).norm(dim=(1, 2)) / rise.clamp_min(TINY)
        scale = miss.median().clamp_max(1).maximum(tolerance)
        weight, previous = 1 / (1 + (miss / scale).clamp_max(1e6) ** 2), weight
        if (weight - previous).abs().mean() < 1e-3:
            break
    solution = solution / rise.abs().median().clamp_min(TINY)
    rows_of_all[seen] = solution - solution.mean(0)
    return Head(rows_of_all, miss < tolerance, float(miss.median()))
