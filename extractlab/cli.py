"""The command line. Commands import their workflow when they run, so that --help answers at once."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from extractlab import cli_options as flags
from extractlab.errors import InputError, RunError
from extractlab.progress import Progress
from extractlab.runtime.environment import exit_on_signal, signal_handler

app = typer.Typer(
    help="Measure how cheaply a classifier can be copied through its API, and what a defense buys.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def audit(
    model: Annotated[str | None, typer.Option(help=flags.MODEL_HELP, show_default="a demo network")] = None,
    data: Annotated[str | None, typer.Option(help=flags.DATA_HELP, show_default="digits")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="One strength, two seeds, a smaller budget.")
    ] = False,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Every defense against every attacker, ranked.")
    ] = False,
    seed: flags.Seed = 0,
    max_queries: Annotated[
        int | None, typer.Option(min=1, help="The extraction's budget.", show_default="10M; 3M with --quick")
    ] = None,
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
    target: flags.Target = None,
    arch: flags.Arch = None,
    activation: flags.Activation = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    scale: flags.Scale = None,
    layout: flags.Layout = None,
    outputs: flags.Outputs = None,
    trust_pickle: flags.TrustPickle = False,
) -> None:
    """Attack a model with and without ADS-C, and write a report."""
    with Progress() as progress:
        progress.update("Loading PyTorch")
        from extractlab.workflows.audit import audit_sources
        from extractlab.workflows.audit_plan import choose_effort
        from extractlab.workflows.copying import CopySettings

        sources = flags.sources(
            model, data, target, arch, activation, mean, std, scale, layout, outputs, trust_pickle
        )
        effort, settings = (
            choose_effort(quick, thorough, student, proxy),
            CopySettings(seed, max_queries, workers),
        )
        result = audit_sources(sources, out, effort, settings, progress)
    verdict = result.verdict
    _print_findings(
        verdict.headline, verdict.warnings, verdict.in_brief, result.report_path, result.results_path
    )


@app.command()
def check(
    model: Annotated[str, typer.Option(help=flags.MODEL_HELP)],
    data: Annotated[str, typer.Option(help=flags.DATA_HELP)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    target: flags.Target = None,
    arch: flags.Arch = None,
    activation: flags.Activation = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    scale: flags.Scale = None,
    layout: flags.Layout = None,
    outputs: flags.Outputs = None,
    trust_pickle: flags.TrustPickle = False,
) -> None:
    """Show how a model and its data are read, the model's accuracy, and anything that looks wrong."""
    with Progress() as progress, redirect_stdout(sys.stderr):  # a user's model may print
        progress.update("Loading PyTorch")
        from extractlab.workflows.check import check_sources

        sources = flags.sources(
            model, data, target, arch, activation, mean, std, scale, layout, outputs, trust_pickle
        )
        progress.update("Checking the model on the data")
        found = check_sources(sources)[2]
    verdict = [f"Warning:  {warning}" for warning in found.warnings] or ["No problem was found."]
    typer.echo(json.dumps(found.to_json(), indent=2) if as_json else "\n".join([*found.lines(), *verdict]))


@app.command()
def extract(
    model: Annotated[str, typer.Option(help=flags.MODEL_HELP)],
    data: Annotated[
        str | None, typer.Option(help="Rows, which set the scale of the search and score the copy.")
    ] = None,
    seed: flags.Seed = 0,
    max_queries: Annotated[
        int | None, typer.Option(min=1, help="The query budget.", show_default="none")
    ] = None,
    bounds: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="LO HI", help="Keep every feature of every query between these, and score there."
        ),
    ] = None,
    no_cross_layer: Annotated[
        bool, typer.Option("--no-cross-layer", help="Do not carry on past neurons that never switch.")
    ] = False,
    workers: flags.Workers = 0,
    out: flags.Out = None,
    target: flags.Target = None,
    arch: flags.Arch = None,
    activation: flags.Activation = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    scale: flags.Scale = None,
    layout: flags.Layout = None,
    outputs: flags.Outputs = None,
    trust_pickle: flags.TrustPickle = False,
) -> None:
    """Copy a model from its labels alone."""
    with Progress() as progress:
        progress.update("Loading PyTorch")
        from extractlab.analysis.wording import describe_alignment, describe_copy, describe_origins
        from extractlab.workflows.copying import CopySettings
        from extractlab.workflows.extract_command import extract_sources

        settings = CopySettings(seed, max_queries, workers, bounds, cross_layer=not no_cross_layer)
        sources = flags.sources(
            model, data, target, arch, activation, mean, std, scale, layout, outputs, trust_pickle
        )
        copy = extract_sources(sources, out, settings, progress)
    Console().print(Text(f"\n{describe_copy(copy.record)}"))
    for line in (*describe_origins(copy.record), *describe_alignment(copy.record)):
        typer.echo(line)
    typer.echo(f"\nCopy:   {copy.model_path}\nResult: {copy.record_path}")


@app.command()
def sweep(
    spec: Annotated[Path, typer.Argument(metavar="SPEC.yaml", help="The models and a grid of settings.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file and list its trials.")] = False,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Shrink the sweep, to see that it runs. It gives no result.")
    ] = False,
    data_root: Annotated[
        Path | None, typer.Option(help="The folder of a named data set.", show_default="the file's data.root")
    ] = None,
    cache: Annotated[
        Path | None, typer.Option(help="A folder through which sweeps share trained teachers and proxies.")
    ] = None,
    trials_per_gpu: Annotated[
        int, typer.Option(min=1, max=100, help="Students that train on each GPU at once.")
    ] = 1,
    out: flags.Out = None,
) -> None:
    """Run a grid of distillations against defenses, or of label-only extractions, and write a report."""
    with Progress() as progress:
        progress.update("Loading PyTorch")
        from extractlab.workflows.sweep_plan import SweepOptions, plan, trial_names

        options = SweepOptions(out, smoke, data_root, cache, trials_per_gpu)
        if dry_run:
            names = trial_names(plan(spec, options))
            progress.step(f"{spec} has {len(names)} trials")
        else:
            from extractlab.workflows.sweep_command import sweep_file

            result = sweep_file(spec, options, progress)
    if dry_run:
        typer.echo("\n".join(names))
    else:
        _print_findings(result.headline, result.warnings, (), result.report_path, result.results_path)


def _print_findings(
    headline: str, warnings: Sequence[str], paragraphs: Sequence[str], report: Path, results: Path
) -> None:
    console = Console()
    console.print(Text(f"\n{headline}", "bold"))
    for warning in warnings:
        console.print(Text(f"\nWarning: {warning}", "yellow"))
    for paragraph in paragraphs:
        console.print(Text(f"\n{paragraph}"))
    typer.echo(f"\nReport:  {report}\nResults: {results}")


def main() -> None:
    """Run a command. An expected error is one message and an exit status, with no traceback."""
    # PyTorch's threads would spin while they wait, which on a busy machine makes it many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        with signal_handler(signal.SIGTERM, exit_on_signal):
            app()
    except (InputError, RunError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
