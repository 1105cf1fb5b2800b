"""`extractlab check`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from extractlab.commands import options as flags
from extractlab.errors import InputError
from extractlab.progress import Progress


@flags.with_reading
def check(
    data: Annotated[str, typer.Option(help=flags.DATA_HELP)],
    model: Annotated[str | None, typer.Option(help=flags.MODEL_HELP)] = None,
    max_queries: Annotated[
        int | None, typer.Option(min=1, help="The most rows to send to --url.", show_default="320")
    ] = None,
    metric: flags.MetricOption = None,
    threshold: flags.ThresholdOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    *,
    connecting: flags.Connecting,
    reading: flags.Reading,
) -> None:
    """Show how a model and its data are read, the model's accuracy, and anything that looks wrong."""
    if connecting.url is None and (model is None or max_queries is not None):
        raise InputError("Give --model, or an endpoint as --url. Only that takes --max-queries.")
    with Progress() as progress, redirect_stdout(sys.stderr):  # a user's model may print
        progress.update("Loading PyTorch")
        from extractlab.workflows.check.command import Check, check_sources
        from extractlab.workflows.check.endpoint import EndpointCheck, check_endpoint

        sources = reading.sources(model, data, metric, threshold)
        progress.update("Checking the model on the data")
        found: Check | EndpointCheck = (
            check_endpoint(connecting.remote(), sources, max_queries)
            if connecting.url is not None
            else check_sources(sources)[2]
        )
    verdict = [f"Warning:  {warning}" for warning in found.warnings] or ["No problem was found."]
    typer.echo(json.dumps(found.to_json(), indent=2) if as_json else "\n".join([*found.lines(), *verdict]))
