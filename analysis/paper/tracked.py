"""Reads distillation sweeps back from MLflow. MLflow is imported late, with its telemetry switched off."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from extractlab.analysis.findings import DIAGNOSIS_FILE, DIAGNOSIS_FORMAT
from extractlab.defenses.interface import STORED_SETTINGS
from extractlab.defenses.registry import setting_names
from extractlab.errors import InputError
from extractlab.evaluation.result import DEFENSE_COLUMNS, Result
from extractlab.scratch import scratch_folder
from extractlab.storage import read_record
from extractlab.tracking.runs import EXPERIMENT, KIND_TAG, PARENT_TAG, search_runs
from extractlab.tracking.store import database_file, quiet_mlflow, store_error, tracking_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_RESULT, _SETTINGS = TypeAdapter(Result), TypeAdapter(dict[str, float])
_FIELDS = {field.name for field in fields(Result)}
_REQUIRED = DEFENSE_COLUMNS[: DEFENSE_COLUMNS.index("seconds") + 1]  # the others may be empty


@dataclass(frozen=True)
class TrackedSweep:
    """A distillation sweep as MLflow holds it."""

    run_id: str
    name: str
    finished: bool  # a sweep that is still running, or was stopped, has only some of its trials
    setup: Mapping[str, str]  # its other parameters: data, teacher, proxy, student and so on
    diagnosis: Mapping[str, Any]
    results: tuple[Result, ...]


def read_sweeps(names: Collection[str] = (), smoke: bool = False) -> list[TrackedSweep]:
    """The sweeps with finished trials, oldest first: those in `names`, or all. Only smoke runs, or none."""
    uri = tracking_uri()
    if (file := database_file(uri)) and not file.is_file():
        raise InputError(
            f"There is no MLflow store at {file}. Run a sweep first, or set MLFLOW_TRACKING_URI."
        )
    with quiet_mlflow():
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            client = MlflowClient(uri)
            parents = _parents(client, names, smoke)
            sweeps = [sweep for parent in parents if (sweep := _sweep(client, parent))]
        except (MlflowException, SQLAlchemyError) as error:
            raise store_error(error, "Check MLFLOW_TRACKING_URI.") from error
    if not sweeps:
        raise InputError("No such sweep has a finished trial yet. Let one finish, or run it again.")
    return sweeps


def _parents(client: "MlflowClient", names: Collection[str], smoke: bool) -> list["Run"]:
    experiment = client.get_experiment_by_name(EXPERIMENT)
    runs = search_runs(client, experiment.experiment_id, KIND_TAG, "sweep") if experiment else ()
    every = [run for run in runs if run.data.params.get("kind") == "distillation"]
    found = [run for run in every if (run.data.params.get("smoke") == "True") == smoke]
    known = {run.data.params["name"] for run in found}
    if not found or not known.issuperset(names):
        wanted = f" named {', '.join(sorted(set(names) - known))}" if names else ""
        fix = f"It has: {', '.join(sorted(known))}." if known else "Run `extractlab sweep` on one."
        if len(found) < len(every):
            fix += " Smoke runs are read only with --smoke, and the others only without it."
        raise InputError(
            f"MLflow holds no {'smoke run of a ' if smoke else ''}distillation sweep{wanted}. {fix}"
        )
    chosen = [run for run in found if not names or run.data.params["name"] in names]
    return sorted(chosen, key=lambda run: run.info.start_time)


def _sweep(client: "MlflowClient", parent: "Run") -> TrackedSweep | None:
    setup = dict(parent.data.params)
    name = setup.pop("name")
    trials = [
        child
        for child in search_runs(client, parent.info.experiment_id, PARENT_TAG, parent.info.run_id)
        if child.info.status == "FINISHED" and child.data.tags.get(KIND_TAG) == "trial"
    ]
    if not trials:
        return None
    results = tuple(_result(trial) for trial in sorted(trials, key=lambda trial: trial.info.run_name))
    diagnosis = _diagnosis(client, parent.info.run_id, name)
    return TrackedSweep(parent.info.run_id, name, parent.info.status == "FINISHED", setup, diagnosis, results)


def _result(trial: "Run") -> Result:
    """The inverse of `result_entry`. A student has no status, and parameters come back as text."""
    values = {"status": "", **trial.data.params, **trial.data.metrics}
    faulty = [name for name in _REQUIRED if name not in values]
    if not faulty:
        known = setting_names()
        settings = {name: values[name] for name in values.keys() - _FIELDS if name in known}
        try:
            result = _RESULT.validate_python(values)
            return replace(result, settings=STORED_SETTINGS | _SETTINGS.validate_python(settings))
        except ValidationError as error:
            faulty = [str(error.errors()[0]["loc"][0])]
    raise InputError(
        f"MLflow's run {trial.info.run_id} is not a whole trial: its {faulty[0]} is "
        "missing or wrong. Delete that run, and run its sweep again to record it anew."
    )


def _diagnosis(client: "MlflowClient", run_id: str, name: str) -> dict[str, Any]:
    from mlflow.exceptions import MlflowException

    with scratch_folder("download") as folder:
        try:
            path = client.download_artifacts(run_id, DIAGNOSIS_FILE, str(folder))
        except (MlflowException, OSError) as error:
            raise InputError(
                f"MLflow has lost {DIAGNOSIS_FILE} of the sweep {name}. Run that sweep again on its folder "
                "to record it anew, or choose others with --sweep."
            ) from error
        return read_record(Path(path), DIAGNOSIS_FORMAT, dict)
