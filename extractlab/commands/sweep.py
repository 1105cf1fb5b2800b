"""`extractlab sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from extractlab.commands import options as flags
from extractlab.commands.printing import print_report
from extractlab.progress import Progress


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
        from extractlab.workflows.sweep.plan import SweepOptions, plan, trial_names

        options = SweepOptions(out, smoke, data_root, cache, trials_per_gpu)
        if dry_run:
            names = trial_names(plan(spec, options))
            progress.note(f"{spec} has {len(names)} trials")
        else:
            from extractlab.workflows.sweep.command import sweep_file

            result = sweep_file(spec, options, progress)
    if dry_run:
        typer.echo("\n".join(names))
    else:
        print_report(result)
