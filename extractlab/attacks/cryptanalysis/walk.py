"""Walking along the decision boundary from bend to bend. This is the work of a dual-point worker."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, dot, reject, unit, where
from extractlab.attacks.cryptanalysis.boundary import MAX_STEPS, BoundaryPoints, View, random_points, settle
from extractlab.attacks.cryptanalysis.duals import Duals, Findings, Segments
from extractlab.attacks.cryptanalysis.frame import Frame, magnitude
from extractlab.attacks.cryptanalysis.guide import Guide
from extractlab.attacks.cryptanalysis.normals import Planes, measure, measure_fully
from extractlab.attacks.cryptanalysis.precision import Precision
from extractlab.models.training import one_thread
from extractlab.targets.oracle import BudgetSpent, Oracle

FIRST_STRIDE = 0.1  # about the length of a segment in a network of a hundred neurons
LONGEST_SEGMENT = 8.0  # a patch that runs further than this is taken to be unbounded
BEND_SLOPE = 0.03  # the usual change of one coordinate of the normal at a bend
FLAT_MARGIN = 6.0  # standard errors by which the boundary may leave a plane and still count as flat
# A bend under this many times the normals' error has no usable direction.
MIN_BEND = 30.0
NO_NEURON = -1
AIMED_STEPS = 8  # after so many, an aimed walker has reached its target or lost it


@dataclass(frozen=True)
class Terrain:
    """What all walks of one extraction share."""

    frame: Frame
    precision: Precision
    basis: Tensor  # (d, r)

    def to(self, device: torch.device | str) -> "Terrain":
        return replace(self, frame=self.frame.to(device), basis=self.basis.to(device))


@dataclass(frozen=True)
class Aims(Planes):
    """Walkers. One with an infinite error still needs its normal measured."""

    heading: Tensor  # (n, d)
    target: Tensor  # (n,) for `Guide.home`, or NO_NEURON to keep the heading
    gate: Tensor

    @classmethod
    def straight(cls, at: Planes, heading: Tensor) -> "Aims":
        none = torch.full_like(at.classes[:, 0], NO_NEURON)
        return cls(at.point, at.across, at.classes, at.error, heading, none, none)

    def planes(self) -> Planes:
        return Planes(self.point, self.across, self.classes, self.error)


@dataclass(frozen=True)
class WalkTask:
    """One batch of walkers. Its outcome depends on these fields alone, not on who runs it."""

    key: tuple[int, ...]
    walkers: int
    steps: int
    scales: tuple[float, ...]
    aims: Aims | None = None  # more walkers, beside those that start at random


def walk(shared: tuple[Terrain, Guide], task: WalkTask, oracle: Oracle) -> Findings:
    """Run a task. If its budget runs out, what was found until then comes back."""
    terrain, guide = shared
    walkers = _Walkers(View(oracle, terrain.frame), terrain, guide, task)
    with one_thread(), suppress(BudgetSpent):
        walkers.run()
    return Findings.join(walkers.found).to("cpu")


class _Walkers:
    """All walkers advance in lockstep, so that each call of the oracle is one batch."""

    def __init__(self, view: View, terrain: Terrain, guide: Guide, task: WalkTask) -> None:
        self.view, self.task = view, task
        self.basis, self.precision = terrain.basis, terrain.precision
        self.guide = guide.to(self.basis.device)
        self.draws = Draws(*task.key, device=self.basis.device)
        self.found = [Findings.empty(self.basis.shape[1], self.basis)]

    def run(self) -> None:
        walkers, steps = self._start()
        crossed = torch.ones_like(walkers.gate, dtype=torch.bool)
        chain = self.draws.integers(2**62, len(walkers))
        for step in range(self.task.steps):
            alive = where(walkers.error.isfinite() & walkers.point.isfinite().all(1) & (step < steps))
            if not len(alive):
                break
            # One that was just turned back goes its random way for a step, or it would meet the same
            # obstacle.
            walkers, chain, steps = self._homed(walkers[alive], crossed[alive]), chain[alive], steps[alive]
            at, heading, crossed = self._step(walkers.planes(), walkers.heading, chain)
            walkers = replace(walkers, heading=heading, **at.columns())

    def _start(self) -> tuple[Aims, Tensor]:
        """The walkers, and how many steps each may take."""
        view, task, precision = self.view, self.task, self.precision
        points = random_points(view, view.frame, task.walkers, task.scales, precision.tolerance, self.draws)
        at = Planes(**points.columns(), error=torch.full_like(points.point[:, 0], torch.inf))
        walkers = Aims.straight(at, self._random_headings(len(at)))
        if task.aims is not None and len(task.aims):
            aims = task.aims.to(self.basis.device)
            aims = replace(aims, point=settle(view, aims, precision.error_limit, precision.tolerance).point)
            walkers = Aims.join([walkers, aims])
        rows = where(walkers.error.isinf() & walkers.point.isfinite().all(1))
        at = walkers.planes().put(rows, measure_fully(view, walkers[rows], precision, self.basis, self.draws))
        steps = torch.full_like(walkers.gate, AIMED_STEPS)
        steps[: len(points)] = task.steps
        return replace(walkers, **at.columns()), steps

    def _homed(self, walkers: Aims, free: Tensor) -> Aims:
        rows = where(free & (walkers.gate != NO_NEURON))
        if not len(rows):
            return walkers
        at = walkers[rows]
        heading, is_open = self.guide.home(at.point @ self.basis, at.across @ self.basis, at.target, at.gate)
        heading = torch.where(heading.any(1, keepdim=True), heading @ self.basis.T, at.heading)
        return walkers.put(rows, replace(at, heading=heading, gate=torch.where(is_open, NO_NEURON, at.gate)))

    def _step(self, at: Planes, heading: Tensor, chain: Tensor) -> tuple[Planes, Tensor, Tensor]:
        """Cross the next bend. A walker that cannot returns to the middle of its segment and turns back.

        Returns where the walkers are, their headings, and which of them crossed.
        """
        heading = self.view.frame.inward(at.point, heading)
        along = unit(reject(heading, at.across))
        gap = self.precision.gap * magnitude(at.point)
        flat, bent = self._flat_extent(at, along, gap)
        flat = (flat - gap).clamp_min(0)

        rows = where(bent.isfinite())
        beyond = BoundaryPoints(at.point + (bent + gap)[:, None] * along, at.across, at.classes)[rows]
        beyond = settle(self.view, beyond, self.precision.gap * BEND_SLOPE, self.precision.tolerance)
        reached = beyond.point.isfinite().all(1)
        rows, beyond = rows[reached], beyond[reached]
        after, inferred = self._normals((at.point + flat[:, None] / 2 * along)[rows], beyond)
        measured = after.error.isfinite()
        rows, after, inferred = rows[measured], after[measured], inferred[measured]

        # A bend shows only once the boundary has left the margin, so it lies a little before where it was
        # noticed.
        margin = FLAT_MARGIN * at.error[rows] * flat[rows]
        flat[rows] = (
            (flat[rows] - 1.5 * margin / dot(along[rows], after.across).abs()).clamp_min(0).nan_to_num(0.0)
        )
        end = at.point + flat[:, None] * along
        start, normal = at.point @ self.basis, at.across @ self.basis
        segments = Segments(start, end @ self.basis, normal, at.error, at.classes, chain)
        self.found.append(replace(self.found[0], segments=segments[flat > 0]))

        crossed = torch.zeros_like(gap, dtype=torch.bool).index_fill_(0, rows, True)
        back = BoundaryPoints(torch.where(crossed[:, None], end, (at.point + end) / 2), at.across, at.classes)
        drift = at.error * flat / magnitude(at.point) + self.precision.tolerance
        back = settle(self.view, back, drift, self.precision.tolerance)
        before = Planes(back.point, at.across, at.classes, at.error)
        self._record(before[rows], after, along[rows], inferred)

        turned = self._random_headings(len(at))
        turned = turned * -dot(turned, along).sign()[:, None]
        return before.put(rows, after), torch.where(crossed[:, None], heading, turned), crossed

    def _flat_extent(self, at: Planes, along: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
        """Distances, at most `gap` apart, to a point still on the plane and to one off it (infinite if
        none)."""
        size = magnitude(at.point)
        limit = torch.minimum(LONGEST_SEGMENT * size, self.view.frame.room(at.point, along) - 2 * gap)
        low, high = torch.zeros_like(size), torch.full_like(size, torch.inf)
        for _ in range(MAX_STEPS):
            rows = where((high - low > gap) & (low < limit))
            if not len(rows):
                break
            distance = ((low + high) / 2).minimum(2 * low + FIRST_STRIDE * size).minimum(limit)[rows]
            margin = FLAT_MARGIN * (at.error[rows] * distance + self.precision.tolerance * size[rows])
            centre, shift = (
                at.point[rows] + distance[:, None] * along[rows],
                margin[:, None] * at.across[rows],
            )
            labels = self.view(torch.cat([centre - shift, centre + shift])).view(2, -1).T
            flat = (labels == at.classes[rows]).all(1)
            low[rows], high[rows] = (
                torch.where(flat, distance, low[rows]),
                torch.where(flat, high[rows], distance),
            )
        return low, high

    def _normals(self, before: Tensor, at: BoundaryPoints) -> tuple[Planes, Tensor]:
        """The normals past the bends, and which were inferred from a known neuron.

        Each is sought in the smallest space that the guide suggests, and in the whole one if that fails its
        check.
        """
        hints = self.guide.hints(before @ self.basis, at.point @ self.basis, at.across @ self.basis)
        planes = measure(
            self.view, at, hints.space @ self.basis.T, self.precision, BEND_SLOPE, self.basis, self.draws
        )
        inferred = hints.known & planes.error.isfinite()
        rows = where(planes.error.isinf() & (hints.space.any(2).sum(1) < self.basis.shape[1]))
        if len(rows):
            whole = self.basis.T.expand(len(rows), -1, -1)
            again = measure(self.view, at[rows], whole, self.precision, BEND_SLOPE, self.basis, self.draws)
            planes = planes.put(rows, again)
        return planes, inferred

    def _record(self, before: Planes, after: Planes, along: Tensor, inferred: Tensor) -> None:
        """Intersect each line of walk with the plane past its bend."""
        span = dot(after.point - before.point, along)
        distance = dot(after.point - before.point, after.across) / dot(along, after.across)
        error = torch.hypot(before.error, after.error)
        angle = (before.across - after.across).norm(dim=1)
        blur = 2 * self.precision.tolerance * magnitude(before.point) + error * span
        duals = Duals(
            (before.point + distance[:, None] * along) @ self.basis,
            before.across @ self.basis,
            after.across @ self.basis,
            error / angle,
            blur / angle,
            inferred,
        )
        # An intersection outside the stretch that was stepped over means that two bends lay in it.
        single = (distance > 0.05 * span) & (distance < 0.95 * span) & (angle > MIN_BEND * error)
        self.found.append(replace(self.found[0], duals=duals[single]))

    def _random_headings(self, count: int) -> Tensor:
        return self.draws.normal(count, self.basis.shape[1]) @ self.basis.T
