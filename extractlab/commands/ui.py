"""`extractlab ui`."""

import os
import sys
import webbrowser
from contextlib import ExitStack
from typing import Annotated

import typer

from extractlab.progress import Progress


def ui(port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 5000) -> None:
    """Open MLflow on the store that commands here write to, and say where Ray's dashboard is."""
    from extractlab.workflows.ui import dashboard_line, mlflow_page

    typer.echo(f"Ray's dashboard: {dashboard_line()}")
    with ExitStack() as stack:
        with Progress() as progress:
            progress.update("Starting MLflow")
            page = stack.enter_context(mlflow_page(port))
        typer.echo(f"MLflow:          {page.url}\nStore:           {page.store}")
        # Without a screen, Python would start a text browser in this terminal.
        has_screen = sys.platform != "linux" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
        if sys.stdout.isatty() and has_screen:
            webbrowser.open(page.url)
        if page.server:
            typer.echo("Ctrl-C stops it.")
            page.server.wait()
