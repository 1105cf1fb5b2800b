"""Everything that an audit has measured, as the verdict and the report need it."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from extractlab.analysis.comparison import Comparison, compare
from extractlab.analysis.copy_record import CopyRecord
from extractlab.analysis.results import CRYPTANALYTIC, Row
from extractlab.analysis.shifting import Shift
from extractlab.analysis.switching import Switching
from extractlab.data.splits import Splits
from extractlab.defenses.diagnosis import Diagnosis
from extractlab.defenses.penalty import Calibration
from extractlab.models.victim import Victim


@dataclass(frozen=True)
class Findings:
    victim: Victim
    splits: Splits
    seed: int
    calibration: Calibration
    flip_thresholds: Tensor  # (n,), of the evaluation rows
    rows: tuple[Row, ...]
    copy: CopyRecord
    switching: Switching | None = None
    diagnosis: Diagnosis | None = None

    @cached_property
    def comparison(self) -> Comparison:
        return compare(self.rows, len(self.splits.evaluation))

    @property
    def extraction(self) -> Row:
        """The one against no defense."""
        return next(row for row in self.rows if row.attack == CRYPTANALYTIC and not row.variant)

    @property
    def shifts(self) -> list[Shift]:
        student = self.comparison.undefended.best
        noise = self.comparison.noise(student, student)
        rows = (row for row in self.rows if row.attack == CRYPTANALYTIC and row.variant)
        return [Shift(row, self.extraction, noise) for row in rows]

    @property
    def is_thorough(self) -> bool:
        """Whether attackers who know the defense were tried."""
        return len(self.comparison.undefended.outcomes) > 2
