"""The release's command goes on in the folder that the release left, and repeats nothing that is finished.

A stored trial or stage holds the seconds that it took, so one that is unchanged was not run again. Commands
without --out must find their folder, which pins the default names.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from safetensors import safe_open
from safetensors.torch import load_file

import extractlab

pytestmark = pytest.mark.usefixtures("ray_cluster")

# Training rounds differently on another machine, and these students are scored on 60 rows or fewer.
STUDENT_TOLERANCE = 0.1
OF_THE_STUDENT = ("student_accuracy", "agreement", "random_agreement")
UNREPEATABLE = ("seconds", "worst_class", "worst_class_agreement")


def read(path):
    return json.loads(Path(path).read_bytes())


def remove(folder, *names):
    for path in (Path(folder, name) for name in names):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def assert_measured_alike(now, then):
    """Two rows of results.csv are of the same trial, with the same numbers but for rounding."""
    for name in then.keys() - UNREPEATABLE:
        tolerance = STUDENT_TOLERANCE if name in OF_THE_STUDENT else 1e-4
        is_text = isinstance(then[name], str)
        expected = then[name] if is_text else pytest.approx(then[name], rel=1e-3, abs=tolerance)
        assert now[name] == expected, (name, then)


def assert_tracked(expected):
    """MLflow holds one run of each of these names, with the release's parameters, metrics, tags and files."""
    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("extractlab").experiment_id])
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    for name, then in expected.items():
        (run,) = (each for each in runs if each.info.run_name == name)
        assert run.info.status == "FINISHED"
        assert run is parent or run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert {key: run.data.params.get(key) for key in then["params"]} == then["params"]
        assert {key: run.data.metrics.get(key) for key in then["metrics"]} == pytest.approx(then["metrics"])
        tags = {key: value for key, value in then["tags"].items() if ".version." not in key}
        tags.pop("extractlab.verdict", None)  # the headline is now the cheapest attack's
        assert {key: run.data.tags.get(key) for key in tags} == tags
        assert run.data.tags.keys() >= then["tags"].keys()
        assert {file.path for file in client.list_artifacts(run.info.run_id)} >= set(then["artifacts"])


@pytest.fixture
def rerun(recorded, released, cli, results, assert_keeps, assert_files_kept, assert_prints):
    """`rerun(name)` runs a finished audit or sweep again, and checks that all its results stay."""

    def run(name):
        run = recorded(f"runs/{name}")
        folder = Path(run["folder"])
        remove(folder, "results.csv", "report.html", "findings.json")
        assert_prints(cli(run["command"]), run["printed"], run["command"])
        now, then = results(folder)
        assert_keeps(now, then, 1e-8)  # an extraction is scored again, and processors round differently
        assert (folder / "report.html").exists()
        assert_files_kept(folder, "trials/*")
        assert_keeps(read(folder / "run.json"), read(released / folder / "run.json"))
        return folder

    return run


def test_a_finished_audit_runs_nothing_and_is_tracked_as_before(
    rerun, recorded, assert_files_kept, monkeypatch
):
    monkeypatch.setenv("EXTRACTLAB_LOG_WEIGHTS", "1")
    folder = rerun("audit")

    assert_files_kept(folder, "extraction/model.safetensors", "extraction/rounds/queries.txt", "bundle/*")
    assert_tracked(recorded("mlflow/audit"))


def test_a_finished_thorough_audit_runs_nothing(rerun, assert_files_kept):
    assert_files_kept(rerun("audit-thorough"), "extraction/**/model.safetensors", "extraction/**/queries.txt")


def test_a_finished_audit_of_pictures_runs_nothing(rerun):
    rerun("audit-pictures")


def test_a_finished_sweep_runs_nothing_and_is_tracked_as_before(
    rerun, recorded, released, assert_keeps, assert_files_kept
):
    folder = rerun("sweep")

    assert_files_kept(folder, "networks/*")
    assert_keeps(read(folder / "diagnosis.json"), read(released / folder / "diagnosis.json"), 1e-3)
    assert_tracked(recorded("mlflow/sweep"))


def test_the_papers_scripts_give_the_same_numbers(recorded, cli, assert_keeps, monkeypatch):
    cli(recorded("runs/sweep")["command"])  # the scripts read it from MLflow

    for script, files in recorded("paper").items():
        monkeypatch.setattr(sys, "argv", [script, "--sweep", "defenses", "--out", "paper"])
        runpy.run_path(str(Path(__file__).parents[2] / "analysis" / script), run_name="__main__")
        for name, then in files.items():
            del then["source"]["sweeps"][0]["run_id"]
            assert_keeps(read(Path("paper", name)), then, 1e-3)


@pytest.mark.parametrize("name", ["sweep-pictures", "sweep-extraction"])
def test_another_finished_sweep_runs_nothing_and_stores_the_same_settings(
    name, rerun, released, assert_keeps
):
    folder = rerun(name)

    now = (folder / "sweep.json").read_text().replace(str(Path.cwd()), "/home/user")
    assert_keeps(json.loads(now), read(released / folder / "sweep.json"))


@pytest.mark.parametrize("name", ["extract", "extract-short"])
def test_a_finished_extraction_sends_no_query(name, recorded, released, cli, assert_keeps, assert_files_kept):
    run = recorded(f"runs/{name}")

    assert cli(run["command"]) == run["printed"]

    assert_files_kept(run["folder"], "model.safetensors", "rounds/queries.txt")
    assert_keeps(read(f"{run['folder']}/result.json"), read(released / run["folder"] / "result.json"))


def test_a_half_finished_audit_runs_only_what_is_missing(recorded, released, results):
    """The folder is as a kill leaves it after eleven students. The Python function takes it over."""
    run = recorded("runs/audit")
    folder = Path(run["folder"])
    remove(folder, "trials/soft_ads-c_26_seed1.json", "extraction", "bundle")
    remove(folder, "findings.json", "results.csv", "report.html")

    report = extractlab.audit("model.safetensors", "rows.csv", target="species", quick=True, workers=0)

    assert (report.report_path, report.results_path) == (folder / "report.html", folder / "results.csv")
    assert report.headline.startswith("A useful copy of this model costs ")
    assert len(report.warnings) == 2 and all(warning in run["printed"] for warning in report.warnings)
    now, then = results(folder)
    (student, old_student), (copy, old_copy) = (
        pair for pair in zip(now, then, strict=True) if pair[0] != pair[1]
    )
    assert_measured_alike(student, old_student)
    assert_measured_alike(copy | {"queries": 0}, old_copy | {"queries": 0})
    assert copy["queries"] < 1.25 * old_copy["queries"]
    assert read(folder / "trials/soft_ads-c_26_seed1.json").keys() >= (
        read(released / folder / "trials/soft_ads-c_26_seed1.json").keys()
    )
    assert (folder / "bundle/manifest.json").exists()


@pytest.mark.parametrize(
    ("name", "trials"),
    [
        (
            "sweep",
            (
                *("hard_ads_20_seed1", "sharpen_ads-c_20_seed0", "denoiser_ads-c_20_seed0"),
                *("smoothing_ads-c_20_queries400_seed0", "soft_ads-c_20_enforcement0.8_seed0"),
                *("soft_noise_0.2_seed0", "soft_none_0_input_step0.5_seed0"),
            ),
        ),
        ("sweep-extraction", ("hard_1500_seed0", "cryptanalytic_1500_True_2_1.5_4_200_seed0")),
    ],
)
def test_a_half_finished_sweep_runs_only_the_missing_trials(name, trials, recorded, released, cli, results):
    run = recorded(f"runs/{name}")
    folder = Path(run["folder"])
    paths = [f"trials/{trial}.json" for trial in trials]
    remove(folder, *paths, "findings.json", "results.csv", "report.html")

    cli(run["command"])

    changed = [(new, old) for new, old in zip(*results(folder), strict=True) if new != old]
    assert len(changed) <= len(trials)
    for new, old in changed:
        assert_measured_alike(new, old)
    for path in paths:
        assert read(folder / path).keys() >= read(released / folder / path).keys()


def test_a_new_sweep_takes_its_networks_from_the_cache(recorded, released, cli, results, assert_files_kept):
    run = recorded("runs/sweep-smoke")
    remove("runs", Path(run["folder"]).name)
    before = {path: path.stat().st_mtime_ns for path in Path("cache").glob("*.safetensors")}

    assert "Smoke test, not a result" in cli(run["command"])

    assert {path: path.stat().st_mtime_ns for path in Path("cache").glob("*.safetensors")} == before
    ((now,), (then,)) = results(run["folder"])
    assert_measured_alike(now, then)


def test_a_killed_extraction_goes_on_from_its_last_round(recorded, cli):
    run = recorded("runs/extract-killed")
    then = run["resumed"]

    cli(run["command"])

    now = read(f"{run['folder']}/result.json")
    assert now.keys() >= then.keys()
    for field in ("format_version", "status", "widths", "slope", "layers", "span_ranks", "random_inputs"):
        assert now[field] == then[field], field
    stages, old_stages = ({stage["name"]: stage for stage in each["stages"]} for each in (now, then))
    assert stages["subspace"] == old_stages["subspace"]
    assert stages["interrupted"]["queries"] == run["sent"] - sum(run["saved"].values())
    assert run["sent"] < now["queries"] == sum(stage["queries"] for stage in now["stages"])
    assert now["queries"] <= 1.05 * then["queries"]
    assert [layer.keys() >= then["alignment"][0].keys() for layer in now["alignment"]] == [True, True]

    with safe_open(f"{run['folder']}/model.safetensors", "pt") as file:
        metadata = file.metadata()
    assert (metadata["producer"], metadata["architecture"]) == ("extractlab", "mlp")
    assert (json.loads(metadata["widths"]), float(metadata["slope"])) == ([8, 6, 6, 3], 0)
    weights = load_file(f"{run['folder']}/model.safetensors")
    assert {key: each.dtype for key, each in weights.items()} == dict.fromkeys(
        load_file("deep.safetensors"), torch.float64
    )


def test_a_larger_budget_still_counts_the_queries_of_a_small_one(recorded, released, cli):
    run = recorded("runs/extract-short")

    cli(run["command"].replace("--max-queries 32000", "--max-queries 1000000"))

    now, then = (read(root / run["folder"] / "result.json") for root in (Path(), released))
    assert (now["status"], now["max_queries"]) == ("exact", 1_000_000)
    assert now["queries"] == sum(stage["queries"] for stage in now["stages"])
    spent = {stage["name"]: stage["queries"] for stage in now["stages"]}
    assert spent["interrupted"] == then["queries"]  # they bought no round to go on from


@pytest.mark.parametrize(
    ("change", "cause"), [("--seed 2", "differs in: seed"), ("--max-queries 1000", "can only grow")]
)
def test_another_run_is_refused_the_folder(change, cause, recorded, cli, assert_files_kept):
    run = recorded("runs/extract")

    assert cause in cli(f"{run['command']} {change} --out {run['folder']}", status=2)

    assert_files_kept(run["folder"], "*.json", "model.safetensors")


def test_a_stored_copy_is_read_as_a_model(recorded):
    copy, rows = f"{recorded('runs/extract')['folder']}/model.safetensors", np.load("rows.npz")

    accuracies = [
        extractlab.check(each, (rows["x"], rows["y"])).accuracy for each in (copy, "model.safetensors")
    ]

    assert accuracies[0] == accuracies[1]
