"""Checking a finished copy against the victim, with queries that played no part in making it."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, batches, where
from extractlab.attacks.cryptanalysis.boundary.bisection import BoundaryPoints, OracleView
from extractlab.attacks.cryptanalysis.reconstruction.network import CandidateCopy
from extractlab.attacks.cryptanalysis.workers import Workers
from extractlab.attacks.recovery import beats_constant
from extractlab.models.training import one_thread
from extractlab.targets.oracle import BudgetSpent, Oracle

EXACT_DISTANCE = 1e-9
MIN_BOUNDARY_POINTS = 2000  # at the data's own scale, for a copy to be called exact
MIN_RANDOM_INPUTS = 10_000
SCALES = (1.0, 3.0)  # half the points lie further out, where a rare neuron that is missing would show
CHUNK = 4096  # inputs at a time, so that those answered count if an endpoint stops
TASK_NUMBERS = 2**20  # in the random inputs of one task


@dataclass(frozen=True)
class AgreementCheck:
    """How often a copy disagreed with the victim, on random inputs and beside its own boundary."""

    inputs: int
    disagreements: int
    commonest: int  # how many of the inputs had the victim's most common label
    points: int
    misses: int  # boundary points with a disagreement on either side

    @property
    def agreement(self) -> float | None:
        return 1 - self.disagreements / self.inputs if self.inputs else None

    @property
    def flawless(self) -> bool:
        return self.points > 0 and not self.disagreements and not self.misses

    @property
    def exact(self) -> bool:
        enough = self.inputs >= MIN_RANDOM_INPUTS and self.points >= len(SCALES) * MIN_BOUNDARY_POINTS
        return self.flawless and enough

    def faults(self) -> tuple[float, float]:
        """The shares of inputs, then of boundary points, that were not confirmed. Copies are ranked by it."""
        return (
            self.disagreements / self.inputs if self.inputs else 1.0,
            self.misses / self.points if self.points else 1.0,
        )

    @property
    def useful(self) -> bool:
        """Whether the copy makes under half the errors of always answering with the most common label."""
        return beats_constant(self.disagreements, self.inputs, self.commonest)


@dataclass(frozen=True)
class CheckOutcome:
    """A check, and the places at which the copy failed it."""

    check: AgreementCheck
    wrong_points: BoundaryPoints  # on the copy's boundary


@dataclass(frozen=True)
class _CheckTask:
    key: tuple[int, ...]
    inputs: int
    points: int


@dataclass(frozen=True)
class _Compared:
    labels: Tensor  # the victim's, for the random inputs
    disagreements: int
    points: int
    misses: int
    wrong_points: BoundaryPoints  # the first few


def verify(
    oracle: Oracle,
    copy: CandidateCopy,
    inputs: int,
    points: int,
    key: tuple[int, ...],
    workers: Workers,
    kept: int,
) -> CheckOutcome:
    """Compare labels on random `inputs`, and on either side of `points` of the copy's boundary.

    Where both sides agree, the victim's boundary passes between them, so the point is the victim's too.
    The model that is checked is the exported one, rounding and all. If the answers end early, the check
    counts only what was answered. Up to `kept` of the wrong points come back.
    """
    count = len(batches(inputs, copy.frame.dim, TASK_NUMBERS))
    tasks = [_CheckTask((*key, i), (inputs + i) // count, (points + i) // count) for i in range(count)]
    limits = [task.inputs + 2 * task.points for task in tasks]
    parts = workers.only_if(count > 2).ask(_compare, (copy, kept), tasks, oracle, limits)
    labels = torch.cat([part.labels for part in parts])
    check = AgreementCheck(
        len(labels),
        sum(part.disagreements for part in parts),
        int(labels.unique(return_counts=True)[1].max()) if len(labels) else 0,
        sum(part.points for part in parts),
        sum(part.misses for part in parts),
    )
    return CheckOutcome(check, BoundaryPoints.join([part.wrong_points for part in parts])[:kept])


@one_thread()
def _compare(shared: tuple[CandidateCopy, int], task: _CheckTask, oracle: Oracle) -> _Compared:
    copy, kept = shared
    frame, device = copy.frame, copy.basis.device
    view, draws, model = OracleView(oracle, frame), Draws(*task.key, device=device), copy.export().to(device)

    def copied(batch: Tensor) -> Tensor:
        return model(frame.inputs(batch)).argmax(1)

    labels, disagreements = [torch.zeros(0, dtype=torch.int64, device=device)], 0
    with suppress(BudgetSpent):
        for start in range(0, task.inputs, CHUNK):
            batch = frame.reference(min(CHUNK, task.inputs - start), draws)
            labels.append(view(batch))
            disagreements += int((labels[-1] != copied(batch)).sum())

    at = copy.boundary(task.points, SCALES, draws)
    # 1e-9 in the victim's units or in the data's spreads, whichever is less.
    step = EXACT_DISTANCE * at.across / (at.across * frame.scale).norm(dim=1, keepdim=True).clamp_min(1)
    missed = torch.zeros_like(at.classes[:, 0], dtype=torch.bool)
    try:
        for side, expected in zip((at.point - step, at.point + step), at.classes.T, strict=True):
            missed |= (view(side) != expected) | (copied(side) != expected)
    except BudgetSpent:
        at, missed = at[:0], missed[:0]
    return _Compared(torch.cat(labels), disagreements, len(at), int(missed.sum()), at[where(missed)[:kept]])
