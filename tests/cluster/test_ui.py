import socket
import sqlite3
from contextlib import closing

import httpx
import psutil
import pytest

from extractlab.errors import InputError, RunError
from extractlab.runtime.dashboard import private_dashboard
from extractlab.tracking.runs import tracked_run
from extractlab.workflows.ui import dashboard_line, mlflow_page


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_page_shows_the_runs_of_this_store_on_loopback_and_leaves_no_process(
    new_store, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", new_store(tmp_path / "elsewhere.db"))
    with tracked_run("audit", "audit of mine", "folder") as run:
        pass
    with mlflow_page(0) as page:
        url, _, route = page.url.partition("?")[0].partition("/#")
        found = httpx.get(f"{url}/api/2.0/mlflow/runs/get?run_id={run.run_id}", trust_env=False, timeout=60)
        info = found.json()["run"]["info"]
        assert (info["run_name"], route) == ("audit of mine", f"/experiments/{info['experiment_id']}/runs")
        family = psutil.Process(page.server.shell.pid).children(recursive=True)
        listening = [c for process in family for c in process.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        with pytest.raises(InputError, match=r"already in use.*--port"), mlflow_page(listening[0].laddr.port):
            pass
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url.replace("//", "//me:secret@"))
        with mlflow_page(0) as existing:
            assert (existing.url, existing.store, existing.server) == (page.url, url, None)
    assert not [process for process in family if process.is_running() and process.status() != "zombie"]
    with pytest.raises(RunError, match="Start the server"), mlflow_page(0):
        pass


def test_a_missing_or_foreign_store_is_refused_and_left_as_it_is(tmp_path):
    with pytest.raises(InputError, match="no MLflow store at"), mlflow_page(0):
        pass
    assert list(tmp_path.iterdir()) == []
    with closing(sqlite3.connect(store := tmp_path / "mlflow.db")) as database:
        database.execute("CREATE TABLE recipes (name)")
    before = store.read_bytes()
    with pytest.raises(InputError, match="not an MLflow store"), mlflow_page(0):
        pass
    assert store.read_bytes() == before


def test_a_dashboard_is_named_only_where_there_is_one(ray_cluster, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    assert dashboard_line().startswith("none")
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8266")
    assert dashboard_line() == "http://127.0.0.1:8266"


def test_a_private_dashboard_needs_a_free_port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for value, cause in (("yes", "must be a port"), (str(taken.getsockname()[1]), "already in use")):
            monkeypatch.setenv("EXTRACTLAB_DASHBOARD", value)
            with pytest.raises(InputError, match=cause):
                private_dashboard()
    assert private_dashboard()["dashboard_host"] == "127.0.0.1"
