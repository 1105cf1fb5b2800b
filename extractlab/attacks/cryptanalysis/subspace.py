"""The subspace that the victim looks at: the row space of its first layer, which holds every normal."""

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, identity, unit
from extractlab.attacks.cryptanalysis.boundary import BoundaryPoints, View, random_points, settle
from extractlab.attacks.cryptanalysis.normals import Planes, measure_fully, rises
from extractlab.attacks.cryptanalysis.precision import Precision

SCALES = (1.0, 3.0, 10.0, 30.0)
BATCH = 6  # full normals per step: each costs as much as screening hundreds of points
SCREENS = (48, 768)  # points searched for a direction that is still missing: first few, at last many
SMALL_DIM = 40  # up to this size, the saving does not pay for finding the subspace
SMALL_DIM_IN_BOX = (
    128  # in a box, neurons that are rarely on hide their directions, and the subspace would lose them
)
# Once this share of the input space is spanned, the rest is not worth leaving out.
FULL_SHARE = 0.75
# A step out of the subspace crosses almost no bend, so it can be long and its slope precise.
LONG_STEP = 0.25
LONG_STEP_IN_BOX = 0.02  # stays within the margin that starts keep from the walls


def find_subspace(view: View, precision: Precision, draws: Draws) -> Tensor:
    """An orthonormal basis, (d, r), or the identity where no smaller one was found."""
    dim = view.frame.dim
    whole = identity(dim, view.frame.centre)
    if dim <= (SMALL_DIM if view.frame.low is None else SMALL_DIM_IN_BOX):
        return whole
    found: list[Planes] = []
    rank, directions = 0, whole
    for size in SCREENS:
        points = random_points(view, view.frame, size, SCALES, precision.tolerance, draws)
        stalls = 0
        while stalls < 2 and len(points):
            if len(points) < size // 2:
                points = random_points(view, view.frame, size, SCALES, precision.tolerance, draws)
            order = _leak(view, points, directions[rank:], precision, draws).argsort(
                descending=True, stable=True
            )
            planes = measure_fully(view, points[order[:BATCH]], precision, whole, draws)
            points = points[order[BATCH:]]
            found.append(planes[planes.error.isfinite()])
            previous, (rank, directions) = rank, _span(Planes.join(found))
            # One batch without a new direction settles it, unless most of its normals failed.
            stalls = 0 if rank > previous else stalls + 1 + (2 * len(found[-1]) > BATCH)
            if rank > FULL_SHARE * dim:
                return whole
    return _sharpen(view, Planes.join(found), directions, rank, precision) if rank else whole


def _span(planes: Planes) -> tuple[int, Tensor]:
    """The rank of the normals, and all d directions as rows, strongest first."""
    _, strengths, directions = torch.linalg.svd(planes.across / planes.error[:, None])
    # The largest singular value of an n x d matrix of unit noise is about √n + √d.
    noise = len(planes) ** 0.5 + len(directions) ** 0.5
    return int((strengths > 1.5 * noise).sum()), directions


def _leak(view: View, points: BoundaryPoints, outside: Tensor, precision: Precision, draws: Draws) -> Tensor:
    """Roughly how much the boundary moves at each point for a step along the rows of `outside`."""
    tangents = unit(draws.normal(len(points), 1, len(outside)) @ outside)
    leak = torch.zeros_like(points.point[:, 0])
    rows = torch.arange(len(points), device=leak.device)
    # From large to small, so that only the few points with a large leak are measured finely.
    for level in (1e-2, 1e-4, 1e-6):
        if level < precision.normal_error or int((leak > 0).sum()) >= BATCH:
            break
        slopes = rises(view, points[rows], tangents[rows], precision.step, width=level, tolerance=level)[
            :, 0
        ].abs()
        leak[rows] = torch.where(slopes > level, slopes, 0.0)
        rows = rows[slopes <= level]
    return leak


def _sharpen(view: View, planes: Planes, directions: Tensor, rank: int, precision: Precision) -> Tensor:
    """Measure the normals' small parts outside the subspace again, with long steps, and tilt it to match."""
    inside, outside = directions[:rank], directions[rank:]
    blur = float(planes.error.median())
    step = LONG_STEP if view.frame.low is None else LONG_STEP_IN_BOX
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
