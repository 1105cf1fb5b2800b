import shlex
import socket
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing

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
    assert set(children(client, run)) == {("superseded", "KILLED", None)}
    assert client.get_run(run.run_id).info.status == "FAILED"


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


def test_a_server_that_is_down_is_named_without_its_password(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@{address}")
        with pytest.raises(RunError) as caught, tracked_run("audit", "name", "folder"):
            pytest.fail("work began")
    assert f"MLflow at http://{address} failed" in str(caught.value)
    assert "refused" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_store_that_fails_midway_stops_no_work_and_is_caught_up_later(client, store):
    def execute(statement):
        with closing(sqlite3.connect(store / "mlflow.db")) as database:
            database.execute(statement)

    def log_both(run):
        for score in (1, 2):
            run.log_trial(f"trial {score}", Entry(metrics={"score": score}))

    folder_id, worked = uuid.uuid4().hex, False
    with (
        pytest.raises(RunError, match=r"disk is full.*same command records it"),
        tracked_run("sweep", "name", folder_id) as run,
    ):
        execute("CREATE TRIGGER full BEFORE INSERT ON metrics BEGIN SELECT RAISE(FAIL, 'disk is full'); END")
        log_both(run)
        worked = True
    execute("DROP TRIGGER full")
    with tracked_run("sweep", "name", folder_id) as run:
        log_both(run)
    assert worked
    assert [child for child in children(client, run) if child[1] != "KILLED"] == [
        ("trial", "FINISHED", 1),
        ("trial", "FINISHED", 2),
    ]


def test_a_deleted_experiment_is_named_with_a_command_that_restores_it(workdir, new_store):
    client = MlflowClient(new_store(workdir / "mlflow.db"))
    client.delete_experiment(client.create_experiment("extractlab"))
    with pytest.raises(RunError, match="was deleted") as caught, tracked_run("audit", "name", "folder"):
        pass

    store, _mlflow, *arguments = shlex.split(str(caught.value).partition("restore it with: ")[2])
    assert store == f"MLFLOW_TRACKING_URI={client.tracking_uri}"
    subprocess.run([sys.executable, "-m", "mlflow", *arguments], check=True)

    with tracked_run("audit", "name", "folder") as run:
        assert client.get_run(run.run_id).info.status == "RUNNING"
