"""From a network that is nearly right to one that is right to the oracle's precision.

The copy predicts each boundary point, so the victim's is found in a small bracket around it.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, where
from extractlab.attacks.cryptanalysis.boundary import BoundaryPoints, View, cross
from extractlab.attacks.cryptanalysis.candidate import Copy
from extractlab.attacks.cryptanalysis.duals import Segments
from extractlab.attacks.cryptanalysis.fit import BLOCK, Fitter, Marks, residuals
from extractlab.attacks.cryptanalysis.frame import magnitude
from extractlab.attacks.cryptanalysis.precision import Precision
from extractlab.targets.oracle import BudgetSpent

SCALES = (1.0, 1.0, 3.0)
FIT_STEPS, PASSES = 14, 5
LARGE_FIT_STEPS, LARGE_PASSES = 4, 2  # beyond one block of parameters, a step takes many times as long
BATCH = 1024  # marks per batch, so that those paid for are kept when the budget ends
# A mark is worth no more digits than the copy can gain in one fit.
MAX_GAIN = 1e-9
COARSE_GAIN = 1e-2  # the same, for a copy that is still only a statistical fit
COARSE = 1e-3
SCREENED = 2  # points per parameter that are screened for errors after each fit, at two queries each


@dataclass(frozen=True)
class Reconstruction:
    copy: Copy
    marks: Marks  # all that were bought: they serve any later copy too


def known_marks(segments: Segments, precision: Precision, count: int, draws: Draws) -> Marks:
    """Boundary points that the walkers have paid for. They reach rare neurons, which random ones may not."""
    marks = Marks(segments.start, segments.classes, torch.full_like(segments.error, precision.tolerance))
    return marks[draws.shuffled(torch.arange(len(marks), device=marks.error.device))[:count]]


def reconstruct(
    view: View, copy: Copy, free: Marks, bought: Marks, precision: Precision, density: float, draws: Draws
) -> Reconstruction:
    """Fit `copy` to `density` marks per parameter, then to more wherever it is still wrong."""
    parameters = copy.network.parameters()
    steps, passes = (FIT_STEPS, PASSES) if parameters <= BLOCK else (LARGE_FIT_STEPS, LARGE_PASSES)
    found = [bought]
    wrong_before, fitter = 1.0, Fitter()

    def refit() -> Copy:
        marks = Marks.join([free, *found])
        if len(marks) < parameters // 2:
            return copy
        network = copy.network.with_classes(int(marks.classes.max()) + 1)
        return replace(copy, network=fitter.fit(network, marks, steps, len(found[-1])))

    def typical_miss() -> float:
        marks = Marks.join([free, *found])
        return (
            max(precision.noise, float(residuals(copy.network, marks).abs().median())) if len(marks) else 0.01
        )

    pending = True
    with suppress(BudgetSpent):
        points = copy.boundary(max(BATCH, int(density * parameters) - len(bought)), SCALES, draws)
        for _ in range(passes):
            miss = typical_miss()
            tolerance = max(precision.noise, miss * (COARSE_GAIN if miss > COARSE else MAX_GAIN))
            for start in range(0, len(points), BATCH):
                pending = True
                found.append(
                    marks_near(view, copy, points[start : start + BATCH], max(miss, tolerance), tolerance)
                )
            copy, pending = refit(), False
            points = copy.boundary(SCREENED * parameters, SCALES, draws)
            # Wrong means further off than the oracle's noise accounts for.
            wrong = ~agrees(view, points, max(1e-11, 30 * precision.noise) * magnitude(points.point))
            share = float(wrong.double().mean()) if len(points) else 0.0
            if share == 0 or (share > wrong_before * 0.7 and typical_miss() > miss / 2):
                break
            points, wrong_before = points[where(wrong)[:parameters]], share
    return Reconstruction(refit() if pending else copy, Marks.join(found))


def agrees(view: View, points: BoundaryPoints, distance: Tensor) -> Tensor:
    """Whether the victim gives the two expected labels at `distance` either side of each point."""
    step = distance[:, None] * points.across
    labels = view(torch.cat([points.point - step, points.point + step])).view(2, -1).T
    return (labels == points.classes).all(1)


def marks_near(view: View, copy: Copy, near: BoundaryPoints, width: float, tolerance: float) -> Marks:
    """The victim's boundary, about `width` from these points of the copy's, where it is in reach."""
    size = magnitude(near.point)
    first = near.classes[:, 0]
    found = cross(
        view, near.point, near.across, first, width=width * size, tolerance=tolerance * size, reach=2 * size
    )
    points = view.frame.clip(near.point + found.offset[:, None] * near.across)
    marks = Marks(
        points @ copy.basis, torch.stack([first, found.beyond], 1), torch.full_like(size, tolerance)
    )
    return marks[found.offset.isfinite()]
