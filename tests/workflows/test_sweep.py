"""A small sweep on real Ray and MLflow, and the files that are refused."""

from pathlib import Path

import pandas as pd
import pytest
from mlflow import MlflowClient
from typer.testing import CliRunner

from extractlab.cli import app
from extractlab.errors import InputError

SPEC = """
format_version: 1
kind: extraction
victim: {balanced: [8, 6, 3]}
grid: {seeds: 0, max_queries: [2e3], tail_steps: [4, 400]}
"""


@pytest.fixture
def sweep(workdir):
    def run(text, *options):
        Path("spec.yaml").write_text(text)
        result = CliRunner().invoke(
            app, ["sweep", "spec.yaml", "--out", "out", *options], catch_exceptions=False
        )
        assert result.exit_code == 0
        return pd.read_csv("out/results.csv")

    return run


def test_a_sweep_is_tracked_and_keeps_its_folder_to_itself(ray_cluster, store, sweep, user_files, redrawn):
    spec = SPEC.replace(
        "balanced: [8, 6, 3]", f"model: '{user_files.model}', data: '{user_files.data}', bounds: [-5, 5]"
    )
    table = sweep(spec.replace("[2e3]", "[2e3, 50]"))
    hurried, trained, student = table[:3].itertuples()
    assert (student.attack, student.queries, hurried.tail_steps) == ("hard", 2000, 4)
    assert hurried.random_agreement < trained.random_agreement
    assert min(student.random_agreement, trained.random_agreement) > 0.9 > student.random_majority_share
    assert list(table.max_queries[3:]) == [50] * 3
    assert (table.queries <= table.max_queries).all()
    page = Path("out/report.html").read_text()
    assert "&lt;img src=x&gt;.safetensors" in page
    assert "<img src=x>" not in page
    assert "Extraction, tail_steps 400" in page
    assert "uniform inputs inside the box [-5, 5]" in page

    assert "In the best trial" in redrawn(Path("out"))

    client = MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("extractlab").experiment_id])
    (parent,) = (run for run in runs if run.data.tags["extractlab.kind"] == "sweep")
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert sorted(run.data.metrics["random_agreement"] for run in children) == pytest.approx(
        sorted(table.random_agreement)
    )
    with pytest.raises(InputError, match="lacks its trial"):
        sweep(spec)
    with pytest.raises(InputError, match="differs in: bounds"):
        sweep(spec.replace("[2e3]", "[2e3, 50]").replace("[-5, 5]", "[-6, 6]"))


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("tail_steps", "tail_stpes", "grid.tail_stpes is not a valid key; the nearest is tail_steps"),
        ("victim", "victum", "victim is missing. victum is not a valid key; the nearest is victim"),
        ("version: 1", "version: 2", "format_version"),
        ("[4, 400]", "[4, 4]", "listed twice"),
        ("[4, 400]", "[]", "tail_steps"),
        ("[2e3]", "[0]", "max_queries"),
        ("seeds: 0", "seeds: yes", "a number is needed"),
        ("3]}", "3], demo: digits}", "exactly one"),
        ("3]}", "3], persistent: {2: 1}}", "hidden layer 2"),
        ("3]}", "3], bounds: [1, 0]}", "above"),
        ("3]}", "3]", "not valid YAML"),
        ("balanced: [8, 6, 3]", "model: gone.pt", "no model file at gone.pt"),
    ],
)
def test_a_wrong_file_is_refused_before_anything_is_written(sweep, tmp_path, right, wrong, cause):
    with pytest.raises(InputError, match=cause):
        sweep(SPEC.replace(right, wrong))
    assert [path.name for path in tmp_path.iterdir()] == ["spec.yaml"]


def test_a_smoke_test_is_small_and_says_that_it_is_no_result(without_workers, store, sweep):
    table = sweep(
        SPEC.replace("seeds: 0", "attack: cryptanalytic, seeds: [0, 1]").replace("[2e3]", "[1e9]"), "--smoke"
    )
    assert list(table.max_queries) == [2000]
    assert "not a result" in Path("out/report.html").read_text()
