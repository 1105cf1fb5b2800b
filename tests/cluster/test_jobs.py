"""Where a job finds its cluster and its inputs, and where it leaves its results."""

import json
import os
import runpy
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import ray

from extractlab.errors import InputError, RunError
from extractlab.runtime.address import joinable, local_cluster
from extractlab.runtime.job import as_job

ACTORS = Path(__file__).parents[2] / "actors"


@pytest.fixture
def upload(tmp_path, monkeypatch):
    """The folder in which `ray job submit --working-dir` starts a job."""
    folder = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1"
    (folder / "runs/old").mkdir(parents=True)
    for name in ("model.pt", "grid.yaml", "label"):
        (folder / name).touch()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.delenv("EXTRACTLAB_JOBS", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return folder


def test_a_job_reads_what_was_uploaded_and_writes_where_ray_deletes_nothing(upload, tmp_path, monkeypatch):
    given = "job --model=model.pt --data digits --target label --out runs/old"
    monkeypatch.setattr(sys, "argv", given.split())
    as_job("extract", "--workers", "2")
    expected = f"extract --workers 2 --model {upload}/model.pt --data digits --target label --out runs/old"
    assert sys.argv[1:] == expected.split()
    assert Path.cwd() == tmp_path / "extractlab-jobs"


def test_a_sweep_job_moves_to_the_clusters_storage(upload, tmp_path, monkeypatch):
    monkeypatch.setenv("EXTRACTLAB_JOBS", str(tmp_path / "shared"))
    monkeypatch.setattr(sys, "argv", ["job", "--smoke", "grid.yaml"])
    as_job("sweep")
    assert sys.argv[1:] == ["sweep", "--smoke", str(upload / "grid.yaml")]
    assert Path.cwd() == tmp_path / "shared"


@pytest.mark.parametrize("command", ["audit", "extract", "sweep"])
def test_each_script_runs_its_command(command, upload, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["job", "--help"])
    monkeypatch.setenv("OMP_WAIT_POLICY", os.environ.get("OMP_WAIT_POLICY", "PASSIVE"))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ACTORS / f"{command}.py"), run_name="__main__")
    assert f" {command} [OPTIONS]" in capsys.readouterr().out


def test_a_job_does_not_join_the_private_ray_of_another_command(ray_cluster):
    assert local_cluster() != ray.get_runtime_context().gcs_address


def test_a_dashboards_address_leads_to_its_cluster_if_that_has_a_node_here(ray_cluster):
    context = ray.get_runtime_context()

    class Version(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            here = self.path == "/api/version"
            self.wfile.write(json.dumps({"session_name": session if here else "session_far"}).encode())

    session = Path(ray.nodes()[0]["RayletSocketName"]).parent.parent.name
    with HTTPServer(("127.0.0.1", 0), Version) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert joinable(url) == context.gcs_address
            with pytest.raises(InputError, match=r"no node on this machine.*ray job submit"):
                joinable(f"{url}/far")
        finally:
            server.shutdown()


def test_an_address_where_no_ray_listens_fails_at_once():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match=r"Cannot join the Ray .* refused"):
            joinable(f"127.0.0.1:{closed.getsockname()[1]}")
    with pytest.raises(InputError, match="HOST:PORT"):
        joinable("head")
