"""The subspace that the victim looks at: the row space of its first layer, which holds every normal."""

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, identity, unit
from extractlab.attacks.cryptanalysis.boundary.bisection import (
    BoundaryPoints,
    OracleView,
    random_points,
    settle,
)
from extractlab.attacks.cryptanalysis.boundary.normals import Planes, measure_fully, rises
from extractlab.attacks.cryptanalysis.boundary.precision import OraclePrecision
from extractlab.attacks.cryptanalysis.settings import SubspaceSettings


def find_subspace(
    view: OracleView, precision: OraclePrecision, draws: Draws, settings: SubspaceSettings
) -> Tensor:
    """An orthonormal basis, (d, r), or the identity where no smaller one was found."""
    dim = view.frame.dim
    whole = identity(dim, view.frame.centre)
    if dim <= (settings.small_dim if view.frame.low is None else settings.small_dim_in_box):
        return whole
    found: list[Planes] = []
    rank, directions = 0, whole
    for size in settings.screens:
        points = random_points(view, view.frame, size, settings.scales, precision.tolerance, draws)
        stalls = 0
        while stalls < 2 and len(points):
            if len(points) < size // 2:
                points = random_points(view, view.frame, size, settings.scales, precision.tolerance, draws)
            order = _leak(view, points, directions[rank:], precision, draws, settings).argsort(
                descending=True, stable=True
            )
            planes = measure_fully(view, points[order[: settings.batch]], precision, whole, draws)
            points = points[order[settings.batch :]]
            found.append(planes[planes.error.isfinite()])
            previous, (rank, directions) = rank, _span(Planes.join(found))
            # One batch without a new direction settles it, unless most of its normals failed.
            stalls = 0 if rank > previous else stalls + 1 + (2 * len(found[-1]) > settings.batch)
            if rank > settings.full_share * dim:
                return whole
    return _sharpen(view, Planes.join(found), directions, rank, precision, settings) if rank else whole


def _span(planes: Planes) -> tuple[int, Tensor]:
    """The rank of the normals, and all d directions as rows, strongest first."""
    _, strengths, directions = torch.linalg.svd(planes.across / planes.error[:, None])
    # The largest singular value of an n x d matrix of unit noise is about √n + √d.
    noise = len(planes) ** 0.5 + len(directions) ** 0.5
    return int((strengths > 1.5 * noise).sum()), directions


def _leak(
    view: OracleView,
    points: BoundaryPoints,
    outside: Tensor,
    precision: OraclePrecision,
    draws: Draws,
    settings: SubspaceSettings,
) -> Tensor:
    """Estimate how much the boundary moves at each point for a step along the rows of `outside`: (n,)."""
    tangents = unit(draws.normal(len(points), 1, len(outside)) @ outside)
    leak = torch.zeros_like(points.point[:, 0])
    rows = torch.arange(len(points), device=leak.device)
    # From large to small, so that only the few points with a large leak are measured finely.
    for level in (1e-2, 1e-4, 1e-6):
        if level < precision.normal_error or int((leak > 0).sum()) >= settings.batch:
            break
        slopes = rises(view, points[rows], tangents[rows], precision.step, width=level, tolerance=level)[
            :, 0
        ].abs()
        leak[rows] = torch.where(slopes > level, slopes, 0.0)
        rows = rows[slopes <= level]
    return leak


def _sharpen(
    view: OracleView,
    planes: Planes,
    directions: Tensor,
    rank: int,
    precision: OraclePrecision,
    settings: SubspaceSettings,
) -> Tensor:
    """Measure the normals' small parts outside the subspace again, with long steps, and tilt it to match."""
    inside, outside = directions[:rank], directions[rank:]
    blur = float(planes.error.median())
    step = settings.long_step if view.frame.low is None else settings.long_step_in_box
    aim = precision.noise / step
    at = BoundaryPoints(planes.point, unit(planes.across @ inside.T) @ inside, planes.classes)
    at = settle(view, at, precision.tolerance, precision.noise)
    at = at[at.point.isfinite().all(1)]
    slopes = rises(view, at, outside.expand(len(at), -1, -1), step, width=blur / 4, tolerance=aim)
    good = slopes.isfinite().all(1)
    normals = at.across[good] @ inside.T
    # Directions that the surviving normals do not span keep their first estimate.
    tilt = torch.linalg.pinv(normals, atol=blur) @ -slopes[good]
    return torch.linalg.qr((inside + tilt @ outside).T).Q
