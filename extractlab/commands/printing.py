"""What the commands print when they end."""

from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from extractlab.analysis.report import Report
    from extractlab.evaluation.copy_record import SavedCopy


COMMAND_INDENT = "    "  # starts a line that is to be pasted, and so is never wrapped


def print_report(report: "Report") -> None:
    console = Console()
    console.print(Text(f"\n{report.headline}", "bold"))
    for warning in report.warnings:
        console.print(Text(f"\nWarning: {warning}", "yellow"))
    for paragraph in report.in_brief:
        for line in ("", *paragraph.splitlines()):
            console.print(Text(line), soft_wrap=line.startswith(COMMAND_INDENT))
    for sentence in report.met:
        console.print(Text(f"\n{sentence}"))
    typer.echo(f"\nReport:  {report.report_path}\nResults: {report.results_path}")


def print_unmet(report: "Report") -> None:
    for sentence in report.unmet:
        typer.echo(sentence, err=True)


def print_copy(copy: "SavedCopy") -> None:
    from extractlab.analysis.wording import describe_alignment, describe_copy, describe_origins

    Console().print(Text(f"\n{describe_copy(copy.record)}"))
    for line in (*describe_origins(copy.record), *describe_alignment(copy.record)):
        typer.echo(line)
    typer.echo(f"\nCopy:   {copy.model_path}\nResult: {copy.record_path}")
