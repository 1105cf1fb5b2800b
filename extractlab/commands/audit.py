"""`extractlab audit`."""

from typing import Annotated

import typer

from extractlab.commands import options as flags
from extractlab.commands.printing import print_report
from extractlab.progress import Progress


@flags.with_reading
def audit(
    model: Annotated[str | None, typer.Option(help=flags.MODEL_HELP, show_default="a demo network")] = None,
    url: flags.Url = None,
    data: Annotated[str | None, typer.Option(help=flags.DATA_HELP, show_default="digits")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="One strength, two seeds, a smaller budget.")
    ] = False,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Every defense against every attacker, ranked.")
    ] = False,
    seed: flags.SeedOption = 0,
    max_queries: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The extraction's budget. --url needs one, and it then covers every query.",
            show_default="10M; 3M with --quick",
        ),
    ] = None,
    rate_limit: flags.RateLimit = None,
    student: Annotated[
        str | None,
        typer.Option(
            help="The attackers' architecture, such as resnet20.", show_default="mlp; cnn for images"
        ),
    ] = None,
    proxy: Annotated[
        str | None, typer.Option(help="The architecture of ADS-C's proxy.", show_default="the student's")
    ] = None,
    workers: flags.Workers = 2,
    out: flags.Out = None,
    *,
    reading: flags.Reading,
) -> None:
    """Attack a model with and without ADS-C, or an endpoint as it is, and write a report."""
    flags.check_endpoint(url, rate_limit)
    with Progress() as progress:
        progress.update("Loading PyTorch")
        from extractlab.workflows.arguments import AttackOptions
        from extractlab.workflows.audit.plan import choose_effort

        sources = reading.sources(model, data)
        effort, options = (
            choose_effort(quick, thorough, student, proxy),
            AttackOptions(seed, max_queries, workers),
        )
        if url is None:
            from extractlab.workflows.audit.local import audit_sources

            report = audit_sources(sources, out, effort, options, progress)
        else:
            from extractlab.workflows.audit.endpoint import audit_endpoint
            from extractlab.workflows.endpoint import Remote

            report = audit_endpoint(Remote(url, rate_limit), sources, out, effort, options, progress)
    print_report(report)
