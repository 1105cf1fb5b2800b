"""What the commands print when they end."""

import math
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from extractlab.analysis.report import Report
    from extractlab.evaluation.copy_record import SavedCopy


MOST_LINES = 20  # with which an audit ends


def print_report(report: "Report") -> None:
    """The terminal wraps the lines itself, so that a command can be pasted."""
    console = Console(soft_wrap=True)
    if report.summary:
        lines = _fitted(report, console.width)
    else:
        lines = [*_lines(report, len(report.warnings)), Text(f"Results: {report.results_path}")]
    for line in lines:
        console.print(line)


def _fitted(report: "Report", columns: int) -> list[Text]:
    """An audit's lines, with as many warnings as fit. The gravest stays, even if the blank lines must go."""
    for shown in range(max(1, len(report.warnings)), 0, -1):
        lines = _lines(report, shown)
        if sum(max(1, math.ceil(line.cell_len / columns)) for line in lines) <= MOST_LINES:
            return lines
    return list(filter(None, lines))


def _lines(report: "Report", shown_warnings: int) -> list[Text]:
    warnings = [f"Warning: {each}" for each in report.warnings[:shown_warnings]]
    if more := len(report.warnings) - len(warnings):
        warnings[-1] += f" The report has {more} more."
    return [
        Text(report.headline, "bold"),
        *map(Text, (*report.in_brief, *report.met)),
        *(Text(each, "yellow") for each in warnings),
        Text(f"Report:  {report.report_path}"),
    ]


def print_unmet(report: "Report") -> None:
    for sentence in report.unmet:
        typer.echo(sentence, err=True)


def print_copy(copy: "SavedCopy") -> None:
    from extractlab.analysis.wording import describe_alignment, describe_copy, describe_origins

    Console().print(Text(f"\n{describe_copy(copy.record)}"))
    for line in (*describe_origins(copy.record), *describe_alignment(copy.record)):
        typer.echo(line)
    typer.echo(f"\nCopy:   {copy.model_path}\nResult: {copy.record_path}")
