"""`extractlab report`."""

from pathlib import Path
from typing import Annotated

import typer

from extractlab.commands.printing import print_copy, print_report, print_unmet


def report(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The --out of an audit, a sweep or an extraction.")
    ],
) -> None:
    """Print a finished run's findings, and draw its report.html again."""
    from extractlab.evaluation.copy_record import saved_copy
    from extractlab.workflows.report import report_folder

    if copy := saved_copy(folder):
        print_copy(copy)
    else:
        print_report(redrawn := report_folder(folder))
        print_unmet(redrawn)
