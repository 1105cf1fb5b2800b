"""A sweep's rows as curves of agreement against queries: one for each setting, and one for the student."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from extractlab.analysis.findings import Model
from extractlab.analysis.results import CRYPTANALYTIC, SweepRow
from extractlab.analysis.scoring import RANDOM_ROWS, Agreement, Box
from extractlab.analysis.wording import NOT_TESTED, agreement_phrase, input_names


@dataclass(frozen=True)
class Spread:
    mean: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class Point:
    """One setting at one budget, over all seeds."""

    rows: tuple[SweepRow, ...]

    def spread(self, column: str) -> Spread:
        values = [getattr(row, column) for row in self.rows]
        return Spread(fmean(values), min(values), max(values))

    @property
    def exact(self) -> int:
        return sum(row.status == "exact" for row in self.rows)


@dataclass(frozen=True)
class Curve:
    name: str
    is_student: bool
    points: tuple[Point, ...]  # by rising budget


@dataclass(frozen=True)
class Measure:
    """A set of inputs on which every copy was scored."""

    column: str
    inputs: str
    rows: int
    majority_share: float


@dataclass(frozen=True)
class Curves:
    lines: tuple[Curve, ...]
    measures: tuple[Measure, ...]  # the random inputs first
    headline: str
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class ExtractionFindings:
    victim: Model
    rows: tuple[SweepRow, ...]
    settings: tuple[str, ...]  # the columns that tell extractions apart
    bounds: Box | None
    caveat: str  # stands before the headline
    failures: Mapping[str, str]

    @cached_property
    def curves(self) -> Curves:
        curves = _gather(self.rows, self.settings, self.bounds)
        return replace(curves, headline=f"{self.caveat} {curves.headline}".strip())


def _gather(rows: Sequence[SweepRow], settings: Sequence[str], bounds: Box | None) -> Curves:
    """The settings that vary name the curves."""
    extractions = [row for row in rows if row.attack == CRYPTANALYTIC]
    varied = [key for key in settings if len({getattr(row, key) for row in extractions}) > 1]
    grouped: dict[tuple[str, bool], dict[int, list[SweepRow]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        parts = ["Extraction", *(f"{key} {getattr(row, key)}".lower() for key in varied)]
        key = (", ".join(parts), False) if row.attack == CRYPTANALYTIC else ("Student", True)
        grouped[key][row.max_queries].append(row)
    lines = tuple(
        Curve(*key, tuple(Point(tuple(budgets[budget])) for budget in sorted(budgets)))
        for key, budgets in grouped.items()
    )
    (held_out, random), first = input_names(bounds), rows[0]
    measures = [Measure("random_agreement", random, RANDOM_ROWS, first.random_majority_share)]
    if first.held_out_rows:
        measures.append(Measure("agreement", held_out, first.held_out_rows, first.majority_share))
    warnings = []
    if untested := sum(not row.modelled for row in extractions):
        warnings.append(
            f"In {untested} of {len(extractions)} extractions the boundary was curved or noisy, so the "
            f"model was {NOT_TESTED}. Those copies are only students trained on labels."
        )
    return Curves(lines, tuple(measures), _headline(rows, measures), tuple(warnings))


def _headline(rows: Sequence[SweepRow], measures: Sequence[Measure]) -> str:
    """The attacker's best trial: a mean over settings would flatter the victim."""
    best = max(rows, key=lambda row: (row.status == "exact", row.random_agreement, -row.queries))
    scores = " and ".join(
        agreement_phrase(Agreement(getattr(best, each.column), each.majority_share, each.rows), each.inputs)
        for each in measures
    )
    copy = "an exact copy" if best.status == "exact" else "a copy" if best.modelled else "a student"
    return f"In the best trial, {best.queries:,} labels gave {copy} that agrees on {scores}."
