"""A distillation sweep's report.html: the ranking, then whichever tables and figures the trials support."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from extractlab.analysis import paper_tables, relaxation_charts, student_charts
from extractlab.analysis.cells import Estimate, Grid, Unanswerable, grids
from extractlab.analysis.comparison import LABELS_ONLY, MAX_ACCURACY_COST
from extractlab.analysis.drawing import draw
from extractlab.analysis.exhibits import Chart, Column, Entry, Exhibit, Table
from extractlab.analysis.report import _data_uri, _write_page
from extractlab.analysis.results import Row
from extractlab.analysis.scoring import CONFIDENT
from extractlab.analysis.standings import Standing, Standings, rank_settings
from extractlab.analysis.wording import option_name, percent, points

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


@dataclass(frozen=True)
class _Part:
    exhibit: Exhibit
    scope: str = ""

    @property
    def image(self) -> str | None:
        return _data_uri(draw(self.exhibit)) if isinstance(self.exhibit, Chart) else None


def write_distillation_report(
    title: str,
    notes: Sequence[str],
    rows: Sequence[Row],
    diagnosis: Mapping[str, Any],
    evaluation_rows: int,
    path: Path,
) -> str:
    """`diagnosis` is the content of diagnosis.json. Returns the headline, which is the largest budget's."""
    found = grids(rows)
    standings = [rank_settings(grid, evaluation_rows) for grid in found]
    parts: list[_Part] = []
    for grid, ranked in zip(found, standings, strict=True):
        scope = f" ({_budget(grid)})" if len(found) > 1 else ""
        parts += (_Part(exhibit, scope) for exhibit in _exhibits(grid, ranked, bool(scope)))
    headline = standings[0].headline
    if len(found) > 1:
        headline += f" That is with {_budget(found[0])}; smaller budgets follow."
    _write_page(
        "distillation.html",
        path,
        title=title,
        headline=headline,
        warnings=[
            f"With {_budget(grid)}: {warning}" if len(found) > 1 else warning
            for grid, ranked in zip(found, standings, strict=True)
            for warning in ranked.warnings
        ],
        notes=notes,
        parts=parts,
        evaluation_rows=evaluation_rows,
    )
    return headline


def _budget(grid: Grid) -> str:
    return "no query limit" if grid.max_queries is None else f"at most {grid.max_queries:,} queries"


def _exhibits(grid: Grid, standings: Standings, repeat_headline: bool) -> Iterator[Exhibit]:
    yield _ranking(grid, standings, f"{standings.headline} " if repeat_headline else "")
    yield _harm(standings)
    for build in _OF_TRIALS:
        with suppress(Unanswerable):
            yield build(grid)


def _ranking(grid: Grid, standings: Standings, opening: str) -> Table:
    def entries(line: Standing) -> tuple[Entry, ...]:
        best = line.cells[line.option.best.attack]
        return (
            option_name(line.option),
            str(line.rank or "not ranked"),
            best.attack + ("*" if best.carried else "") if line.rank else None,
            *(line.cells[attack].spread() if attack in line.cells else None for attack in grid.attacks),
            best.spread("agreement") if line.rank else None,
            best.cost,
            None if line.helps is None else "yes" if line.helps else "no",
        )

    first = standings.lines[0].option.served
    caption = (
        f"{opening}The accuracy of each attacker's student, beside the model's {percent(first.victim_accuracy)}"
        ". Ranks go by the best attacker, and differences within the range over seeds are ties. A setting "
        "helps if that student loses more than honest clients do, by more than that range, and clients lose "
        f"at most {points(MAX_ACCURACY_COST)}."
    )
    if any(cell.carried for line in standings.lines for cell in line.cells.values()):
        caption += (
            " Settings that change no label share one set of hard students (*): the answers are the same."
        )
    columns = (
        Column("Served with"),
        Column("Rank"),
        Column("Best attacker"),
        *(Column(attack.capitalize(), "percent") for attack in grid.attacks),
        Column(f"Best student's agreement (most common label: {percent(first.majority_share)})", "percent"),
        paper_tables.COST,
        Column("Helps?"),
    )
    return Table("Settings by their best attacker", caption, columns, tuple(map(entries, standings.lines)))


def _harm(standings: Standings) -> Table:
    def entries(line: Standing) -> tuple[Entry, ...]:
        row = line.option.served
        read: tuple[Entry, ...] = row.served_kl, row.calibration_error, row.low_confidence_share
        if line.option.defense == LABELS_ONLY:
            read = (Estimate(None, reason="no probabilities are served"),) * len(read)
        return option_name(line.option), row.served_accuracy, *read

    return Table(
        "What honest clients get",
        "A setting that keeps every label can still mislead a client who reads the probabilities.",
        (
            Column("Served with"),
            Column("Accuracy", "percent"),
            Column("Served KL (nats)", "number"),
            Column("Calibration error", "percent"),
            Column(f"Confidence below {CONFIDENT}", "percent"),
        ),
        tuple(map(entries, sorted(standings.lines, key=lambda line: line.option.harm))),
    )
