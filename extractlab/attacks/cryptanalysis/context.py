"""What every stage of one extraction works with, and how they share its budget."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

from extractlab.attacks.costs import CostCounter
from extractlab.attacks.cryptanalysis.arrays import Draws
from extractlab.attacks.cryptanalysis.boundary.bisection import OracleView
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.attacks.cryptanalysis.workers import Workers
from extractlab.executor import Executor


class RandomStream(IntEnum):
    """The purposes of random numbers. Each has a stream of its own, so that none shifts another's."""

    SURVEY = 0
    SUBSPACE = 1
    WALK = 2
    TARGETING = 3
    GEOMETRY = 4
    RECONSTRUCTION = 5
    TAIL = 6
    CHECK = 7
    GROWTH = 8
    STUDENT = 9


@dataclass(frozen=True)
class ExtractionContext:
    """What stays the same throughout one run of an extraction."""

    view: OracleView
    executor: Executor
    settings: CryptanalysisSettings
    costs: CostCounter
    progress: Callable[[str], None]
    student_labels: int = 0  # that geometry must leave for a student
    has_geometry: bool = True  # without it, no copy can be exact

    @property
    def workers(self) -> Workers:
        return Workers(self.executor, self.view.frame.centre.device)

    def key(self, stream: RandomStream, *index: int) -> tuple[int, ...]:
        return (self.settings.seed, int(stream), *index)

    def draws(self, stream: RandomStream, *index: int) -> Draws:
        return Draws(*self.key(stream, *index), device=self.view.frame.centre.device)

    @property
    def check_reserve(self) -> int:
        """Queries kept back for the final check."""
        budget, reserves = self.view.oracle.max_queries or 0, self.settings.reserves
        most = reserves.final_check_queries
        if not self.has_geometry:
            most = min(most, max(reserves.student_check_queries, int(reserves.student_check_share * budget)))
        return min(most, int(reserves.check_share * budget))

    @property
    def copy_reserve(self) -> int:
        """Queries kept back for making a copy of whatever geometry has found, or a student, and its check."""
        budget, reserves = self.view.oracle.max_queries, self.settings.reserves
        if budget is None:
            return 0
        share = min(reserves.copy_queries, int(reserves.copy_share * budget))
        student = self.student_labels and self.student_labels + self.trial_queries
        return self.check_reserve + max(share, student)

    @property
    def trial_queries(self) -> int:
        """Queries for a check that ranks one copy against another."""
        budget, reserves = self.view.oracle.max_queries, self.settings.reserves
        most = reserves.trial_check_queries
        return most if budget is None else min(most, int(reserves.check_share * budget) // 3)

    def spare(self, reserve: int, wanted: int) -> int:
        """How many of the `wanted` queries can be had without touching `reserve`."""
        remaining = self.view.oracle.remaining
        return wanted if remaining is None else max(0, min(wanted, remaining - reserve))

    def can_spare(self, reserve: int, wanted: int) -> bool:
        return self.spare(reserve, wanted) == wanted

    @contextmanager
    def stage(self, name: str, reserve: int = 0) -> Iterator[None]:
        """Charge the block to the stage `name`. The oracle refuses it the last `reserve` queries."""
        with self.costs.stage(name), self.view.oracle.keeping(reserve):
            yield
