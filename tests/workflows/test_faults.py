"""One sweep on real Ray and MLflow, which meets one fault after another and must still end whole."""

import errno
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import ray
from mlflow import MlflowClient

from extractlab.analysis.report import REPORTED
from extractlab.cli import main
from extractlab.errors import InputError
from extractlab.workflows.report import report_folder
from extractlab.workflows.sweep import distillation

SPEC = """
format_version: 1
kind: distillation
name: faults
data: {file: 'DATA'}
teacher: {recipe: {epochs: 3}}
proxy: {recipe: {epochs: 1}}
student: {recipe: {epochs: 200}}
seeds: [0, 1, 2]
grids:
  - {defense: none}
"""
COMMAND = ["sweep", "spec.yaml", "--out", "out"]


def saved():
    return {
        path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path("out/trials").glob("*.json")
    }


def rename_table(old, new):
    """Breaks MLflow's store under a running command, or mends it."""
    with closing(sqlite3.connect(os.environ["MLFLOW_TRACKING_URI"].removeprefix("sqlite:///"))) as database:
        database.execute(f"ALTER TABLE {old} RENAME TO {new}")


@pytest.fixture
def sweep(ray_cluster, user_files, store, monkeypatch, capsys):
    """Runs the command, and gives its exit status and its last message."""
    monkeypatch.setattr(sys, "argv", ["extractlab", *COMMAND])
    Path("spec.yaml").write_text(SPEC.replace("DATA", str(user_files.data)))

    def run():
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().err.splitlines()[-1]

    return run


def test_a_sweep_survives_a_rival_command_a_kill_a_full_disk_an_outage_and_a_failing_trial(
    sweep, monkeypatch, redrawn
):
    environment = {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    with subprocess.Popen([sys.executable, "-m", "extractlab", *COMMAND], env=environment) as driver:
        try:
            while driver.poll() is None and not saved():
                time.sleep(0.005)
            driver.send_signal(signal.SIGSTOP)
            assert sweep() == (
                2,
                "Error: Another command is writing to out. Wait for it, or use another --out.",
            )
        finally:
            driver.kill()
    before = saved()
    with pytest.raises(InputError, match="did not get to a report"):
        report_folder(Path("out"))
    assert 0 < len(before) < 3

    def sync_unless_a_trial(descriptor, sync=os.fsync):
        if any(Path("out/trials").glob(".*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    for partial in Path("out/trials").glob(".*.partial"):
        partial.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_unless_a_trial)
        status, message = sweep()
    assert (status, saved()) == (1, before)
    assert "out/trials/soft_none" in message
    assert "The disk is full" in message

    def outage_then_setup(*arguments, setup=distillation._experiment):
        rename_table("runs", "gone")
        return setup(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(distillation, "_experiment", outage_then_setup)
        status, message = sweep()
    rename_table("gone", "runs")
    assert status == 1
    assert "Once MLflow works, the same command records it" in message
    assert sorted(pd.read_csv("out/results.csv").seed) == [0, 1, 2]

    with Path("spec.yaml").open("a") as spec:
        spec.write("  - {defense: none, input_step: 1.0e-320, seeds: 7}\n")  # rounding to it overflows
    finished = {name: Path("out", name).read_bytes() for name in REPORTED if Path("out", name).exists()}
    status, message = sweep()
    assert status == 1
    assert {name: Path("out", name).read_bytes() for name in finished} == finished
    assert {"curves.csv", "findings.json", "report.html"} <= finished.keys()
    assert "The report in out/unfinished" in message
    assert "1 of 4 trials failed (soft_none_0_input_step" in message
    page = Path("out/unfinished/report.html").read_text()
    assert all(text in page for text in ("Incomplete", "_seed7", "NaN or infinity", "What was run"))
    shutil.copy("out/run.json", "out/unfinished")
    assert "_seed7 failed" in " ".join(redrawn(Path("out/unfinished")).split())
    assert before.items() < saved().items()
    assert sorted(pd.read_csv("out/results.csv").seed) == [0, 1, 2]
    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    runs = client.search_runs([client.get_experiment_by_name("extractlab").experiment_id])
    assert sorted((run.info.run_name, run.info.status) for run in runs if run.info.status != "KILLED") == [
        *((name.removesuffix(".json"), "FINISHED") for name in sorted(saved())),
        ("sweep faults", "FAILED"),
    ]
