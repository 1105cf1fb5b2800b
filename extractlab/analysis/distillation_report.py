"""A distillation sweep's report.html: the ranking, then whichever tables and figures the trials support."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from extractlab.analysis import diagnosis_charts, paper_tables, relaxation_charts, student_charts
from extractlab.analysis.cells import Grid, Unanswerable, grids
from extractlab.analysis.drawing import draw
from extractlab.analysis.exhibits import Chart, Exhibit
from extractlab.analysis.report import data_uri, write_page
from extractlab.analysis.results import Row
from extractlab.analysis.standing_tables import harm, ranking
from extractlab.analysis.standings import Standings, rank_settings

Source = TypeVar("Source")
_OF_TRIALS: tuple[Callable[[Grid], Exhibit], ...] = (
    student_charts.main_result,
    paper_tables.operating_points,
    student_charts.decomposition_bars,
    student_charts.temperatures,
    student_charts.fidelity,
    paper_tables.matched_kl,
    paper_tables.exchange_rates,
    relaxation_charts.enforcement,
    relaxation_charts.channels,
    relaxation_charts.sacrifices,
    student_charts.floors,
    paper_tables.predicted_costs,
)
_OF_DIAGNOSIS = (
    diagnosis_charts.confidence,
    diagnosis_charts.margin_blindness,
    diagnosis_charts.penalty_by_rank,
)


@dataclass(frozen=True)
class _Part:
    exhibit: Exhibit
    scope: str = ""

    @property
    def image(self) -> str | None:
        return data_uri(draw(self.exhibit)) if isinstance(self.exhibit, Chart) else None


@dataclass(frozen=True)
class DistillationFindings:
    title: str
    notes: tuple[str, ...]
    rows: tuple[Row, ...]
    diagnosis: Mapping[str, Any]  # the content of diagnosis.json
    evaluation_rows: int
    warnings: tuple[str, ...] = ()
    failures: Mapping[str, str] = field(default_factory=dict)


def write_distillation_report(findings: DistillationFindings, path: Path) -> tuple[str, list[str]]:
    """Returns the headline, which is the largest budget's, and what the trials leave open."""
    found, diagnosis, evaluation_rows = grids(findings.rows), findings.diagnosis, findings.evaluation_rows
    standings = [rank_settings(grid, evaluation_rows, not findings.failures) for grid in found]
    parts: list[_Part] = []
    for grid, ranked in zip(found, standings, strict=True):
        scope = f" ({grid.budget})" if len(found) > 1 else ""
        parts += (_Part(exhibit, scope) for exhibit in _of_trials(grid, ranked, diagnosis))
    parts += map(_Part, _supported(_OF_DIAGNOSIS, diagnosis))
    headline = standings[0].headline
    if len(found) > 1 and not findings.failures:
        headline += f" That is with {found[0].budget}; smaller budgets follow."
    warnings = [
        f"With {grid.budget}: {warning}" if len(found) > 1 else warning
        for grid, ranked in zip(found, standings, strict=True)
        for warning in ranked.warnings
    ]
    write_page(
        "distillation.html",
        path,
        findings.failures,
        title=findings.title,
        headline=headline,
        warnings=warnings,
        notes=(*findings.warnings, *findings.notes),
        parts=parts,
        evaluation_rows=evaluation_rows,
    )
    return headline, warnings


def _of_trials(grid: Grid, standings: Standings, diagnosis: Mapping[str, Any]) -> Iterator[Exhibit]:
    yield ranking(grid, standings)
    yield harm(standings)
    yield from _supported((*_OF_TRIALS, partial(diagnosis_charts.regimes, diagnosis)), grid)


def _supported(builders: Sequence[Callable[[Source], Exhibit]], source: Source) -> Iterator[Exhibit]:
    for build in builders:
        with suppress(Unanswerable):
            yield build(source)
