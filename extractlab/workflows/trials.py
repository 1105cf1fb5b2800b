"""Runs the trials that a folder does not hold yet, on Ray Tune or in this process, and tracks each."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from extractlab.analysis.report import Report
from extractlab.attacks.interface import Family, Watch, Workspace
from extractlab.errors import RunError
from extractlab.evaluation.curves import CurveExperiment, CurveResult, CurveStore, CurveTrial, Point
from extractlab.evaluation.evaluate import ScoredCopy
from extractlab.evaluation.result import Result
from extractlab.evaluation.trials import Experiment, Trial, TrialStore
from extractlab.executor import Executor, InProcessExecutor
from extractlab.models.training import best_device, one_thread
from extractlab.progress import Progress
from extractlab.tracking.entries import copy_entry, result_entry
from extractlab.tracking.runs import Entry, TrackedRun
from extractlab.workflows.folder import TUNE_FOLDER

SMALL_INPUT = 128  # features
NAMED_FAILURES = 5  # in the message; the report has all
BATCHES_PER_CORE = 3  # of small students, so that the cores end at about the same time


@dataclass(frozen=True)
class Ended:
    """What came of some trials."""

    results: tuple[Result, ...]  # of the trials that finished, in order
    failures: Mapping[str, str]  # the cause for each of the others

    def check(self, folder: Path, report: Report) -> None:
        """Raise if any trial of the run in `folder` failed."""
        if names := list(self.failures):
            more = ", ..." if len(names) > NAMED_FAILURES else ""
            raise RunError(
                f"{len(names)} of {len(names) + len(self.results)} trials failed "
                f"({', '.join(names[:NAMED_FAILURES])}{more}). {self.failures[names[0]].rstrip('.')}. "
                f"The report in {report.folder} names them, and {folder / TUNE_FOLDER} has their tracebacks. "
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
        results: dict[str, Result] = {}
        pending: list[Trial] = []

        def record(trial: Trial, copy: ScoredCopy) -> None:
            results[trial.name] = copy.result
            self.log(trial, copy)

        def run(batches: Sequence[Sequence[Trial]]) -> dict[str, str]:
            named = {_batch_name(batch): batch for batch in batches}

            def save(name: str, fields: Mapping[str, Any]) -> None:
                for trial, each in zip(named[name], fields.get("results", [fields]), strict=True):
                    record(trial, self.store.save(trial, Result(**each)))

            def done() -> str:
                return f"{len(results)} of {len(trials)} trials done"

            return self._on_workers(_run_on_worker, self.store.experiment, named, save, done, gpu_share)

        for trial in trials:
            if copy := self.store.finished(trial):
                record(trial, copy)
            else:
                pending.append(trial)
        resumed = f" ({len(results)} more were already done)" if results else ""
        self.progress.step(f"Running {len(pending)} trials{resumed}")
        failures = run(self.store.experiment.batches(pending, BATCHES_PER_CORE * _cores()))
        # One student's error ends its whole batch. Alone, the others finish, and the cause gets its own name.
        failures = {each.name: failures[each.name] for each in pending if each.name in failures}
        failures |= run(
            [[each] for each in pending if each.name not in results and each.name not in failures]
        )
        return Ended(tuple(results[trial.name] for trial in trials if trial.name in results), failures)

    def curves_on_tune(
        self, store: CurveStore, trials: Sequence[CurveTrial], gpu_share: float
    ) -> tuple[list[Point], dict[str, str]]:
        """The points of the `trials`, in their order, and the cause of each that failed."""
        results = {trial.name: result for trial in trials if (result := store.finished(trial))}
        pending = {trial.name: trial for trial in trials if trial.name not in results}

        def save(name: str, fields: Mapping[str, Any]) -> None:
            results[name] = store.save(pending[name], dict(fields))

        def done() -> str:
            return f"{len(results)} of {len(trials)} curves done"

        failures = self._on_workers(_curve_on_worker, store.experiment, pending, save, done, gpu_share)
        return [
            point for each in trials if each.name in results for point in results[each.name].points
        ], failures

    def curve_here(self, store: CurveStore, trial: CurveTrial) -> tuple[Point, ...]:
        """The points of `trial`, which runs in this process unless it is finished."""
        if (result := store.finished(trial)) is None:
            self.progress.update(f"{trial.attack.title}, against {trial.serving}")
            # As on a worker. scikit-learn's threads wait for each other, ten times as long on a busy machine.
            import_module("sklearn")  # only a library that is loaded can be limited
            with threadpool_limits(1):
                result = store.save(trial, asdict(_curve_on_worker(store.experiment, trial, lambda _: None)))
        return result.points

    def _on_workers(
        self,
        function: Callable[[Any, Any, Watch], object],
        experiment: object,
        settings: Mapping[str, object],
        save: Callable[[str, Mapping[str, Any]], None],
        done: Callable[[], str],
        gpu_share: float,
    ) -> dict[str, str]:
        from extractlab.tune.grid import run_grid  # Ray takes seconds to import

        return run_grid(
            function,
            experiment,
            settings,
            folder=self.store.folder / TUNE_FOLDER,
            on_result=save,
            on_table=lambda table: self.progress.update(done(), table),
            gpu_share=gpu_share,
        )

    def here(self, trial: Trial, executor: AbstractContextManager[Executor] | None = None) -> ScoredCopy:
        """Run `trial` in this process, unless it is finished. Only then is `executor` entered."""
        if copy := self.store.finished(trial):
            return copy
        trains = trial.attack.family is Family.STUDENT or trial.attack.fits_weights
        # On a small victim, geometry is thousands of tiny steps, each of which would wait for the GPU.
        device = best_device() if trains or self.store.experiment.knowledge.input_dim > SMALL_INPUT else "cpu"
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


def _cores() -> int:
    import ray

    return max(1, int(ray.cluster_resources().get("CPU", 0)))


def _batch_name(batch: Sequence[Trial]) -> str:
    return batch[0].name + (f"_and_{len(batch) - 1}_more" if len(batch) > 1 else "")


@dataclass(frozen=True)
class _BatchResults:
    results: list[Result]


@one_thread()  # a trial has reserved one core
def _run_on_worker(experiment: Experiment, batch: Sequence[Trial], watch: Watch) -> Result | _BatchResults:
    results = experiment.run_together(batch, Workspace(device=best_device(), watch=watch))
    return results[0] if len(results) == 1 else _BatchResults(results)


@one_thread()
def _curve_on_worker(experiment: CurveExperiment, trial: CurveTrial, watch: Watch) -> CurveResult:
    return experiment.run(trial, Workspace(device=best_device(), watch=watch))
