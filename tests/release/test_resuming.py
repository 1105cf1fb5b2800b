"""The release's command goes on in the folder that the release left. Each way to resume is tested once.

A command without --out must find its folder, so these tests also hold the default names.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import extractlab

pytestmark = pytest.mark.usefixtures("without_workers")


def read(path):
    return json.loads(Path(path).read_bytes())


def remove(folder, *names):
    for name in names:
        Path(folder, name).unlink()


def test_an_audit_takes_over_its_folder_and_keeps_the_copy(
    stored_run, attackers, brief_effort, assert_same_trials, assert_files_kept
):
    attackers("soft", "hard")
    _, folder = stored_run("audit")
    remove(folder, "trials/soft_ads-c_26_seed1.json", "findings.json", "results.csv")

    report = extractlab.audit("model.safetensors", "rows.csv", target="species", quick=True, workers=0)

    assert (report.report_path, report.results_path) == (folder / "report.html", folder / "results.csv")
    assert report.headline and report.summary["prices"]
    assert_same_trials(folder)
    assert_files_kept(folder, "extraction/model.safetensors")


def test_a_sweep_runs_only_its_missing_trial(stored_run, cli, results, assert_same_trials, assert_files_kept):
    command, folder = stored_run("sweep")
    remove(folder, "trials/hard_ads_20_seed1.json", "findings.json", "results.csv")

    cli(command)

    assert_same_trials(folder)
    rerun = [now for now, then in zip(*results(folder), strict=True) if now["seconds"] != then["seconds"]]
    assert [(row["attack"], row["defense"], row["seed"]) for row in rerun] == [("hard", "ads", 1)]
    assert_files_kept(folder, "networks/*")


def test_a_finished_extraction_sweep_runs_nothing(stored_run, cli, results):
    command, folder = stored_run("sweep-extraction")
    remove(folder, "findings.json", "results.csv")

    cli(command)

    now, then = results(folder)
    assert now == then


def test_a_new_sweep_takes_its_networks_from_the_cache(recorded, cli):
    run, cached = recorded("runs/sweep-smoke"), {path.read_bytes() for path in Path("cache").iterdir()}

    cli(run["command"])

    assert {path.read_bytes() for path in Path("cache").glob("*.safetensors")} == cached
    assert {path.read_bytes() for path in Path(run["folder"], "networks").iterdir()} == cached


def test_a_finished_extraction_sends_no_query_and_its_copy_is_a_model(
    stored_run, released, cli, assert_files_kept
):
    command, folder = stored_run("extract")

    cli(command)

    assert_files_kept(folder, "model.safetensors", "rounds/queries.txt")
    now, then = (read(root / folder / "result.json") for root in (Path(), released))
    assert now.keys() >= then.keys()
    assert (now["status"], now["queries"]) == (then["status"], then["queries"])
    rows = np.load("rows.npz")
    copy, model = (
        extractlab.check(each, (rows["x"], rows["y"]))
        for each in (folder / "model.safetensors", "model.safetensors")
    )
    assert copy.accuracy == model.accuracy


def test_a_killed_extraction_goes_on_from_its_last_round(stored_run, recorded, cli):
    (command, folder), run = stored_run("extract-killed"), recorded("runs/extract-killed")

    cli(command)

    now = read(folder / "result.json")
    assert (now["status"], now["widths"]) == ("exact", [6, 6])
    stages = {stage["name"]: stage["queries"] for stage in now["stages"]}
    assert stages["interrupted"] == run["sent"] - sum(run["saved"].values())
    assert run["sent"] < now["queries"] == sum(stages.values())
    with safe_open(folder / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    assert (metadata["producer"], metadata["architecture"]) == ("extractlab", "mlp")
    assert (json.loads(metadata["widths"]), float(metadata["slope"])) == ([8, 6, 6, 3], 0)
