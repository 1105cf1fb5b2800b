"""Runs the trials that a folder does not hold yet, on Ray Tune or in this process, and tracks each."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from extractlab.attacks.interface import Family, Watch, Workspace
from extractlab.errors import RunError
from extractlab.evaluation.evaluate import ScoredCopy
from extractlab.evaluation.result import Result
from extractlab.evaluation.trials import Experiment, Trial, TrialStore
from extractlab.executor import Executor, InProcessExecutor
from extractlab.models.training import best_device, one_thread
from extractlab.progress import Progress
from extractlab.tracking.entries import copy_entry, result_entry
from extractlab.tracking.runs import Entry, TrackedRun
from extractlab.workflows.folder import TUNE_FOLDER

NAMED_FAILURES = 5  # in the message; the report has all


@dataclass(frozen=True)
class Ended:
    """What came of some trials."""

    results: tuple[Result, ...]  # of the trials that finished, in order
    failures: Mapping[str, str]  # the cause for each of the others

    def check(self, folder: Path) -> None:
        """Raise if any trial failed. Call it once the report is written."""
        if names := list(self.failures):
            more = ", ..." if len(names) > NAMED_FAILURES else ""
            raise RunError(
                f"{len(names)} of {len(names) + len(self.results)} trials failed "
                f"({', '.join(names[:NAMED_FAILURES])}{more}). {self.failures[names[0]].rstrip('.')}. "
                f"The report in {folder} names them, and {folder / TUNE_FOLDER} has their tracebacks. "
                "The same command runs only those again."
            )


@dataclass(frozen=True)
class Runner:
    """Runs a command's trials. Only this driver writes: first a trial's file, then its MLflow run."""

    store: TrialStore
    run: TrackedRun
    progress: Progress

    def on_tune(self, trials: Sequence[Trial], gpu_share: float = 0.0) -> Ended:
        """Run the unfinished `trials` side by side, on the connected Ray."""
        from extractlab.tune.grid import (
            run_grid,  # Ray takes seconds to import, and not every command needs it
        )

        results: dict[str, Result] = {}
        pending: dict[str, Trial] = {}

        def record(trial: Trial, copy: ScoredCopy) -> None:
            results[trial.name] = copy.result
            self.log(trial, copy)

        def save(name: str, fields: Mapping[str, Any]) -> None:
            record(pending[name], self.store.save(pending[name], Result(**fields)))

        for trial in trials:
            if copy := self.store.finished(trial):
                record(trial, copy)
            else:
                pending[trial.name] = trial
        resumed = f" ({len(results)} more were already done)" if results else ""
        self.progress.step(f"Running {len(pending)} trials{resumed}")
        failures = run_grid(
            _run_on_worker,
            self.store.experiment,
            pending,
            folder=self.store.folder / TUNE_FOLDER,
            on_result=save,
            on_table=lambda table: self.progress.update(
                f"{len(results)} of {len(trials)} trials done", table
            ),
            gpu_share=gpu_share,
        )
        return Ended(tuple(results[trial.name] for trial in trials if trial.name in results), failures)

    def here(self, trial: Trial, executor: AbstractContextManager[Executor] | None = None) -> ScoredCopy:
        """Run `trial` in this process, unless it is finished. Only then is `executor` entered."""
        if copy := self.store.finished(trial):
            return copy
        device = best_device() if trial.attack.family is Family.STUDENT else "cpu"
        with executor or nullcontext(InProcessExecutor()) as entered:
            return self.store.run(trial, Workspace(entered, device, progress=self.progress.update))

    def log(self, trial: Trial, copy: ScoredCopy) -> None:
        """Record the trial as a child of the command's MLflow run."""
        entry = result_entry(copy.result, self.store.columns)
        if trial.folder and copy.record:
            entry |= copy_entry(copy.record, trial.folder)
        else:
            entry |= Entry(artifacts=(self.store.path(trial),))
        self.run.log_trial(trial.name, entry)


@one_thread()  # a trial has reserved one core
def _run_on_worker(experiment: Experiment, trial: Trial, watch: Watch) -> Result:
    return experiment.run(trial, Workspace(device=best_device(), watch=watch)).result
