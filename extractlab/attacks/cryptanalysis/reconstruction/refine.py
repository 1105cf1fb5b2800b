"""Refining a network that is nearly right until it is right to the oracle's precision.

The copy predicts each boundary point, so the victim's is found in a small bracket around it.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, batches
from extractlab.attacks.cryptanalysis.boundary.bisection import BoundaryPoints, OracleView, aligned, cross
from extractlab.attacks.cryptanalysis.boundary.duals import Segments
from extractlab.attacks.cryptanalysis.boundary.precision import OraclePrecision
from extractlab.attacks.cryptanalysis.frame import magnitude
from extractlab.attacks.cryptanalysis.reconstruction.fit import (
    BoundaryFitter,
    FitPoints,
    count_weights,
    residuals,
)
from extractlab.attacks.cryptanalysis.reconstruction.network import CandidateCopy
from extractlab.attacks.cryptanalysis.settings import FitSettings
from extractlab.attacks.cryptanalysis.workers import Workers
from extractlab.models.training import one_thread
from extractlab.targets.oracle import BudgetSpent, Oracle

POINTS_PER_BATCH = 1024  # points per batch, so that those paid for are kept when the budget ends
POINT_QUERIES = 110  # more than the search for any point takes
SCREENED_MISS = 3e-11  # a copy that misses by less is well within the distance of the check for `exact`
UNKNOWN_MISS = 0.01  # what a copy is taken to have before any point is known
TASK_NUMBERS = 2**18  # in the points of one task


@dataclass(frozen=True)
class RefinedCopy:
    """A refined copy, and the boundary points that it cost."""

    copy: CandidateCopy
    fit_points: FitPoints  # all that were bought: they serve any later copy too
    spotless: bool  # at the oracle's precision, it missed none of the last points that were screened


def points_from_walks(segments: Segments, precision: OraclePrecision, count: int, draws: Draws) -> FitPoints:
    """Boundary points that the walkers have paid for. They reach rare neurons, which random ones may not."""
    fit_points = FitPoints(
        segments.start, segments.classes, torch.full_like(segments.error, precision.tolerance)
    )
    return fit_points[draws.shuffled(torch.arange(len(fit_points), device=fit_points.error.device))[:count]]


@dataclass(frozen=True)
class Refinement:
    """How one copy is fitted, and what to."""

    oracle: Oracle
    precision: OraclePrecision
    density: float  # boundary points for each weight
    is_grown: bool  # from a copy whose fit got stuck, as its own may
    chosen: tuple[Tensor, ...] | None  # the weights to fit in each hidden layer, if not all
    key: tuple[int, ...]
    settings: FitSettings
    workers: Workers
    progress: Callable[[str], None]

    def sharpened(self, copy: CandidateCopy, segments: Segments) -> FitPoints:
        """Bisect the starts of the longest `segments` as finely as a fit of `copy` can use, if it can."""
        settings, starts = self.settings, FitPoints(segments.start, segments.classes, segments.error)
        miss = float(residuals(copy.network, starts).abs().median())
        # The image of a point of the subspace may lie outside a box.
        placed = copy.frame.low is None or copy.basis.shape[0] == copy.basis.shape[1]
        # Points that are much alike make a step's equations harder, which only a small network can afford.
        small = copy.network.parameters() <= settings.block
        if not (placed and small and self.precision.is_float64 and miss < settings.coarse_miss):
            return starts[:0]
        order = (segments.end - segments.start).norm(dim=1).argsort(descending=True, stable=True)
        segments = segments[order[: int(settings.walked_share * copy.network.parameters())]]
        at = BoundaryPoints(segments.start @ copy.basis.T, segments.normal @ copy.basis.T, segments.classes)
        width = float(segments.error.median()) * self.precision.step / 2
        return self._near(copy, at, width, max(self.precision.noise, miss * settings.max_gain), starts[:0])

    def run(self, copy: CandidateCopy, free: FitPoints, bought: FitPoints) -> RefinedCopy:
        """Fit `copy` to the `free` points, those `bought` and new ones, then to more where it is wrong."""
        settings, parameters = self.settings, count_weights(copy.network, self.chosen)
        large = parameters > settings.most_dense
        steps, passes = (
            (settings.large_steps, settings.large_passes) if large else (settings.steps, settings.passes)
        )
        steps = steps if self.chosen is None else min(steps, settings.rough_steps)
        fewest, noise, wrong_from = settings.least_density * parameters, self._noise, self._wrong_from
        fitter = BoundaryFitter(settings, self.chosen, self.workers, self.progress)
        lacking = int(self.density * parameters) - len(bought)
        points = self._own_boundary(copy, max(POINTS_PER_BATCH, lacking), None, 0)[0]
        miss = self._miss(copy, self._telling(copy, free, bought, fewest))
        stuck_above, wrong_before, spotless = wrong_from if self.is_grown else math.inf, 1.0, False
        for number in range(1, passes + 1):
            is_rough = miss > min(settings.coarse_miss, stuck_above)
            tolerance = max(noise, miss * (settings.coarse_gain if is_rough else settings.max_gain))
            new = self._near(copy, points, max(miss, tolerance), tolerance, bought[:0])
            bought = FitPoints.join([bought, new])
            if len(used := self._telling(copy, free, bought, fewest)) >= parameters // 2:
                network = copy.network.with_classes(int(used.classes.max()) + 1)
                used = replace(used, error=used.error.clamp_min(noise))
                copy = replace(
                    copy, network=fitter.fit(network, used, steps, min(len(new), POINTS_PER_BATCH))
                )
            if number == passes or fitter.is_spent:
                break
            miss, miss_before = self._miss(copy, self._telling(copy, free, bought, fewest)), miss
            if miss > wrong_from:  # most points are wrong, so screening them would be wasted
                points, screened = self._own_boundary(copy, parameters, None, number)
            else:
                points, screened = self._own_boundary(
                    copy, settings.screened * parameters, wrong_from, number
                )
            share = len(points) / max(screened, 1)
            spotless = screened > 0 and share == 0 and self.chosen is None and self.precision.is_float64
            if share == 0 or (share > wrong_before * 0.7 and miss > miss_before / 2):
                break
            points, wrong_before = points[:parameters], share
            stuck_above = max(wrong_from, settings.stuck_above * tolerance)
        return RefinedCopy(copy, bought, spotless)

    @property
    def _noise(self) -> float:
        """The least miss that the fit can reach."""
        return max(self.precision.noise, 0.0 if self.chosen is None else self.settings.rough_miss / 30)

    @property
    def _wrong_from(self) -> float:
        """The miss that is more than the errors of the points account for."""
        return max(SCREENED_MISS, 30 * self._noise)

    def _miss(self, copy: CandidateCopy, points: FitPoints) -> float:
        """The median distance of the copy's boundary from the `points`."""
        if not len(points):
            return UNKNOWN_MISS
        network = copy.network.with_classes(int(points.classes.max()) + 1)
        return max(self._noise, float(residuals(network, points).abs().median()))

    def _telling(self, copy: CandidateCopy, free: FitPoints, bought: FitPoints, fewest: float) -> FitPoints:
        """The points, less those that are coarser than the copy already is, if the `fewest` are left."""
        every = FitPoints.join([free, bought])
        finer = every[every.error <= max(self._wrong_from, self._miss(copy, every))]
        return finer if len(finer) >= fewest else every

    def _own_boundary(
        self, copy: CandidateCopy, count: int, distance: float | None, number: int
    ) -> tuple[BoundaryPoints, int]:
        """Draw points of the copy's boundary. With a `distance`, keep those further from the victim's.

        Returns the points, and how many they were kept from.
        """
        parts = batches(count, copy.frame.dim, TASK_NUMBERS)
        tasks = [((*self.key, number, i), part.stop - part.start) for i, part in enumerate(parts)]
        shared, workers = (copy, self.settings.scales, distance), self.workers.only_if(len(tasks) > 2)
        limits = [0 if distance is None else 2 * size for _, size in tasks]
        found = workers.ask_within_budget(_draw, shared, tasks, self.oracle, limits)
        none = copy.frame.centre[None][:0]
        empty = BoundaryPoints(none, none, none[:, :1].long().expand(0, 2))
        return BoundaryPoints.join([empty, *(points for points, _ in found)]), sum(size for _, size in found)

    def _near(
        self, copy: CandidateCopy, near: BoundaryPoints, width: float, tolerance: float, none: FitPoints
    ) -> FitPoints:
        """Buy the victim's boundary points beside these, as far as the budget goes."""
        self.progress(f"Measuring the boundary at {len(near):,} points")
        size = max(1, min(POINTS_PER_BATCH, TASK_NUMBERS // copy.frame.dim))
        tasks = [near[rows] for rows in torch.arange(len(near)).split(size) if len(rows)]
        limits = [POINT_QUERIES * len(task) for task in tasks]
        workers = self.workers.only_if(near.point.numel() > 2 * TASK_NUMBERS)
        found = workers.ask_within_budget(_buy, (copy, width, tolerance), tasks, self.oracle, limits)
        return FitPoints.join([none, *(each for each in found if each is not None)])


@one_thread()
def _draw(
    shared: tuple[CandidateCopy, tuple[float, ...], float | None],
    task: tuple[tuple[int, ...], int],
    oracle: Oracle,
) -> tuple[BoundaryPoints, int]:
    (copy, scales, distance), (key, count) = shared, task
    points = copy.boundary(count, scales, Draws(*key, device=copy.basis.device))
    if distance is None:
        return points, len(points)
    try:
        return points[
            ~agrees(OracleView(oracle, copy.frame), points, distance * magnitude(points.point))
        ], len(points)
    except BudgetSpent:
        return points[:0], 0


@one_thread()
def _buy(
    shared: tuple[CandidateCopy, float, float], near: BoundaryPoints, oracle: Oracle
) -> FitPoints | None:
    copy, width, tolerance = shared
    with suppress(BudgetSpent):
        return fit_points_near(OracleView(oracle, copy.frame), copy, near, width, tolerance)
    return None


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
        width=aligned(width * size, tolerance * size),
        tolerance=tolerance * size,
        max_offset=2 * size,
    )
    points = view.frame.clip(near.point + found.offset[:, None] * near.across)
    fit_points = FitPoints(
        points @ copy.basis, torch.stack([first, found.beyond], 1), torch.full_like(size, tolerance)
    )
    return fit_points[found.offset.isfinite()]
