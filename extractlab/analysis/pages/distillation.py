"""A distillation sweep's report.html: the ranking, then whichever tables and figures the trials support."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from extractlab.analysis.findings import Findings
from extractlab.analysis.pages.prices import sweep_values
from extractlab.analysis.pages.rendering import Summary, data_uri, write_page
from extractlab.analysis.paper import diagnosis_charts, relaxation_charts, student_charts, tables
from extractlab.analysis.paper.charts import Chart, TableOrChart
from extractlab.analysis.paper.drawing import draw
from extractlab.analysis.paper.grid import Grid, Unanswerable, grids
from extractlab.analysis.paper.ranking import Ranking, rank_settings
from extractlab.analysis.paper.ranking_tables import harm, ranking

Input = TypeVar("Input")
_OF_TRIALS: tuple[Callable[[Grid], TableOrChart], ...] = (
    student_charts.main_result,
    tables.operating_points,
    student_charts.decomposition_bars,
    student_charts.temperatures,
    student_charts.fidelity,
    tables.matched_kl,
    tables.exchange_rates,
    relaxation_charts.enforcement,
    relaxation_charts.channels,
    relaxation_charts.sacrifices,
    student_charts.floors,
    tables.predicted_costs,
)
_OF_DIAGNOSIS = (
    diagnosis_charts.confidence,
    diagnosis_charts.margin_blindness,
    diagnosis_charts.penalty_by_rank,
)

MOST_REPEATS = 3  # of one warning, for different budgets


@dataclass(frozen=True)
class _Section:
    """A table or a chart of the page."""

    content: TableOrChart
    scope: str = ""

    @property
    def image(self) -> str | None:
        return data_uri(draw(self.content)) if isinstance(self.content, Chart) else None


def write(findings: Findings, path: Path) -> Summary:
    """Write the page.

    The headline is the largest budget's, and the warnings say what the trials leave open.
    """
    found, diagnosis = grids(findings.results), findings.diagnosis
    rankings = [rank_settings(grid, findings.data.evaluation, not findings.failures) for grid in found]
    parts: list[_Section] = []
    for grid, ranked in zip(found, rankings, strict=True):
        scope = f" ({grid.budget})" if len(found) > 1 else ""
        parts += (_Section(content, scope) for content in _of_trials(grid, ranked, diagnosis))
    parts += map(_Section, _supported(_OF_DIAGNOSIS, diagnosis))
    headline = rankings[0].headline
    if len(found) > 1 and not findings.failures:
        headline += f" That is with {found[0].budget}; smaller budgets follow."
    warnings = _warnings(found, rankings)
    top = Summary(headline, tuple(warnings))
    write_page("distillation.html", path, findings, top, parts=parts, **sweep_values(findings))
    return Summary(headline, (*findings.warnings, *warnings))


def _warnings(found: Sequence[Grid], rankings: Sequence[Ranking]) -> list[str]:
    """Each budget's warnings. One that holds for many budgets stands once."""
    pairs = [
        (grid.budget, warning)
        for grid, ranked in zip(found, rankings, strict=True)
        for warning in ranked.warnings
    ]
    if len(found) == 1:
        return [warning for _, warning in pairs]
    lines = []
    for budget, warning in pairs:
        own = [each for each, text in pairs if text == warning]
        if len(own) <= MOST_REPEATS:
            lines.append(f"With {budget}: {warning}")
        elif budget == own[0]:
            lines.append(f"With {budget}, and {len(own) - 1} more of the budgets: {warning}")
    return lines


def _of_trials(grid: Grid, ranked: Ranking, diagnosis: Mapping[str, Any]) -> Iterator[TableOrChart]:
    yield ranking(grid, ranked)
    yield harm(ranked)
    yield from _supported((*_OF_TRIALS, partial(diagnosis_charts.regimes, diagnosis)), grid)


def _supported(builders: Sequence[Callable[[Input], TableOrChart]], source: Input) -> Iterator[TableOrChart]:
    for build in builders:
        with suppress(Unanswerable):
            yield build(source)
