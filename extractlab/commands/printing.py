"""What the commands print when they end."""

from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from extractlab.analysis.report import Report
    from extractlab.evaluation.copy_record import SavedCopy


SHOWN_WARNINGS = 2  # of an audit. Its report has them all


def print_report(report: "Report") -> None:
    """The terminal wraps the lines itself, so that a command can be pasted."""
    console, warnings = Console(soft_wrap=True), [f"Warning: {each}" for each in report.warnings]
    if report.summary and (more := len(warnings[SHOWN_WARNINGS:])):
        warnings[SHOWN_WARNINGS - 1 :] = [f"{warnings[SHOWN_WARNINGS - 1]} The report has {more} more."]
    console.print(Text(report.headline, "bold"))
    for line in (*report.in_brief, *report.met):
        console.print(Text(line))
    for line in warnings:
        console.print(Text(line, "yellow"))
    typer.echo(f"Report:  {report.report_path}\nResults: {report.results_path}")


def print_unmet(report: "Report") -> None:
    for sentence in report.unmet:
        typer.echo(sentence, err=True)


def print_copy(copy: "SavedCopy") -> None:
    from extractlab.analysis.wording import describe_alignment, describe_copy, describe_origins

    Console().print(Text(f"\n{describe_copy(copy.record)}"))
    for line in (*describe_origins(copy.record), *describe_alignment(copy.record)):
        typer.echo(line)
    typer.echo(f"\nCopy:   {copy.model_path}\nResult: {copy.record_path}")
