"""A distillation sweep's report.html: the settings ranked by their best attacker, and their harm."""

from collections.abc import Sequence
from pathlib import Path

from extractlab.analysis.distillation.grid import Grid, grids
from extractlab.analysis.distillation.ranking import Ranking, rank_settings
from extractlab.analysis.distillation.tables import harm, ranking
from extractlab.analysis.findings import Findings
from extractlab.analysis.pages.prices import sweep_values
from extractlab.analysis.pages.rendering import Summary, write_page

MOST_REPEATS = 3  # of one warning, for different budgets


def write(findings: Findings, path: Path) -> Summary:
    """Write the page, whose headline is that of the largest budget."""
    found = grids(findings.results)
    rankings = [rank_settings(grid, findings.data.evaluation, not findings.failures) for grid in found]
    tables = [
        (table, f" ({grid.budget})" if len(found) > 1 else "")
        for grid, ranked in zip(found, rankings, strict=True)
        for table in (ranking(grid, ranked), harm(ranked))
    ]
    headline = rankings[0].headline
    if len(found) > 1 and not findings.failures:
        headline += f" That is with {found[0].budget}; smaller budgets follow."
    warnings = _warnings(found, rankings)
    top = Summary(headline, tuple(warnings))
    write_page("distillation.html", path, findings, top, tables=tables, **sweep_values(findings))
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
