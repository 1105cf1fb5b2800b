"""Normals as one layer sees them. Signs and persistent neurons are both read from these.

At any patch, the normal is a combination of the gradients of the layer's active neurons. In the range
of the Jacobian below, that says: the pulled-back normal lies in the span of the active rows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Table, dot, unit
from extractlab.attacks.cryptanalysis.prefix import Local

# Directions of the Jacobian weaker than this share of its strongest would only magnify errors.
WEAK = 1e-4
# ... and so would those within this factor of the normal's own error.
WEAK_MARGIN = 30.0
MISS_MARGIN = 10.0  # standard errors by which a normal may lie outside a span and still be in it
MISS_FLOOR = 1e-5  # what the normal equations can resolve
MISS_CEILING = 0.05  # a patch that cannot resolve this much says nothing


@dataclass(frozen=True)
class Patches(Table):
    """k is the largest rank. Patches of lower rank are padded with zeros."""

    axes: Tensor  # (n, m, k) an orthonormal basis of the Jacobian's range in feature space
    normal: Tensor  # (n, k) of length 1, in that basis
    rank: Tensor  # (n,)
    error: Tensor  # (n,) of `normal`
    values: Tensor  # (n, rows) the layer's pre-activations, before signs are known

    @classmethod
    def of(cls, local: Local, normal: Tensor, error: Tensor, values: Tensor) -> "Patches":
        squares, axes = torch.linalg.eigh(local.gradient.mT @ local.gradient)
        floor = (WEAK_MARGIN * error).clamp(WEAK, 0.1)
        strong = squares > floor[:, None] ** 2 * squares[:, -1:]
        inverse = torch.where(strong, 1 / squares, 0.0)
        pulled = (normal[:, None] @ local.gradient @ axes)[:, 0] * inverse
        rank = strong.sum(1)
        size = int(rank.max())
        error = error * inverse.sum(1).sqrt() / pulled.norm(dim=1)
        return cls((axes * strong[:, None])[:, :, -size:], unit(pulled)[:, -size:], rank, error, values)

    def active(self, signs: Tensor) -> Tensor:
        """Which neurons are on at each patch, if row i is multiplied by signs[i]: (n, rows)."""
        return self.values * signs > 0


@dataclass(frozen=True)
class Leftover(Table):
    """The patches with the span of their active rows taken out."""

    axes: Tensor  # (n, m, k), projected off that span
    normal: Tensor  # (n, k), likewise
    spare: Tensor  # (n,) dimensions that are left
    tolerance: Tensor  # (n,) a normal shorter than this is explained

    @classmethod
    def of(cls, patches: Patches, weights: Tensor, signs: Tensor) -> "Leftover":
        """`weights` are the layer's rows without their biases, (rows, m)."""
        active = patches.active(signs)
        rows = (unit(weights) @ patches.axes) * active[:, :, None]
        off = off_span(rows)
        tolerance = (MISS_MARGIN * patches.error).clamp_min(MISS_FLOOR)
        spare = torch.where(tolerance < MISS_CEILING, patches.rank - active.sum(1), 0)
        return cls(patches.axes @ off, (off @ patches.normal[:, :, None])[:, :, 0], spare, tolerance)

    def miss(self, span: Tensor) -> Tensor:
        """How far each normal lies outside the (p, m) `span` of further rows: (n,)."""
        if not len(span):
            return self.normal.norm(dim=1)
        return (off_span(span @ self.axes) @ self.normal[:, :, None]).norm(dim=(1, 2))

    def explained(self, span: Tensor) -> Tensor:
        """For each patch that has room to disagree, whether the active rows and `span` explain its normal."""
        telling = self[self.spare > len(span)]
        return telling.miss(span) < telling.tolerance


def off_span(rows: Tensor) -> Tensor:
    """The projectors off the spans of (n, a, k) rows of length at most 1: (n, k, k)."""
    gram = rows @ rows.mT
    # The ridge stands in for the rows that are zero, and is far below any that is not.
    gram.diagonal(dim1=1, dim2=2).add_(1e-13 + (dot(rows, rows) == 0).double())
    basis = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, rows, upper=False)
    off = -basis.mT @ basis
    off.diagonal(dim1=1, dim2=2).add_(1)
    return off.nan_to_num(0.0, 0.0, 0.0)
