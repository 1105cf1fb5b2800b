"""Interruptions, damaged files and what killed runs leave behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile

import pytest
from typer.testing import CliRunner

from extractlab.cli import app
from extractlab.errors import InputError
from extractlab.scratch import PREFIX, scratch_folder
from extractlab.workflows.folder import run_folder

IDENTITY = {"command": "extract", "seed": 0}
INTERRUPTED_IMPORT = """
import os, signal, sys, time

class Interrupting:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            try:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(10)
            except KeyboardInterrupt:
                if name == "torch":  # as a compiled library may
                    raise ImportError("initialisation failed") from None
                raise
"""


@pytest.mark.parametrize("module", ["typer", "extractlab.commands.serve", "torch"])
def test_ctrl_c_during_start_up_gives_no_traceback(module):
    script = INTERRUPTED_IMPORT.replace("sys.argv[1]", repr(module))
    script += (
        "signal.signal(signal.SIGINT, signal.default_int_handler)\nsys.meta_path.insert(0, Interrupting())\n"
    )
    script += "from extractlab.__main__ import main\nmain()"
    command = [sys.executable, "-c", script, "check", "--model", "m.pt", "--data", "digits"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (128 + signal.SIGINT, "")


@pytest.mark.parametrize("field", ["id", "identity", "max_queries", "format_version"])
@pytest.mark.parametrize("wrong", ["many", [1], [["command", "extract"]], -1.5])
def test_a_wrong_type_in_the_manifest_is_named_as_damage(tmp_path, field, wrong):
    with run_folder(tmp_path, IDENTITY, 10, ()):
        path = tmp_path / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: wrong}))
    with pytest.raises(InputError, match=r"run\.json is damaged"), run_folder(tmp_path, IDENTITY, 20, ()):
        pass


@pytest.mark.parametrize("budget", [3000, 100_000])
def test_removing_a_damaged_copy_as_advised_brings_it_back(user_files, store, workdir, budget):
    command = ["extract", "--model", str(user_files.model), "--max-queries", str(budget), "--out", "copy"]
    CliRunner().invoke(app, command, catch_exceptions=False)
    before, model = json.loads((workdir / "copy/result.json").read_text()), workdir / "copy/model.safetensors"
    model.write_bytes(b"damaged")
    with pytest.raises(InputError, match="Remove it"):
        CliRunner().invoke(app, command, catch_exceptions=False)
    model.unlink()
    CliRunner().invoke(app, command, catch_exceptions=False)
    after = json.loads((workdir / "copy/result.json").read_text())
    assert after["status"] == before["status"] == "approximate"
    assert after["random_inputs"]["rate"] >= before["random_inputs"]["rate"]


def test_a_killed_runs_folders_are_cleared_and_a_live_ones_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    killed = (
        "import os\nfrom extractlab.scratch import *\nwith scratch_folder('tune'): os.kill(os.getpid(), 9)"
    )
    with scratch_folder("live") as live:
        subprocess.run(
            [sys.executable, "-c", killed], env=os.environ | {"TMPDIR": str(tmp_path)}, check=False
        )
        assert len(list(tmp_path.glob(f"{PREFIX}*"))) == 2
        with scratch_folder("next") as later:
            assert set(tmp_path.iterdir()) == {live.parent, later.parent}
    assert not list(tmp_path.iterdir())


def test_a_resumed_run_clears_half_written_files_but_not_the_users(tmp_path):
    with run_folder(tmp_path, IDENTITY, 10, ()):
        for name in (f".state.safetensors.{'0' * 32}.partial", ".notes.partial"):
            (tmp_path / name).touch()
    with run_folder(tmp_path, IDENTITY, 10, ()):
        assert [path.name for path in tmp_path.glob(".*partial")] == [".notes.partial"]
