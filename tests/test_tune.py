import os
import resource
import struct
import threading
import time
from dataclasses import dataclass

import pytest
from rich.console import Console
from tensorboardX.proto.event_pb2 import Event

from extractlab.tune.grid import run_grid
from extractlab.tune.monitor import TrialMonitor


def scalars(folder):
    """What TensorBoard would read. A record is its length, a checksum, an event and another checksum."""
    found = []
    for file in folder.glob("events.*"):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            found += [(v.tag, v.simple_value) for v in Event.FromString(data[12 : 12 + size]).summary.value]
            data = data[16 + size :]
    return found


def test_trials_show_live_numbers_outlast_their_process_and_fail_alone(ray_cluster, tmp_path, capsys):
    seen, crashed = tmp_path / "seen", tmp_path / "crashed"

    @dataclass
    class Quotient:
        value: float

    def divide(shared, setting, watch):
        watch({"loss": 0.25})
        while setting == 2 and not seen.exists():
            time.sleep(0.05)
        if setting == 3 and not crashed.exists():
            crashed.touch()
            os._exit(1)
        return Quotient(shared / setting)

    def on_table(table):
        with (console := Console(width=200)).capture() as shown:
            console.print(table)
        if any({"[two]", "running", "0.2500"} <= set(line.split()) for line in shown.get().splitlines()):
            seen.touch()

    results, folder = {}, tmp_path / "tune"
    settings = {"[two]": 2, "zero": 0, "three": 3}
    failures = run_grid(divide, 12, settings, folder=folder, on_result=results.__setitem__, on_table=on_table)
    assert results == {"[two]": {"value": 6}, "three": {"value": 4}}
    assert failures == {"zero": "ZeroDivisionError: division by zero"}
    assert "shared / setting" in (folder / "zero/error.txt").read_text()
    assert set(scalars(folder / "[two]")) == {("loss", 0.25), ("value", 6)}
    assert all("(raylet)" in line for line in capsys.readouterr().out.splitlines())  # it tells of the crash


def test_the_driver_works_beside_the_trials_and_ctrl_c_there_stops_them(ray_cluster, tmp_path):
    @dataclass
    class Slept:
        seconds: int

    def sleep(_shared, seconds, _watch):
        time.sleep(seconds)
        return Slept(seconds)

    def meanwhile(is_running):
        while is_running() and not results:
            time.sleep(0.05)
        assert is_running()
        raise KeyboardInterrupt

    results, settings = {}, {"short": 0, "endless": 600}
    with pytest.raises(KeyboardInterrupt):
        run_grid(sleep, None, settings, folder=tmp_path, on_result=results.__setitem__, meanwhile=meanwhile)
    assert results == {"short": {"seconds": 0}}
    assert "extractlab-tune" not in {thread.name for thread in threading.enumerate()}


def test_a_disk_that_fills_while_a_trial_runs_is_an_error_and_no_hang(tmp_path):
    monitor, limits = TrialMonitor(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    monitor.start("one")
    monitor.show("one", {"loss": 1.0})
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            monitor.show("one", {"loss": 0.5})
        monitor.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
