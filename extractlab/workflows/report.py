"""`extractlab report`: the report of a finished folder, without its model, its data, Ray or MLflow."""

from pathlib import Path

from extractlab.analysis.findings import FINDINGS_FILE
from extractlab.analysis.report import Report, republish
from extractlab.errors import InputError
from extractlab.workflows.folder import MANIFEST_FILE, locked


def report_folder(folder: Path) -> Report:
    if not (folder / MANIFEST_FILE).is_file():
        raise InputError(
            f"{folder} is no output folder: it has no {MANIFEST_FILE}. Give an audit's or a sweep's."
        )
    with locked(folder):
        if not (folder / FINDINGS_FILE).exists():
            raise InputError(
                f"{folder} has no {FINDINGS_FILE}, so its run did not get to a report. Run the same command "
                "again: it repeats no finished trial."
            )
        return republish(folder)
