import uuid

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from extractlab.errors import RunError
from extractlab.tracking.runs import Entry, tracked_run


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow")


@pytest.fixture
def client(store, monkeypatch):
    monkeypatch.chdir(store)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}/mlflow.db")
    return MlflowClient(f"sqlite:///{store}/mlflow.db")


def children(client, run):
    experiment = client.get_run(run.run_id).info.experiment_id
    found = client.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{run.run_id}'")
    return sorted((r.data.tags["extractlab.kind"], r.info.status, r.data.metrics.get("score")) for r in found)


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, "KILLED"), (ValueError, "FAILED")])
def test_an_interrupted_run_is_not_left_running(client, error, status):
    with pytest.raises(error), tracked_run("audit", "name", uuid.uuid4().hex) as run:
        raise error
    assert client.get_run(run.run_id).info.status == status


def test_a_half_written_trial_is_ended_and_does_not_count(client):
    with pytest.raises(RunError) as caught, tracked_run("audit", "name", uuid.uuid4().hex) as run:
        run.log_trial("a", Entry(metrics={"not a [name]": 1}))
    assert isinstance(caught.value.__cause__, MlflowException)
    assert children(client, run) == [("superseded", "KILLED", None)]


def test_resuming_keeps_one_trial_run_for_each_result(client):
    folder_id = uuid.uuid4().hex
    with tracked_run("audit", "name", folder_id) as first:
        first.log_trial("same", Entry(metrics={"score": 1}))
        first.log_trial("changed", Entry(metrics={"score": 2}))
    with tracked_run("audit", "name", folder_id) as second:
        second.log_trial("same", Entry(metrics={"score": 1}))
        second.log_trial("changed", Entry(metrics={"score": 3}))
    assert second.run_id == first.run_id
    assert children(client, second) == [
        ("superseded", "FINISHED", 2),
        ("trial", "FINISHED", 1),
        ("trial", "FINISHED", 3),
    ]
