import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from typer.testing import CliRunner

from extractlab.cli import app, main


def test_help_loads_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "extractlab", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "audit" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "ray", "mlflow", "numpy"}


def test_the_version_is_the_installed_one():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"extractlab {version('extractlab')}\n")


@pytest.mark.parametrize("command", ["audit", "extract"])
@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        ("missing.pt", "good.npz", "no model file at missing.pt"),
        (None, "missing.npz", "no data file at missing.npz"),
        (None, "narrow.npz", "takes 8 features, but each row of narrow.npz has 7"),
        (None, "nan.npz", "NaN"),
    ],
)
def test_wrong_input_is_one_message_and_status_2_before_anything_starts(
    user_files, tmp_path, monkeypatch, capsys, command, model, data, cause
):
    monkeypatch.chdir(tmp_path)
    for name, x in {
        "good": user_files.x,
        "narrow": user_files.x[:, :7],
        "nan": user_files.x * np.nan,
    }.items():
        np.savez(name, x=x, y=user_files.y)
    monkeypatch.setattr(
        sys, "argv", ["extractlab", command, "--model", model or str(user_files.model), "--data", data]
    )
    with pytest.raises(SystemExit) as stopped:
        main()
    (message,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2
    assert cause in message
    assert {path.suffix for path in tmp_path.iterdir()} == {".npz"}


def test_a_model_without_data_is_not_audited_on_digits(user_files, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["extractlab", "audit", "--model", str(user_files.model)])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "--model and --data together" in capsys.readouterr().err
