"""`extractlab sweep`: from a sweep file to a tracked folder with results.csv and report.html."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from extractlab.analysis.curves import Curves, gather
from extractlab.analysis.report import REPORT_FILE, write_sweep_report
from extractlab.analysis.results import RESULTS_FILE, SweepRow, write_results
from extractlab.errors import InputError
from extractlab.progress import Progress
from extractlab.runtime import ray_session
from extractlab.tracking.runs import Entry, tracked_run
from extractlab.tune.reading import read_spec
from extractlab.workflows.folder import Identity, default_folder, run_folder
from extractlab.workflows.subject import load_subject
from extractlab.workflows.sweep import TRIALS_FOLDER, TUNE_FOLDER, run_trials
from extractlab.workflows.sweep_trials import run_sweep_trial, sweep_trials

OUTPUTS = (RESULTS_FILE, REPORT_FILE, TRIALS_FOLDER, TUNE_FOLDER)


@dataclass(frozen=True)
class Sweep:
    curves: Curves
    report_path: Path
    results_path: Path


def sweep_file(path: Path, out: Path | None, progress: Progress) -> Sweep:
    spec = read_spec(path)
    subject, grid = load_subject(spec.victim, path.parent), spec.grid
    victim, trials = subject.victim, sweep_trials(grid)
    identity: Identity = {
        "command": "sweep",
        "kind": spec.kind,
        **subject.identity,
        **{f"grid.{key}": json.dumps(sorted(values)) for key, values in grid if key != "max_queries"},
    }
    out = out or default_folder(identity)
    _check_none_dropped(out, trials)
    with (
        run_folder(out, identity, max(grid.max_queries), OUTPUTS) as folder,
        tracked_run("sweep", f"sweep {path.name}", folder.id) as run,
    ):
        run.log(Entry(params=identity))
        progress.step(f"Sweeping {victim.name} in {folder.path}: {victim.summary}")
        with ray_session():
            rows = run_trials(run_sweep_trial, subject, trials, SweepRow, folder.path, run, progress)
        progress.step("Writing the report")
        curves = gather(rows, list(grid.attack_axes), subject.bounds)
        sweep = Sweep(curves, folder.path / REPORT_FILE, folder.path / RESULTS_FILE)
        write_results(rows, sweep.results_path)
        write_sweep_report(curves, victim, sweep.report_path)
        run.log(Entry(artifacts=(sweep.results_path, sweep.report_path, path)))
    return sweep


def _check_none_dropped(out: Path, names: Collection[str]) -> None:
    """Budgets may be added to a folder. Dropping one would leave MLflow with runs that results.csv lacks."""
    if dropped := sorted(
        path.stem for path in (out / TRIALS_FOLDER).glob("*.json") if path.stem not in names
    ):
        raise InputError(
            f"{out} holds a different run: this sweep lacks its trial {dropped[0]}. Use another --out."
        )
