"""Distillation sweeps on real Ray and MLflow."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient
from typer.testing import CliRunner

from extractlab.cli import app
from extractlab.errors import InputError
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.tune.reading import read_spec
from extractlab.workflows.sweep.data import load_sweep_data

TUNE = Path(__file__).parents[2] / "tune"
SPEC = """
format_version: 1
kind: distillation
name: <i>mine</i>
data: {file: DATA}
teacher: {recipe: {epochs: 10}}
proxy: {recipe: {epochs: 3}}
student: {recipe: {epochs: 10}}
seeds: 0
grids:
  - {defense: none, max_queries: [300, 40]}
"""


@pytest.fixture
def sweep(workdir, user_files):
    def run(text, *options, out="out"):
        Path("spec.yaml").write_text(text.replace("DATA", f"'{user_files.data}'"))
        result = CliRunner().invoke(
            app, ["sweep", "spec.yaml", "--out", out, *options], catch_exceptions=False
        )
        assert result.exit_code == 0
        return pd.read_csv(f"{out}/results.csv")

    return run


def test_a_smoke_test_of_a_paper_experiment_on_files_in_cifars_format(ray_cluster, store, sweep):
    rng, folder = np.random.default_rng(0), Path("pictures/cifar-10-batches-bin")
    folder.mkdir(parents=True)
    (folder / "batches.meta.txt").write_text("\n".join("abcdefghij"))
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        np.c_[np.arange(20) % 10, rng.integers(256, size=(20, 3072))].astype(np.uint8).tofile(
            folder / f"{name}.bin"
        )
    networks = "teacher: {architecture: resnet20}\nproxy: {architecture: cnn}\nstudent: {architecture: cnn}"
    table = sweep(f"extends: '{TUNE}/cifar10/main.yaml'\n{networks}", "--smoke", "--data-root", "pictures")
    assert list(zip(table.defense, table.strength, strict=True)) == [
        ("none", 0),
        ("ads", 3),
        ("ads-c", 3),
        ("ads", 10),
    ]
    assert set(table.queries) == {48}
    assert table.labels_changed[2] == 0
    assert "not a result" in Path("out/report.html").read_text()
    calibration = json.loads(Path("out/diagnosis.json").read_text())["calibration"]
    assert (
        calibration["epsilon"] == min(calibration["curve"], key=lambda fit: fit["relative_error"])["epsilon"]
    )

    client = MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("extractlab").experiment_id])
    (parent,) = (run for run in runs if run.data.tags["extractlab.kind"] == "sweep")
    expected = {"kind": "distillation", "name": "cifar10-main", "data": "cifar10", "smoke": "True"}
    assert expected.items() <= parent.data.params.items()
    assert len(runs) == 1 + len(table)
    artifacts = {each.path for each in client.list_artifacts(parent.info.run_id)}
    assert artifacts == {"results.csv", "curves.csv", "report.html", "diagnosis.json", "sweep.json"}


def test_a_sweep_resumes_grows_and_shares_its_networks(without_workers, store, sweep, monkeypatch):
    first = sweep(SPEC, "--cache", "cache")
    assert list(first.queries) == [300, 40]
    assert min(first.victim_accuracy[0], first.student_accuracy[0]) > 0.7 > first.majority_share[0]
    assert "<i>mine" not in Path("out/report.html").read_text()

    monkeypatch.delattr(Blueprint, "fit")  # in this process, which would train the teacher and the proxy
    grown = sweep(f"{SPEC}  - {{defense: [ads, ads-c], strength: 100}}\n  - {{defense: none}}")
    pd.testing.assert_frame_equal(grown[:2], first, check_dtype=False)
    assert list(grown.labels_changed > 0) == [False, False, True, False]
    shared = sweep(SPEC.replace("[300, 40]", "40"), "--cache", "cache", out="other")
    assert shared.student_accuracy[0] == first.student_accuracy[1]

    with pytest.raises(InputError, match="lacks its trial"):
        sweep(SPEC)
    with pytest.raises(InputError, match="differs in: proxy"):
        sweep(SPEC.replace("epochs: 3", "epochs: 4"))
    with pytest.raises(InputError, match="differs in: smoke"):
        sweep(SPEC, "--smoke")
    Path("other/networks/teacher.safetensors").unlink()
    with pytest.raises(InputError, match="might not match the finished trials"):
        sweep(SPEC, out="other")


def test_a_teacher_from_a_file_is_scored_on_rows_that_nobody_else_gets(
    without_workers, store, sweep, user_files
):
    spec = SPEC.replace("teacher: {recipe: {epochs: 10}}", f"teacher: {{model: '{user_files.model}'}}")
    table = sweep(spec.replace("proxy: {", "proxy: {learns_from: teacher, ").replace("[300, 40]", "300"))
    data = load_sweep_data(read_spec(Path("spec.yaml")))
    parts = torch.cat([data.proxy.x, data.holdout.x, data.test.x])
    assert (len(data.holdout), len(parts), len(parts.unique(dim=0))) == (30, 400, 400)
    right = user_files.network(data.test.x).argmax(dim=1) == data.test.y
    assert table.victim_accuracy[0] == pytest.approx(float(right.double().mean()))
    assert "trained on the test rows" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("student: {", "student: {architecture: cnn, ", "student: cnn needs images"),
        ("epochs: 3", "epochs: 3, flip: true", "proxy: Only images"),
        ("DATA", "DATA, image: {channels: 1, height: 3, width: 3}", "9 values"),
        ("DATA", "DATA, train_rows: 5", "0 for the holdout"),
        ("file: DATA", "name: cifar10, root: nowhere", "cifar10 was not found"),
    ],
)
def test_what_does_not_suit_the_data_is_refused_before_any_training(sweep, tmp_path, right, wrong, cause):
    with pytest.raises(InputError, match=cause):
        sweep(SPEC.replace(right, wrong))
    assert [path.name for path in tmp_path.iterdir()] == ["spec.yaml"]
