"""What a command that wrote a report prints."""

from collections.abc import Sequence
from pathlib import Path

import typer
from rich.console import Console
from rich.text import Text


def print_findings(
    headline: str, warnings: Sequence[str], paragraphs: Sequence[str], report: Path, results: Path
) -> None:
    console = Console()
    console.print(Text(f"\n{headline}", "bold"))
    for warning in warnings:
        console.print(Text(f"\nWarning: {warning}", "yellow"))
    for paragraph in paragraphs:
        console.print(Text(f"\n{paragraph}"))
    typer.echo(f"\nReport:  {report}\nResults: {results}")
