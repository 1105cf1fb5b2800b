"""The command line."""

import errno
import os
import signal
import sys
from typing import Annotated

import typer

from extractlab.commands.audit import audit
from extractlab.commands.check import check
from extractlab.commands.defend import defend
from extractlab.commands.extract import extract
from extractlab.commands.keys import keys
from extractlab.commands.report import report
from extractlab.commands.serve import serve
from extractlab.commands.sweep import sweep
from extractlab.commands.trace import trace
from extractlab.commands.ui import ui
from extractlab.errors import InputError, RunError
from extractlab.runtime.environment import collect_less_often, exit_on_signal, signal_handler

DISK_FULL = (
    ". The disk is full. What was saved is intact: make room, and the same command goes on from there."
)

app = typer.Typer(
    help="Measure how cheaply a classifier can be copied through its API, and what a defense buys.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (audit, check, defend, extract, report, serve, sweep, trace, ui):
    app.command()(command)
app.add_typer(keys, name="keys")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # late, since every command would wait for it

        typer.echo(f"extractlab {version('extractlab')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run a command. An expected error is one message and an exit status, with no traceback."""
    # PyTorch's threads would spin while they wait, which on a busy machine makes it many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    collect_less_often()
    try:
        with signal_handler(signal.SIGTERM, exit_on_signal):
            app()
    except (InputError, RunError, OSError) as error:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        typer.echo(f"Error: {error}{DISK_FULL if full else ''}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
