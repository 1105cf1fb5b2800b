"""Refining a network that is nearly right until it is right to the oracle's precision.

The copy predicts each boundary point, so the victim's is found in a small bracket around it.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, where
from extractlab.attacks.cryptanalysis.boundary.bisection import BoundaryPoints, OracleView, cross
from extractlab.attacks.cryptanalysis.boundary.duals import Segments
from extractlab.attacks.cryptanalysis.boundary.precision import OraclePrecision
from extractlab.attacks.cryptanalysis.frame import magnitude
from extractlab.attacks.cryptanalysis.reconstruction.fit import FitPoints, Fitter, residuals
from extractlab.attacks.cryptanalysis.reconstruction.network import CandidateCopy
from extractlab.attacks.cryptanalysis.settings import FitSettings
from extractlab.targets.oracle import BudgetSpent

POINTS_PER_BATCH = 1024  # points per batch, so that those paid for are kept when the budget ends


@dataclass(frozen=True)
class RefinedCopy:
    """A refined copy, and the boundary points that it cost."""

    copy: CandidateCopy
    fit_points: FitPoints  # all that were bought: they serve any later copy too


def points_from_walks(segments: Segments, precision: OraclePrecision, count: int, draws: Draws) -> FitPoints:
    """Boundary points that the walkers have paid for. They reach rare neurons, which random ones may not."""
    fit_points = FitPoints(
        segments.start, segments.classes, torch.full_like(segments.error, precision.tolerance)
    )
    return fit_points[draws.shuffled(torch.arange(len(fit_points), device=fit_points.error.device))[:count]]


def reconstruct(
    view: OracleView,
    copy: CandidateCopy,
    free: FitPoints,
    bought: FitPoints,
    precision: OraclePrecision,
    density: float,
    draws: Draws,
    settings: FitSettings,
) -> RefinedCopy:
    """Fit `copy` to `density` points per parameter, then to more wherever it is still wrong."""
    parameters = copy.network.parameters()
    steps, passes = (
        (settings.steps, settings.passes)
        if parameters <= settings.block
        else (settings.large_steps, settings.large_passes)
    )
    found = [bought]
    wrong_before, fitter = 1.0, Fitter(settings)

    def refit() -> CandidateCopy:
        fit_points = FitPoints.join([free, *found])
        if len(fit_points) < parameters // 2:
            return copy
        network = copy.network.with_classes(int(fit_points.classes.max()) + 1)
        return replace(copy, network=fitter.fit(network, fit_points, steps, len(found[-1])))

    def typical_miss() -> float:
        fit_points = FitPoints.join([free, *found])
        return (
            max(precision.noise, float(residuals(copy.network, fit_points).abs().median()))
            if len(fit_points)
            else 0.01
        )

    pending = True
    with suppress(BudgetSpent):
        points = copy.boundary(
            max(POINTS_PER_BATCH, int(density * parameters) - len(bought)), settings.scales, draws
        )
        for _ in range(passes):
            miss = typical_miss()
            tolerance = max(
                precision.noise,
                miss * (settings.coarse_gain if miss > settings.coarse_miss else settings.max_gain),
            )
            for start in range(0, len(points), POINTS_PER_BATCH):
                pending = True
                found.append(
                    fit_points_near(
                        view, copy, points[start : start + POINTS_PER_BATCH], max(miss, tolerance), tolerance
                    )
                )
            copy, pending = refit(), False
            points = copy.boundary(settings.screened * parameters, settings.scales, draws)
            # Wrong means further off than the oracle's noise accounts for.
            wrong = ~agrees(view, points, max(1e-11, 30 * precision.noise) * magnitude(points.point))
            share = float(wrong.double().mean()) if len(points) else 0.0
            if share == 0 or (share > wrong_before * 0.7 and typical_miss() > miss / 2):
                break
            points, wrong_before = points[where(wrong)[:parameters]], share
    return RefinedCopy(refit() if pending else copy, FitPoints.join(found))


def agrees(view: OracleView, points: BoundaryPoints, distance: Tensor) -> Tensor:
    """Whether the victim gives the two expected labels at `distance` either side of each point."""
    step = distance[:, None] * points.across
    labels = view(torch.cat([points.point - step, points.point + step])).view(2, -1).T
    return (labels == points.classes).all(1)


def fit_points_near(
    view: OracleView, copy: CandidateCopy, near: BoundaryPoints, width: float, tolerance: float
) -> FitPoints:
    """Find the victim's boundary about `width` from these points of the copy's, leaving out failures."""
    size = magnitude(near.point)
    first = near.classes[:, 0]
    found = cross(
        view,
        near.point,
        near.across,
        first,
        width=width * size,
        tolerance=tolerance * size,
        max_offset=2 * size,
    )
    points = view.frame.clip(near.point + found.offset[:, None] * near.across)
    fit_points = FitPoints(
        points @ copy.basis, torch.stack([first, found.beyond], 1), torch.full_like(size, tolerance)
    )
    return fit_points[found.offset.isfinite()]
