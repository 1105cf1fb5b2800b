"""Runs the trials that a folder does not hold yet, and records each as it ends."""

from collections.abc import Callable, Mapping
from pathlib import Path

from extractlab.analysis.results import AnyRow, read_row, write_row
from extractlab.progress import Progress
from extractlab.tracking.entries import row_entry
from extractlab.tracking.runs import TrackedRun
from extractlab.tune.grid import Metrics, Setting, Shared, run_grid

TRIALS_FOLDER, TUNE_FOLDER = "trials", "tune"


def run_trials(
    function: Callable[[Shared, Setting], AnyRow],
    shared: Shared,
    trials: Mapping[str, Setting],
    kind: type[AnyRow],
    folder: Path,
    run: TrackedRun,
    progress: Progress,
    gpu_share: float = 0.0,
) -> list[AnyRow]:
    """`function(shared, trial)`, a row of type `kind`, for each named trial in order."""
    paths = {name: folder / TRIALS_FOLDER / f"{name}.json" for name in trials}
    rows: dict[str, AnyRow] = {}

    def record(name: str) -> None:
        rows[name] = read_row(paths[name], kind)
        run.log_trial(name, row_entry(rows[name], [paths[name]]))
        progress.update(f"{len(rows)} of {len(trials)} trials done")

    def save(name: str, fields: Metrics) -> None:
        write_row(kind(**fields), paths[name])
        record(name)

    for name, path in paths.items():
        if path.exists():
            record(name)
    pending = {name: trial for name, trial in trials.items() if name not in rows}
    resumed = f" ({len(rows)} more were already done)" if rows else ""
    progress.step(f"Running {len(pending)} trials{resumed}")
    run_grid(function, shared, pending, folder=folder / TUNE_FOLDER, on_result=save, gpu_share=gpu_share)
    return [rows[name] for name in trials]
