"""Everything that an audit has measured, as the verdict and the report need it."""

from dataclasses import dataclass
from functools import cached_property

from extractlab.analysis.comparison import Comparison, compare
from extractlab.analysis.copy_record import CopyRecord
from extractlab.analysis.results import CRYPTANALYTIC, Row
from extractlab.analysis.scoring import ClassScore
from extractlab.analysis.shifting import Shift
from extractlab.analysis.switching import Switching
from extractlab.data.splits import Splits
from extractlab.defenses.diagnosis import Diagnosis
from extractlab.models.victim import Victim


@dataclass(frozen=True)
class Model:
    """What a report says of a victim."""

    name: str
    summary: str
    notes: tuple[str, ...] = ()
    is_demo: bool = False

    @classmethod
    def of(cls, victim: Victim) -> "Model":
        return cls(victim.name, victim.summary, victim.notes, victim.is_demo)


@dataclass(frozen=True)
class Sizes:
    """The data's name, and the rows in each of its `Splits`."""

    name: str
    evaluation: int
    pool: int
    proxy: int
    holdout: int
    from_test: bool

    @classmethod
    def of(cls, splits: Splits) -> "Sizes":
        parts = (splits.evaluation, splits.pool, splits.proxy, splits.holdout)
        evaluation, pool, proxy, holdout = map(len, parts)
        return cls(splits.pool.name, evaluation, pool, proxy, holdout, splits.from_test)


@dataclass(frozen=True)
class Findings:
    victim: Model
    splits: Sizes
    seed: int
    epsilon: float  # the penalty's step
    epsilon_error: float  # relative, against the exact derivative
    flip_thresholds: tuple[float, ...]  # of the evaluation rows
    rows: tuple[Row, ...]
    copy: CopyRecord | None  # None if label-only extraction was not run
    switching: Switching | None = None
    diagnosis: Diagnosis | None = None
    untested: str | None = None  # why it was not
    picky: bool = False  # the victim fails on Gaussian inputs
    warnings: tuple[str, ...] = ()  # from checking the model and splitting the data
    notes: tuple[str, ...] = ()  # what was assumed in reading them
    classes: tuple[ClassScore, ...] = ()  # the victim's accuracy on each
    student: str = "mlp"
    proxy: str = "mlp"
    bundle: str = ""  # where the recommended bundle is, or why there is none

    @property
    def modelled(self) -> bool:
        """Whether the victim was tested by cryptanalytic extraction."""
        return self.copy is not None and self.copy.modelled

    @cached_property
    def comparison(self) -> Comparison:
        return compare(self.rows, self.splits.evaluation)

    @property
    def extraction(self) -> Row | None:
        """The one against no defense."""
        return next((row for row in self.rows if row.attack == CRYPTANALYTIC and not row.variant), None)

    @property
    def shifts(self) -> list[Shift]:
        student = self.comparison.undefended.best
        noise = self.comparison.noise(student, student)
        rows = (row for row in self.rows if row.attack == CRYPTANALYTIC and row.variant)
        return [Shift(row, self.extraction, noise) for row in rows] if self.extraction else []

    @property
    def is_thorough(self) -> bool:
        """Whether attackers who know the defense were tried."""
        return len(self.comparison.undefended.outcomes) > 2
