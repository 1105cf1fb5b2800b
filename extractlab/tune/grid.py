"""Runs one function over a list of settings as Ray Tune trials."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.search import BasicVariantGenerator
from rich.table import Table

from extractlab.errors import InputError, RunError
from extractlab.runtime import temporary_environment
from extractlab.runtime.capacity import Capacity, Resources, read_capacity
from extractlab.runtime.patience import Patience
from extractlab.runtime.ray_internals import announce_trial, end_trial
from extractlab.runtime.watchdog import while_ray_lives
from extractlab.scratch import scratch_folder
from extractlab.storage import write_atomic
from extractlab.tune.monitor import TrialMonitor
from extractlab.tune.trainable import ERROR, LIVE, RESULT, TRACE, MetricsCallback, TrialActor, TrialMetrics

Shared = TypeVar("Shared")
Setting = TypeVar("Setting")
# Work for the driver while the trials run. Its argument says whether they still do.
Meanwhile = Callable[[Callable[[], bool]], None]

# A new worker spends the time of several short trials on importing PyTorch, and holds a copy of it. So on one
# machine, workers are few until a trial turns out to be long.
SHORT_TRIALS_PER_WORKER, LONG_SECONDS = 4, 15
RESTARTS = 2  # of a trial whose process or node dies
TABLE_SECONDS, CAPACITY_SECONDS = 0.5, 10
ERROR_FILE = "error.txt"
_TUNE_ENVIRONMENT = {
    # Only Tune's older console output can be silenced completely.
    "RAY_AIR_NEW_OUTPUT": "0",
    # Tune would swallow Ctrl-C and return as if it had finished.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Runs resume from their own files. Tune's logs and snapshots would only cost time, more with each trial.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}


def run_grid(
    function: Callable[[Shared, Setting, MetricsCallback], Any],
    shared: Shared,
    settings: Mapping[str, Setting],
    *,
    folder: Path,
    on_result: Callable[[str, TrialMetrics], None],
    on_table: Callable[[Table], None] = lambda _: None,
    gpu_share: float = 0.0,
    meanwhile: Meanwhile | None = None,
) -> dict[str, str]:
    """Call `function(shared, setting, watch)` for each named setting, on the connected Ray.

    It returns a dataclass, whose fields `on_result` gets in this process, so workers need no access to the
    output folder or to MLflow. `shared` crosses the object store once. Each trial reserves a core and, if the
    cluster has GPUs or can get them, `gpu_share` of one. The result is the cause of each trial that failed,
    by name.

    `meanwhile` runs in the calling thread, if there are any settings. `on_result` and `on_table` are then
    called from another thread.
    """
    if not settings:
        return {}
    capacity = read_capacity()
    need = reservation(capacity, gpu_share)
    function = partial(_within_reservation, function)
    trainable = tune.with_parameters(TrialActor, function=function, shared=shared, settings=dict(settings))
    trainable = tune.with_resources(trainable, {"cpu": need.cpus, "gpu": need.gpus})
    trainable.__qualname__ = "Trial"  # Ray's dashboard would show the name of Tune's wrapper
    # Tune asks for a worker for each waiting trial, which starts in vain when the grid ends. 0 is no bound.
    cores = capacity.room(need) if capacity.alone and not need.gpus else 0
    at_first = min(cores, math.ceil(len(settings) / SHORT_TRIALS_PER_WORKER))
    search = BasicVariantGenerator(max_concurrent=at_first)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with (
        temporary_environment(_TUNE_ENVIRONMENT),
        scratch_folder("tune") as scratch,
        closing(TrialMonitor(folder)) as monitor,
    ):
        forwarder = _ResultForwarder(folder, monitor, search, cores, need, on_result, on_table)
        tuner = tune.Tuner(
            trainable,
            param_space={"name": tune.grid_search(list(settings)), "title": folder.resolve().parent.name},
            tune_config=tune.TuneConfig(
                reuse_actors=True,
                search_alg=search,
                trial_name_creator=_trial_name,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=scratch.parent.name,
                storage_path=str(scratch),
                verbose=0,
                callbacks=[forwarder],
                stop=forwarder,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                failure_config=tune.FailureConfig(max_failures=RESTARTS),
            ),
        )
        if meanwhile is None:
            tuner.fit()
        else:
            _fit_beside(tuner, forwarder, meanwhile)
    if forwarder.error:
        raise forwarder.error
    return {
        name: forwarder.causes.get(name, "Tune never ran it.")
        for name in settings
        if name not in forwarder.done
    }


def reservation(capacity: Capacity, gpu_share: float) -> Resources:
    """Return the resources that each trial takes. A cluster that can never give them is refused."""
    need = Resources(1, gpu_share if capacity.has_gpus else 0.0)
    if reason := capacity.shortfall("A trial", need):
        raise InputError(reason)
    return need


def _fit_beside(tuner: tune.Tuner, forwarder: "_ResultForwarder", meanwhile: Meanwhile) -> None:
    """Tune gets the new thread: it can be told to stop, while only this one can be interrupted by Ctrl-C."""
    fitted: Future[object] = Future()

    def fit() -> None:
        try:
            fitted.set_result(tuner.fit())
        except BaseException as error:
            fitted.set_exception(error)

    thread = threading.Thread(target=fit, name="extractlab-tune", daemon=True)
    thread.start()
    try:
        meanwhile(thread.is_alive)
        fitted.result()
    except BaseException as error:
        forwarder.error = error
        while_ray_lives(thread.join)
        raise


def _within_reservation(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, without GPUs if the trial reserved none: Ray would show it all of the node's."""
    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return function(*arguments)


def _trial_name(trial: TuneTrial) -> str:
    return str(trial.config["name"])


class _ResultForwarder(tune.Callback, tune.Stopper):
    """Hands each trial's reports to the caller of `run_grid`, and to the monitor.

    Tune would bury an error in here under its own. So the error is kept, and Tune is told to stop.
    """

    def __init__(
        self,
        folder: Path,
        monitor: TrialMonitor,
        search: BasicVariantGenerator,
        cores: int,
        need: Resources,
        on_result: Callable[[str, TrialMetrics], None],
        on_table: Callable[[Table], None],
    ) -> None:
        self._folder, self._monitor, self._search, self._cores = folder, monitor, search, cores
        self._on_result, self._on_table = on_result, on_table
        self._need, self._shown, self._checked = need, 0.0, time.monotonic()
        self._patience, self._is_stopping = Patience(), False
        self.done: set[str] = set()
        self.causes: dict[str, str] = {}
        self.error: BaseException | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Tune pickles its callbacks for Tuner.restore, and `on_result` may hold a database connection.
        return tune.Callback, ()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._is_stopping

    def on_step_begin(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        self._is_stopping = self.error is not None
        for trial in trials if self._is_stopping else ():
            end_trial(trial)

    def on_trial_start(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        self._monitor.start(_trial_name(trial))
        # An actor runs many trials and cannot be renamed, so the dashboard gets each as an empty task of it.
        announce_trial(trial, f"start {_trial_name(trial)}")

    def on_trial_result(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, result: dict, **info: Any
    ) -> None:
        name = _trial_name(trial)
        try:
            if ERROR in result:
                self._fail(name, result[ERROR], result[TRACE])
            elif RESULT in result:
                self._on_result(name, result[RESULT])
                self.done.add(name)
                (self._folder / name / ERROR_FILE).unlink(missing_ok=True)
                self._monitor.show(name, result[RESULT])
                self._monitor.end(name, "done")
            else:
                self._monitor.show(name, result[LIVE])
        except Exception as error:
            self.error = self.error or error

    def on_trial_error(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        try:
            trace = Path(trial.error_file).read_text(errors="replace")
            cause = f"Its worker was lost {RESTARTS + 1} times: {trace.strip().splitlines()[-1]}"
            self._fail(_trial_name(trial), cause, trace)
        except OSError as error:
            self.error = self.error or error

    def on_step_end(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        if time.monotonic() - self._shown >= TABLE_SECONDS:
            self._shown = time.monotonic()
            self._on_table(self._monitor.table())
            if self._monitor.longest_seconds > LONG_SECONDS:
                self._search.max_concurrent = self._cores
        if time.monotonic() - self._checked >= CAPACITY_SECONDS:  # the last node that fits may have died
            self._checked = time.monotonic()
            capacity, need = read_capacity(), self._need
            if reason := capacity.shortfall("A trial", need) or self._patience.overdue(
                capacity, "A trial", need
            ):
                self.error = self.error or RunError(f"{reason} The same command runs the remaining trials.")

    def _fail(self, name: str, cause: str, trace: str) -> None:
        self.causes[name] = cause
        self._monitor.end(name, "failed")
        write_atomic(self._folder / name / ERROR_FILE, trace.encode(errors="replace"))
