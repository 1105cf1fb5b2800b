"""`extractlab check`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from extractlab.commands import options as flags
from extractlab.progress import Progress


@flags.with_reading
def check(
    model: Annotated[str, typer.Option(help=flags.MODEL_HELP)],
    data: Annotated[str, typer.Option(help=flags.DATA_HELP)],
    metric: flags.MetricOption = None,
    threshold: flags.Threshold = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    *,
    reading: flags.Reading,
) -> None:
    """Show how a model and its data are read, the model's accuracy, and anything that looks wrong."""
    with Progress() as progress, redirect_stdout(sys.stderr):  # a user's model may print
        progress.update("Loading PyTorch")
        from extractlab.workflows.check.command import check_sources

        sources = reading.sources(model, data, metric, threshold)
        progress.update("Checking the model on the data")
        found = check_sources(sources)[2]
    verdict = [f"Warning:  {warning}" for warning in found.warnings] or ["No problem was found."]
    typer.echo(json.dumps(found.to_json(), indent=2) if as_json else "\n".join([*found.lines(), *verdict]))
