"""results.csv: one row for each trial."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

import pandas as pd

from extractlab.defenses.interface import STORED_SETTINGS
from extractlab.storage import read_record, write_atomic, write_record

RESULTS_FILE = "results.csv"
RESULTS_FORMAT = 1
DIAGNOSIS_FILE, DIAGNOSIS_FORMAT = "diagnosis.json", 1  # beside the results of a distillation sweep
CRYPTANALYTIC = "cryptanalytic"
_FORMULA = re.compile(r"(?!-\d+$)\s*[=+\-@]")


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
    max_queries: int | None = None
    predicted_cost: float | None = None  # in served accuracy, where a closed form gives it
    worst_class: str = ""  # of the victim's answers, the one that the copy repeats least often
    worst_class_agreement: float | None = None
    variant: str = ""  # those of the settings below that are not at their defaults
    floor: float = STORED_SETTINGS["floor"]
    temperature: float = STORED_SETTINGS["temperature"]
    gate: float = STORED_SETTINGS["gate"]
    enforcement: float = STORED_SETTINGS["enforcement"]
    min_strength: float = STORED_SETTINGS["min_strength"]
    sacrifice: float = STORED_SETTINGS["sacrifice"]
    gamma: float = STORED_SETTINGS["gamma"]
    input_step: float = STORED_SETTINGS["input_step"]


@dataclass(frozen=True, kw_only=True)
class SweepRow:
    """One trial of an extraction sweep. What does not apply to it is None."""

    attack: str
    defense: str = "none"
    strength: float = 0.0
    seed: int
    max_queries: int
    cross_layer: bool | None = None
    replicas: int | None = None
    marks_per_parameter: float | None = None
    growth_steps: int | None = None
    tail_steps: int | None = None
    queries: int
    victim_accuracy: float | None
    served_accuracy: float | None
    student_accuracy: float | None
    held_out_rows: int
    agreement: float  # on the held-out rows or, if there are none, on the random inputs
    majority_share: float
    random_agreement: float
    random_majority_share: float
    served_kl: float = 0.0  # nothing is defended
    status: str = ""
    modelled: bool | None = None
    seconds: float


@dataclass(frozen=True, kw_only=True)
class EndpointRow:
    """One attack on an endpoint. What cannot be known from its answers is None."""

    attack: str
    defense: None = None
    strength: None = None
    seed: int
    queries: int
    victim_accuracy: None = None
    served_accuracy: float
    student_accuracy: float
    agreement: float  # of the copy with the served labels
    majority_share: float
    held_out_rows: int
    random_agreement: float | None
    random_majority_share: float | None
    random_rows: int
    served_kl: None = None
    calibration_error: float | None
    low_confidence_share: float | None
    labels_changed: None = None
    status: str
    seconds: float
    max_queries: int
    predicted_cost: None = None
    worst_class: str
    worst_class_agreement: float


AnyRow = TypeVar("AnyRow", Row, SweepRow, EndpointRow)


def write_results(rows: Sequence[AnyRow], path: Path) -> None:
    cells = [{name: _as_text(cell) for name, cell in asdict(row).items()} for row in rows]
    table = pd.DataFrame(cells, dtype=object).assign(format_version=RESULTS_FORMAT)
    text = table.to_csv(index=False, lineterminator="\n")
    write_atomic(path, text.encode(errors="replace"))


def _as_text(cell: object) -> object:
    """A spreadsheet would run a class name that looks like a formula. A leading apostrophe keeps it text."""
    if not isinstance(cell, str):
        return cell
    cell = " ".join(cell.splitlines())
    return f"'{cell}" if _FORMULA.match(cell) else cell


def write_row(row: AnyRow, path: Path) -> None:
    """Store one finished trial, so that a resumed run need not repeat it."""
    write_record(path, RESULTS_FORMAT, asdict(row))


def read_row(path: Path, kind: type[AnyRow]) -> AnyRow:
    return read_record(path, RESULTS_FORMAT, lambda fields: kind(**fields))
