"""Runs one function over a list of settings as Ray Tune trials."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import tune
from ray.tune.experiment import Trial

from extractlab.errors import RunError
from extractlab.runtime import temporary_environment

Shared = TypeVar("Shared")
Setting = TypeVar("Setting")
Metrics = Mapping[str, Any]

# A new worker spends the time of several small trials on importing PyTorch, and holds a copy of it.
MIN_TRIALS_PER_WORKER = 4
_TUNE_ENVIRONMENT = {
    # Only Tune's older console output can be silenced completely.
    "RAY_AIR_NEW_OUTPUT": "0",
    # Tune would swallow Ctrl-C and return as if it had finished.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}


def run_grid(
    function: Callable[[Shared, Setting], Any],
    shared: Shared,
    settings: Mapping[str, Setting],
    *,
    folder: Path,
    on_result: Callable[[str, Metrics], None],
    gpu_share: float = 0.0,
) -> None:
    """Call `function(shared, setting)` for each named setting, on the connected Ray. It returns a dataclass.

    `shared` crosses the object store once. `on_result` gets the fields in this process as each trial ends,
    so workers need no access to the output folder or to MLflow. If trials fail, the others finish first.
    Each trial reserves a core and, if the cluster has GPUs, `gpu_share` of one.
    """
    if not settings:
        return
    trainable = tune.with_parameters(_trainable, function=function, shared=shared, settings=dict(settings))
    if gpu_share and ray.cluster_resources().get("GPU"):
        trainable = tune.with_resources(trainable, {"cpu": 1, "gpu": gpu_share})
    with temporary_environment(_TUNE_ENVIRONMENT):
        results = tune.Tuner(
            trainable,
            param_space={"name": tune.grid_search(list(settings))},
            tune_config=tune.TuneConfig(
                reuse_actors=True,
                max_concurrent_trials=math.ceil(len(settings) / MIN_TRIALS_PER_WORKER),
                trial_name_creator=_trial_name,
                trial_dirname_creator=_trial_name,
            ),
            run_config=tune.RunConfig(
                name=folder.name,
                storage_path=str(folder.resolve().parent),
                verbose=0,
                callbacks=[_Forward(on_result)],
            ),
        ).fit()
    if failed := [results[index] for index in range(len(results)) if results[index].error]:
        names = ", ".join(result.config["name"] for result in failed if result.config)
        cause = str(failed[0].error).strip().splitlines()[-1]
        raise RunError(
            f"{len(failed)} of {len(settings)} trials failed ({names}): {cause} Logs are in {folder}."
        )


def _trainable(
    config: dict[str, str], function: Callable[[Any, Any], Any], shared: Any, settings: Mapping[str, Any]
) -> None:
    tune.report({"result": asdict(function(shared, settings[config["name"]]))})


def _trial_name(trial: Trial) -> str:
    return str(trial.config["name"])


class _Forward(tune.Callback):
    def __init__(self, on_result: Callable[[str, Metrics], None]) -> None:
        self._on_result = on_result

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Tune pickles its callbacks for Tuner.restore. Runs resume from their own files instead, and
        # `on_result` may hold a database connection.
        return tune.Callback, ()

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict, **info: Any
    ) -> None:
        self._on_result(_trial_name(trial), result["result"])
