import json
import signal
import subprocess
import sys
import time

import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from extractlab import extract
from extractlab.attacks.cryptanalysis.checkpoint import STATE_FILE
from extractlab.cli import app
from extractlab.models.architectures.synthetic import balanced
from extractlab.models.storage.networks import save_network
from extractlab.models.victim import Victim
from extractlab.targets.meter import COUNT_FILE


def test_a_killed_extraction_resumes_to_the_same_copy(store, tmp_path):
    network, rounds = balanced((12, 8, 8, 4), 0), tmp_path / "copy/rounds"
    save_network(network, tmp_path / "victim.safetensors")
    command = [
        sys.executable,
        "-m",
        "extractlab",
        "extract",
        "--model",
        "victim.safetensors",
        "--out",
        "copy",
    ]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            while process.poll() is None and not (rounds / STATE_FILE).exists():
                time.sleep(0.005)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "copy/result.json").exists()
    spent = int((rounds / COUNT_FILE).read_text().split()[1])

    printed = CliRunner().invoke(app, command[3:], catch_exceptions=False).stdout
    result = json.loads((tmp_path / "copy/result.json").read_text())
    whole = extract(Victim(network, "victim").label, 12)
    lost = sum(stage["queries"] for stage in result["stages"] if stage["name"] == "interrupted")
    assert (result["status"], result["queries"]) == ("exact", whole.queries + lost)
    assert lost < spent
    torch.testing.assert_close(load_file(tmp_path / "copy/model.safetensors"), whole.model.state_dict())
    assert [layer["geometric"] for layer in result["layers"]] == [8, 8]
    assert [(layer["found"], layer["wrong_signs"]) for layer in result["alignment"]] == [(8, 0), (8, 0)]
    assert "Hidden layer 2: 8 of 8 neurons found, 0 with the wrong sign" in printed
