"""Runs the distillation trials that a folder does not hold yet, and records each as it ends."""

from collections.abc import Sequence
from pathlib import Path

from extractlab.analysis.results import Row, read_row, write_row
from extractlab.progress import Progress
from extractlab.tracking.entries import row_entry
from extractlab.tracking.runs import TrackedRun
from extractlab.tune.grid import Metrics, run_grid
from extractlab.workflows.trials import Arena, Trial, run_distillation

TRIALS_FOLDER, TUNE_FOLDER = "trials", "tune"


def run_trials(
    arena: Arena, trials: Sequence[Trial], folder: Path, run: TrackedRun, progress: Progress
) -> list[Row]:
    """The row of each trial, in order."""
    paths = {trial.name: folder / TRIALS_FOLDER / f"{trial.name}.json" for trial in trials}
    rows: dict[str, Row] = {}

    def record(name: str) -> None:
        rows[name] = read_row(paths[name])
        run.log_trial(name, row_entry(rows[name], [paths[name]]))
        progress.update(f"{len(rows)} of {len(trials)} students trained")

    def save(name: str, fields: Metrics) -> None:
        write_row(Row(**fields), paths[name])
        record(name)

    for name, path in paths.items():
        if path.exists():
            record(name)
    pending = {trial.name: trial for trial in trials if trial.name not in rows}
    resumed = f" ({len(rows)} more were already done)" if rows else ""
    progress.step(f"Training {len(pending)} students{resumed}")
    run_grid(run_distillation, arena, pending, folder=folder / TUNE_FOLDER, on_result=save)
    return [rows[trial.name] for trial in trials]
