"""Runs the trials that a folder does not hold yet, and records each as it ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from extractlab.analysis.reporting import AnyFindings, Incomplete, Report, publish
from extractlab.analysis.results import AnyRow, read_row, write_row
from extractlab.errors import RunError
from extractlab.progress import Progress
from extractlab.tracking.entries import row_entry
from extractlab.tracking.runs import Entry, TrackedRun
from extractlab.tune.grid import Setting, Shared, run_grid
from extractlab.tune.trainable import Metrics, Watch
from extractlab.workflows.folder import TRIALS_FOLDER, TUNE_FOLDER

NAMED_FAILURES = 5  # in the message; the report has all


@dataclass(frozen=True)
class Ended(Generic[AnyRow]):
    rows: tuple[AnyRow, ...]  # of the trials that finished, in order
    failures: Mapping[str, str]  # the cause for each of the others

    def report(
        self, findings: AnyFindings, title: str, folder: Path, run: TrackedRun, *files: Path
    ) -> Report:
        """Write and track a sweep's report on the trials that finished, and then raise if any failed."""
        report = publish(findings if self.rows else Incomplete(title, (), self.failures), folder)
        if self.rows:
            run.log(Entry(artifacts=(report.results_path, report.report_path, *files)))
        self.check(folder)
        return report

    def check(self, folder: Path) -> None:
        """Raise if any trial failed. Call it once the report is written."""
        if names := list(self.failures):
            more = ", ..." if len(names) > NAMED_FAILURES else ""
            raise RunError(
                f"{len(names)} of {len(names) + len(self.rows)} trials failed "
                f"({', '.join(names[:NAMED_FAILURES])}{more}). {self.failures[names[0]].rstrip('.')}. "
                f"The report in {folder} names them, and {folder / TUNE_FOLDER} has their tracebacks. "
                "The same command runs only those again."
            )


def run_trials(
    function: Callable[[Shared, Setting, Watch], AnyRow],
    shared: Shared,
    trials: Mapping[str, Setting],
    kind: type[AnyRow],
    folder: Path,
    run: TrackedRun,
    progress: Progress,
    gpu_share: float = 0.0,
) -> Ended[AnyRow]:
    """`function(shared, trial, watch)`, a row of type `kind`, for each named trial."""
    paths = {name: folder / TRIALS_FOLDER / f"{name}.json" for name in trials}
    rows: dict[str, AnyRow] = {}

    def record(name: str) -> None:
        rows[name] = read_row(paths[name], kind)
        run.log_trial(name, row_entry(rows[name], [paths[name]]))

    def save(name: str, fields: Metrics) -> None:
        write_row(kind(**fields), paths[name])
        record(name)

    for name, path in paths.items():
        if path.exists():
            record(name)
    pending = {name: trial for name, trial in trials.items() if name not in rows}
    resumed = f" ({len(rows)} more were already done)" if rows else ""
    progress.step(f"Running {len(pending)} trials{resumed}")
    failures = run_grid(
        function,
        shared,
        pending,
        folder=folder / TUNE_FOLDER,
        on_result=save,
        on_table=lambda table: progress.update(f"{len(rows)} of {len(trials)} trials done", table),
        gpu_share=gpu_share,
    )
    return Ended(tuple(rows[name] for name in trials if name in rows), failures)
