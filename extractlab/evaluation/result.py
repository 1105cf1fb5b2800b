"""The result of one trial, and how it is stored: as a row of results.csv, and as a file of its own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from extractlab.attacks.interface import Attack
from extractlab.attacks.registry import ATTACKS
from extractlab.defenses.interface import STORED_SETTINGS, Defense
from extractlab.defenses.registry import DEFENSES, make_defense
from extractlab.evaluation.goals import CopyScores
from extractlab.storage import read_record, write_atomic, write_record

RESULTS_FILE = "results.csv"
RESULTS_FORMAT = 1
_SCORES: TypeAdapter[CopyScores | None] = TypeAdapter(CopyScores | None)
_FORMULA = re.compile(r"(?!-\d+$)\s*[=+\-@]")

# Programs read results.csv, so each kind of run keeps its columns. Settings that are in none are appended.
Columns = tuple[str, ...]
_EXTRACTION_SETTINGS = ("cross_layer", "replicas", "marks_per_parameter", "growth_steps", "tail_steps")
_LISTED_SETTINGS = (*STORED_SETTINGS, *_EXTRACTION_SETTINGS)
_TRIAL = ("attack", "defense", "strength", "seed")
_ACCURACIES = ("queries", "victim_accuracy", "served_accuracy", "student_accuracy")
_ON_ROWS, _ON_RANDOM = ("agreement", "majority_share"), ("random_agreement", "random_majority_share")
_SERVED = ("served_kl", "calibration_error", "low_confidence_share", "labels_changed")
_DETAILS = ("status", "seconds", "max_queries", "predicted_cost", "worst_class", "worst_class_agreement")
DEFENSE_COLUMNS: Columns = (  # of a local audit, and of a distillation sweep
    *(*_TRIAL, *_ACCURACIES, *_ON_ROWS, *_ON_RANDOM),
    *(*_SERVED, *_DETAILS, "variant", *STORED_SETTINGS),
)
ENDPOINT_COLUMNS: Columns = (
    *(*_TRIAL, *_ACCURACIES, *_ON_ROWS, "held_out_rows"),
    *(*_ON_RANDOM, "random_rows", *_SERVED, *_DETAILS),
)
EXTRACTION_COLUMNS: Columns = (
    *(*_TRIAL, "max_queries", *_EXTRACTION_SETTINGS, *_ACCURACIES, "held_out_rows"),
    *(*_ON_ROWS, *_ON_RANDOM, "served_kl", "status", "modelled", "seconds"),
)


@dataclass(frozen=True, kw_only=True)
class Result:
    """One attack's copy at one budget. docs/reference.md defines the fields.

    Shares are fractions. What does not apply, or cannot be known from outside an endpoint, is None.
    """

    attack: str
    attack_version: int = 1  # it is no column of results.csv
    defense: str | None = None
    strength: float | None = None
    variant: str = ""  # the defense's settings that are not at their defaults, as text
    settings: Mapping[str, Any] = field(default_factory=dict)  # of the defense and of the attack
    seed: int
    queries: int
    max_queries: int | None = None
    seconds: float

    # The copy
    student_accuracy: float | None = None
    agreement: float  # on the held-out rows or, if there are none, on the random inputs
    majority_share: float
    held_out_rows: int | None = None
    random_agreement: float | None = None
    random_majority_share: float | None = None
    random_rows: int | None = None
    worst_class: str = ""  # of the target's answers, the one that the copy repeats least often
    worst_class_agreement: float | None = None
    status: str = ""  # an extraction's status; empty for a student
    modelled: bool | None = None  # whether an extraction's model of the victim held
    scores: CopyScores | None = None  # in a sweep, for curves.csv. They are no column of results.csv

    # The model, and what its honest clients get
    victim_accuracy: float | None = None
    served_accuracy: float | None = None
    served_kl: float | None = None
    calibration_error: float | None = None
    low_confidence_share: float | None = None
    labels_changed: int | None = None  # by the defense, over a student's queries and the held-out rows
    predicted_cost: float | None = None  # in served accuracy, where a closed form gives it

    @property
    def attack_kind(self) -> type[Attack]:
        return ATTACKS.named(self.attack)

    @property
    def served_with(self) -> Defense:
        """The defense with its settings. Only a result against a local model has one."""
        name = self.defense or ""
        own = {key: value for key, value in self.settings.items() if key in DEFENSES.named(name).model_fields}
        return make_defense(name, self.strength or 0.0, **own)

    def number(self, name: str) -> float:
        """The field `name`, for a caller that knows that this kind of run has measured it."""
        value: float | None = getattr(self, name)
        if value is None:
            raise ValueError(f"This result of {self.attack} has no {name}.")
        return value

    def row(self, columns: Columns) -> dict[str, Any]:
        added = (name for name in self.settings if name not in _LISTED_SETTINGS)
        values = {**self.settings, **vars(self)}
        return {name: values.get(name) for name in (*columns, *added)}

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Result":
        own = {each.name for each in fields(cls)}
        settings = {name: value for name, value in row.items() if name not in own and value is not None}
        given = {name: value for name, value in row.items() if name in own}
        given["scores"] = _SCORES.validate_python(row.get("scores"))
        return cls(**given, settings=settings)


def attack_column(setting: str) -> str:
    """The column of an attack's setting. The prefix keeps it apart from a defense's of the same name."""
    return setting if setting in _EXTRACTION_SETTINGS else f"attack_{setting}"


def write_results(results: Sequence[Result], columns: Columns, path: Path) -> None:
    write_table([result.row(columns) for result in results], RESULTS_FORMAT, path)


def write_table(rows: Sequence[Mapping[str, Any]], version: int, path: Path) -> None:
    """Write a CSV file whose last column is `format_version`, and whose text stays text in a spreadsheet."""
    cells = [{name: _as_text(cell) for name, cell in row.items()} for row in rows]
    table = pd.DataFrame(cells, dtype=object).assign(format_version=version)
    text = table.to_csv(index=False, lineterminator="\n")
    write_atomic(path, text.encode(errors="replace"))


def _as_text(cell: object) -> object:
    """The cell, with an apostrophe before any text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    cell = " ".join(cell.splitlines())
    return f"'{cell}" if _FORMULA.match(cell) else cell


def write_result(result: Result, columns: Columns, path: Path) -> None:
    scores = {"scores": asdict(result)["scores"]} if result.scores else {}
    write_record(
        path, RESULTS_FORMAT, result.row(columns) | scores | {"attack_version": result.attack_version}
    )


def read_result(path: Path, columns: Columns) -> Result:
    """The stored result. A file that lacks one of `columns` is refused as damaged."""
    return read_record(
        path, RESULTS_FORMAT, lambda row: Result.from_row({name: row[name] for name in columns} | row)
    )
