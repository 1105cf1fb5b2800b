"""The command line. Commands import their workflow when they run, so that --help answers at once."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from extractlab.errors import InputError, RunError
from extractlab.progress import Progress
from extractlab.runtime.environment import exit_on_signal, signal_handler

app = typer.Typer(
    help="Measure how cheaply a classifier can be copied through its API, and what a defense buys.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

MODEL_HELP = "The state dict of an MLP: .safetensors or .pt."
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The same seed gives the same results.")]
Workers = Annotated[
    int, typer.Option(min=0, help="Ray actors for the extraction; 0 runs it in this process.")
]
Out = Annotated[
    Path | None, typer.Option(help="The output folder. Give it again to resume.", show_default="under runs/")
]


@app.command()
def audit(
    model: Annotated[Path | None, typer.Option(help=MODEL_HELP, show_default="a demo network")] = None,
    data: Annotated[
        Path | None, typer.Option(help="An .npz with rows x and labels y.", show_default="digits")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="One strength, two seeds, a smaller budget.")
    ] = False,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Every defense against every attacker, ranked.")
    ] = False,
    seed: Seed = 0,
    max_queries: Annotated[
        int | None, typer.Option(min=1, help="The extraction's budget.", show_default="10M; 3M with --quick")
    ] = None,
    workers: Workers = 2,
    out: Out = None,
) -> None:
    """Attack a model with and without ADS-C, and write a report."""
    if quick and thorough:
        raise InputError("Give --quick or --thorough, not both.")
    with Progress() as progress:
        progress.update("Loading PyTorch")
        from extractlab.workflows.audit import audit_files
        from extractlab.workflows.audit_plan import QUICK, STANDARD, THOROUGH
        from extractlab.workflows.copying import CopySettings

        settings = CopySettings(seed, max_queries, workers)
        effort = QUICK if quick else THOROUGH if thorough else STANDARD
        result = audit_files(model, data, out, effort, settings, progress)
    verdict = result.verdict
    _print_findings(
        verdict.headline, verdict.warnings, verdict.in_brief, result.report_path, result.results_path
    )


@app.command()
def extract(
    model: Annotated[Path, typer.Option(help=MODEL_HELP)],
    data: Annotated[
        Path | None,
        typer.Option(help="An .npz with rows x, which set the scale of the search and score the copy."),
    ] = None,
    seed: Seed = 0,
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
    workers: Workers = 0,
    out: Out = None,
) -> None:
    """Copy a model from its labels alone."""
    with Progress() as progress:
        progress.update("Loading PyTorch")
        from extractlab.analysis.wording import describe_alignment, describe_copy, describe_origins
        from extractlab.workflows.copying import CopySettings
        from extractlab.workflows.extract_command import extract_from_files

        settings = CopySettings(seed, max_queries, workers, bounds, cross_layer=not no_cross_layer)
        copy = extract_from_files(model, data, out, settings, progress)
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
    out: Out = None,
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
    try:
        with signal_handler(signal.SIGTERM, exit_on_signal):
            app()
    except (InputError, RunError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
