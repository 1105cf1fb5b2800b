"""Normals as one layer sees them. Signs and persistent neurons are both read from these.

At any patch, the normal is a combination of the gradients of the layer's active neurons. In the range
of the Jacobian below, that says: the pulled-back normal lies in the span of the active rows.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TensorTable, batches, dot, unit
from extractlab.attacks.cryptanalysis.jacobians import Jacobians
from extractlab.attacks.cryptanalysis.prefix import LocalFeatures
from extractlab.attacks.cryptanalysis.settings import SignSettings
from extractlab.attacks.cryptanalysis.workers import Workers
from extractlab.models.training import one_thread

MISS_FLOOR = 1e-5  # what the normal equations can resolve
NARROW, TASK_NUMBERS = 48, 2**17  # past so many features, workers decompose so many numbers to a task


@dataclass(frozen=True)
class Patches(TensorTable):
    """The normals of n flat patches, pulled back to a layer's m inputs.

    k is the largest rank of a Jacobian. Patches of lower rank are padded with zeros.
    """

    axes: Tensor  # (n, m, k) an orthonormal basis of the Jacobian's range in feature space
    normal: Tensor  # (n, k) of length 1, in that basis
    rank: Tensor  # (n,)
    error: Tensor  # (n,) of `normal`
    values: Tensor  # (n, rows) the layer's pre-activations, before signs are known

    @classmethod
    def of(
        cls,
        local: LocalFeatures,
        normal: Tensor,
        error: Tensor,
        values: Tensor,
        settings: SignSettings,
        workers: Workers,
    ) -> "Patches":
        jacobian = local.jacobian
        if local.is_input:
            rank = torch.full_like(error, jacobian.rank, dtype=torch.int64)
            return cls(jacobian.dense(), normal, rank, error * jacobian.rank**0.5, values)
        every = torch.arange(len(local), device=error.device)
        parts = [every[part] for part in batches(len(local), jacobian.features**2, TASK_NUMBERS)]
        tasks = [(jacobian[x], normal[x], error[x], values[x]) for x in parts]
        found = cls.join(workers.only_if(jacobian.features > NARROW).compute(_pulled_back, settings, tasks))
        size = int(found.rank.max())
        return replace(found, axes=found.axes[:, :, -size:], normal=found.normal[:, -size:])

    def active(self, signs: Tensor) -> Tensor:
        """Which neurons are on at each patch, if row i is multiplied by signs[i]: (n, rows)."""
        return self.values * signs > 0


@one_thread()
def _pulled_back(settings: SignSettings, task: tuple[Jacobians, Tensor, Tensor, Tensor]) -> Patches:
    jacobian, normal, error, values = task
    squares, axes = torch.linalg.eigh(jacobian.grams())
    floor = (settings.weak_margin * error).clamp(settings.weak_share, 0.1)
    strong = squares > floor[:, None] ** 2 * squares[:, -1:]
    inverse = torch.where(strong, 1 / squares, 0.0)
    pulled = (jacobian.along(normal[:, None]) @ axes)[:, 0] * inverse
    error = error * inverse.sum(1).sqrt() / pulled.norm(dim=1)
    return Patches(axes * strong[:, None], unit(pulled), strong.sum(1), error, values)


@dataclass(frozen=True)
class ResidualPatches(TensorTable):
    """The patches with the span of their active rows taken out."""

    axes: Tensor  # (n, m, k), projected off that span
    normal: Tensor  # (n, k), likewise
    spare: Tensor  # (n,) dimensions that are left
    tolerance: Tensor  # (n,) a normal shorter than this is explained

    @classmethod
    def of(
        cls, patches: Patches, weights: Tensor, signs: Tensor, settings: SignSettings
    ) -> "ResidualPatches":
        """Take the active rows out of the patches. `weights`, (rows, m), are without their biases."""
        active = patches.active(signs)
        rows = (unit(weights) @ patches.axes) * active[:, :, None]
        off = off_span(rows)
        tolerance = (settings.miss_margin * patches.error).clamp_min(MISS_FLOOR)
        spare = torch.where(tolerance < settings.miss_ceiling, patches.rank - active.sum(1), 0)
        return cls(patches.axes @ off, (off @ patches.normal[:, :, None])[:, :, 0], spare, tolerance)

    def miss(self, span: Tensor) -> Tensor:
        """How far each normal lies outside the (p, m) `span` of further rows: (n,)."""
        if not len(span):
            return self.normal.norm(dim=1)
        return (off_span(span @ self.axes) @ self.normal[:, :, None]).norm(dim=(1, 2))

    def explained(self, span: Tensor) -> Tensor:
        """Whether the active rows and `span` explain the normal, for each patch with room to disagree."""
        return (self.miss(span) < self.tolerance)[self.spare > len(span)]


def off_span(rows: Tensor) -> Tensor:
    """The projectors off the spans of (n, a, k) rows of length at most 1: (n, k, k)."""
    gram = rows @ rows.mT
    # The ridge stands in for the rows that are zero, and is far below any that is not.
    gram.diagonal(dim1=1, dim2=2).add_(1e-13 + (dot(rows, rows) == 0).double())
    basis = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, rows, upper=False)
    off = -basis.mT @ basis
    off.diagonal(dim1=1, dim2=2).add_(1)
    return off.nan_to_num(0.0, 0.0, 0.0)
