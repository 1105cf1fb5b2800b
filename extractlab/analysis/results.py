"""results.csv: one row for each trial."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd

from extractlab.storage import read_record, write_atomic, write_record

RESULTS_FORMAT = 1
CRYPTANALYTIC = "cryptanalytic"


@dataclass(frozen=True)
class Row:
    """One attack on one defense. Shares are fractions, measured on the evaluation rows."""

    attack: str
    defense: str
    strength: float
    seed: int
    queries: int
    victim_accuracy: float
    served_accuracy: float
    student_accuracy: float
    agreement: float  # of the copy with the undefended victim
    majority_share: float
    random_agreement: float
    random_majority_share: float
    served_kl: float
    calibration_error: float
    low_confidence_share: float
    labels_changed: int  # by the defense, over the attacker's queries and the evaluation rows
    status: str  # an extraction's status; empty for a student
    seconds: float


def write_results(rows: Sequence[Row], path: Path) -> None:
    table = pd.DataFrame([{**asdict(row), "format_version": RESULTS_FORMAT} for row in rows])
    write_atomic(path, table.to_csv(index=False, lineterminator="\n").encode())


def write_row(row: Row, path: Path) -> None:
    """Store one finished trial, so that a resumed run need not repeat it."""
    write_record(path, RESULTS_FORMAT, asdict(row))


def read_row(path: Path) -> Row:
    return read_record(path, RESULTS_FORMAT, lambda fields: Row(**fields))
