"""Records a command in MLflow: a parent run, and one finished child for each trial.

Only the driver writes, and a child is created once its result exists, so no worker can leave one running.
MLflow is imported late, after its telemetry has been switched off.
"""

import platform
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from extractlab.errors import RunError
from extractlab.tracking.store import quiet_mlflow, store_error, tracking_uri, without_credentials

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

EXPERIMENT = "extractlab"
KIND_TAG, FOLDER_TAG, PARENT_TAG = "extractlab.kind", "extractlab.folder_id", "mlflow.parentRunId"
_NOT_STARTED = "Nothing was run. Start the server, or correct or unset MLFLOW_TRACKING_URI."
_NOT_RECORDED = "What finished is in the output folder. Once MLflow works, the same command records it."
_PACKAGES = ("extractlab", "torch", "numpy", "ray", "mlflow")


@dataclass(frozen=True)
class Entry:
    """What to record in one run."""

    params: Mapping[str, object] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    tags: Mapping[str, object] = field(default_factory=dict)
    artifacts: Sequence[Path] = ()

    def __or__(self, other: "Entry") -> "Entry":
        return Entry(
            {**self.params, **other.params},
            {**self.metrics, **other.metrics},
            {**self.tags, **other.tags},
            (*self.artifacts, *other.artifacts),
        )


class TrackedRun:
    """The parent run of one output folder. Resuming the folder continues it."""

    def __init__(self, client: "MlflowClient", experiment_id: str, run_id: str) -> None:
        self._client, self._experiment_id, self.run_id = client, experiment_id, run_id
        self._earlier = self._finished_trials()
        self._writer = ThreadPoolExecutor(1, "mlflow")
        self._unwritten: dict[str, Entry] = {}

    def log(self, entry: Entry) -> None:
        try:
            _write(self._client, self.run_id, entry)
        except Exception as error:  # an artifact store raises its own library's errors
            raise store_error(error, _NOT_RECORDED) from error

    def log_trial(self, name: str, entry: Entry) -> None:
        """Record a trial in the background, so that a slow or lost store holds up no work.

        If an earlier attempt recorded it with other results, this supersedes that run.
        """
        self._writer.submit(self._try_trial, name, entry)

    def close(self, status: str) -> None:
        """End this run, and any child that was interrupted half written, now or in an earlier attempt."""
        self._writer.shutdown(cancel_futures=status == "KILLED")
        try:
            if self._unwritten and status != "KILLED":
                self._earlier = (
                    self._finished_trials()
                )  # a write may have arrived although its answer did not
                for name, entry in self._unwritten.items():
                    self._write_trial(name, entry)
        except Exception:
            status = "FAILED"
            raise
        finally:
            for child in list(
                search_runs(self._client, self._experiment_id, PARENT_TAG, self.run_id, "RUNNING")
            ):
                self._retire(child.info.run_id, "KILLED")
            self._client.set_terminated(self.run_id, status)

    def _try_trial(self, name: str, entry: Entry) -> None:
        """Write a trial's run, or keep it for later.

        After one failure the rest wait for `close`, which tries again and raises.
        """
        if not self._unwritten:
            with suppress(Exception):
                return self._write_trial(name, entry)
        self._unwritten[name] = entry

    def _write_trial(self, name: str, entry: Entry) -> None:
        if earlier := self._earlier.pop(name, None):
            same_tags = all(earlier.data.tags.get(key) == str(value) for key, value in entry.tags.items())
            if same_tags and earlier.data.metrics == entry.metrics:
                return
            self._retire(earlier.info.run_id, "FINISHED")
        tags = {PARENT_TAG: self.run_id, KIND_TAG: "trial", **_versions()}
        run_id = self._client.create_run(self._experiment_id, tags=tags, run_name=name).info.run_id
        _write(self._client, run_id, entry)
        self._client.set_terminated(run_id)

    def _finished_trials(self) -> dict[str, "Run"]:
        children = search_runs(self._client, self._experiment_id, PARENT_TAG, self.run_id, "FINISHED")
        return {child.info.run_name: child for child in children if child.data.tags.get(KIND_TAG) == "trial"}

    def _retire(self, run_id: str, status: str) -> None:
        self._client.set_tag(run_id, KIND_TAG, "superseded")
        self._client.set_terminated(run_id, status)


@contextmanager
def tracked_run(kind: str, name: str, folder_id: str) -> Iterator[TrackedRun]:
    """Open the run of the folder `folder_id`, and end it as finished, failed or killed."""
    with quiet_mlflow():
        try:
            run = _open(tracking_uri(), kind, name, folder_id)
        except RunError:
            raise
        except Exception as error:
            raise store_error(error, _NOT_STARTED) from error
        try:
            yield run
        except BaseException as error:
            with suppress(Exception):  # the first cause is the one to tell
                run.close("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        try:
            run.close("FINISHED")
        except Exception as error:
            raise store_error(error, _NOT_RECORDED) from error


def _open(uri: str, kind: str, name: str, folder_id: str) -> TrackedRun:
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name(EXPERIMENT)
    if experiment and experiment.lifecycle_stage == "deleted":  # MLflow keeps its name taken
        store = f"MLFLOW_TRACKING_URI={shlex.quote(without_credentials(uri))}"
        raise RunError(
            f"The experiment {EXPERIMENT} was deleted in MLflow, so nothing was run. Use another store, or "
            f"restore it with: {store} mlflow experiments restore -x {experiment.experiment_id}"
        )
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(EXPERIMENT)
    if earlier := next(search_runs(client, experiment_id, FOLDER_TAG, folder_id), None):
        run = TrackedRun(client, experiment_id, earlier.info.run_id)
        client.update_run(run.run_id, status="RUNNING")
        return run
    tags = {KIND_TAG: kind, FOLDER_TAG: folder_id, **_versions()}
    return TrackedRun(
        client, experiment_id, client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
    )


def search_runs(
    client: "MlflowClient", experiment_id: str, tag: str, value: str, status: str | None = None
) -> Iterator["Run"]:
    condition, token = f"tags.`{tag}` = '{value}'", None
    if status:
        condition += f" AND attributes.status = '{status}'"
    while True:
        page = client.search_runs([experiment_id], condition, page_token=token)
        yield from page
        if not (token := page.token):
            return


def _write(client: "MlflowClient", run_id: str, entry: Entry) -> None:
    from mlflow.entities import Metric, Param, RunTag

    now = int(time.time() * 1000)
    client.log_batch(
        run_id,
        metrics=[Metric(key, value, now, 0) for key, value in entry.metrics.items()],
        params=[Param(key, str(value)) for key, value in entry.params.items()],
        tags=[RunTag(key, str(value)) for key, value in entry.tags.items()],
    )
    for path in entry.artifacts:
        client.log_artifact(run_id, str(path))


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), **{package: version(package) for package in _PACKAGES}}
    return {f"extractlab.version.{package}": number for package, number in versions.items()}
