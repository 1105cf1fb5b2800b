"""What every phase of one extraction works with, and how they share its budget."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

from extractlab.attacks.cryptanalysis.arrays import Draws
from extractlab.attacks.cryptanalysis.boundary import View
from extractlab.attacks.cryptanalysis.ledger import Ledger
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.executor import Executor

FINAL_CHECK_QUERIES = 70_000
# A budget is spent in this order, and each phase leaves the later ones a share of it, up to what they can
# use.
CHECK_SHARE = 0.1
COPY_SHARE, COPY_QUERIES = 0.2, 1_000_000


class Stream(IntEnum):
    """Keeps the random numbers of the phases apart."""

    SURVEY = 0
    SUBSPACE = 1
    WALK = 2
    STEERING = 3
    GEOMETRY = 4
    RECONSTRUCTION = 5
    TAIL = 6
    CHECK = 7
    GROWTH = 8


@dataclass(frozen=True)
class Context:
    view: View
    executor: Executor
    settings: CryptanalysisSettings
    ledger: Ledger
    progress: Callable[[str], None]

    def key(self, stream: Stream, *index: int) -> tuple[int, ...]:
        return (self.settings.seed, int(stream), *index)

    def draws(self, stream: Stream, *index: int) -> Draws:
        return Draws(*self.key(stream, *index), device=self.view.frame.centre.device)

    @property
    def check_reserve(self) -> int:
        """Queries kept back for the final check."""
        budget = self.view.oracle.max_queries
        return 0 if budget is None else min(FINAL_CHECK_QUERIES, int(CHECK_SHARE * budget))

    @property
    def copy_reserve(self) -> int:
        """Queries kept back for making a copy of whatever geometry has found, and checking it."""
        budget = self.view.oracle.max_queries
        return 0 if budget is None else self.check_reserve + min(COPY_QUERIES, int(COPY_SHARE * budget))

    def spare(self, reserve: int, wanted: int) -> int:
        """How many of the `wanted` queries can be had without touching `reserve`."""
        remaining = self.view.oracle.remaining
        return wanted if remaining is None else max(0, min(wanted, remaining - reserve))

    @contextmanager
    def stage(self, name: str, reserve: int = 0) -> Iterator[None]:
        """Charge the block to the stage `name`. The oracle refuses it the last `reserve` queries."""
        with self.ledger.stage(name), self.view.oracle.keeping(reserve):
            yield
