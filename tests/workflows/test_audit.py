"""Small audits on real Ray and MLflow."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import ray
from mlflow import MlflowClient
from sklearn.datasets import load_wine
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

import extractlab
from extractlab.attacks.registry import ATTACKS
from extractlab.cli import app
from extractlab.defenses.bundle import load_bundle
from extractlab.models.training import Recipe
from extractlab.progress import Progress
from extractlab.workflows.arguments import AttackOptions
from extractlab.workflows.audit import local, plan
from extractlab.workflows.audit.local import audit_sources
from extractlab.workflows.audit.options import PriceOptions
from extractlab.workflows.opening import Sources
from extractlab.workflows.subject import Networks

BRIEF = replace(plan.QUICK, networks=Networks(recipe=Recipe(epochs=40)))
DYING_DRIVER = f"""
import os, signal
from extractlab import cli
from extractlab.evaluation import trials
from extractlab.models.training import Recipe
from extractlab.workflows.audit import plan
from extractlab.workflows.audit.effort import Effort, Networks

def write_and_die(result, columns, path, write=trials.write_result):
    write(result, columns, path)
    if len(list(path.parent.glob("*.json"))) == 8:
        os.kill(os.getpid(), signal.SIGKILL)

plan.QUICK, trials.write_result = {BRIEF!r}, write_and_die
cli.main()
"""


@pytest.fixture(scope="module")
def audited(ray_cluster, user_files, new_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    uri = new_store(folder / "mlflow.db")

    def run(out, *options, uri=uri):
        files = ["--model", str(user_files.model), "--data", str(user_files.data)]
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setenv("MLFLOW_TRACKING_URI", uri)
            patch.setattr(plan, "QUICK", BRIEF)
            result = CliRunner().invoke(
                app, ["audit", "--quick", *files, "--out", out, *options], catch_exceptions=False
            )
        assert result.exit_code == 0
        return result.stdout

    printed = run("first")
    table = pd.read_csv(folder / "first/results.csv")
    return SimpleNamespace(folder=folder, run=run, printed=printed, table=table, client=MlflowClient(uri))


def tracked(client):
    return client.search_runs([client.get_experiment_by_name("extractlab").experiment_id])


def test_the_results_cover_the_grid_and_the_extraction(audited):
    assert Counter(zip(audited.table.attack, audited.table.defense, strict=True)) == {
        **{(attack, defense): 2 for attack in ("soft", "hard") for defense in ("none", "ads", "ads-c")},
        ("cryptanalytic", "none"): 1,
    }
    *students, extraction = audited.table.itertuples()
    assert {student.queries for student in students} == {300}
    assert extraction.random_agreement >= 0.9999


def test_ads_c_changes_no_label_and_plain_ads_does(audited):
    by_defense = audited.table.set_index("defense")
    assert (by_defense.labels_changed["ads-c"] == 0).all()
    assert (by_defense.served_accuracy["ads-c"] == by_defense.victim_accuracy["ads-c"]).all()
    assert (by_defense.labels_changed["ads"] > 0).all()


def test_the_verdict_is_printed_with_the_paths(audited):
    words = " ".join(audited.printed.split())
    assert f"{audited.table.queries.iloc[-1]:,} queries" in words
    assert words.endswith("Report: first/report.html Results: first/results.csv")
    assert "first/bundle" in words
    assert load_bundle(audited.folder / "first/bundle").victim.input_dim == 8
    page = (audited.folder / "first/report.html").read_text()
    assert "&lt;img src=x&gt;.safetensors" in page
    assert "evaluated in float64" in page
    assert "Row error" in page
    assert "share of 30,000 boundary points on its rarer side" in page


def test_the_guard_is_priced_against_the_extraction_and_stored_in_the_bundle(audited):
    summary = json.loads((audited.folder / "first/summary.json").read_text())
    prices = {each["serving"]: each for each in summary["prices"] if each["goal"] == "clone"}
    plain, guarded = prices["labels"], prices[summary["recommendation"]["serving"]]
    assert plain["attack"] == guarded["attack"] == "cryptanalytic"
    assert guarded["queries"] > 100 * plain["queries"] and guarded["keys"] > 10
    assert load_bundle(audited.folder / "first/bundle").guard.unit > 0
    command = "extractlab serve first/bundle --keys keys.txt"
    assert f"\n    {command}\n" in audited.printed
    assert f"\n{command}</pre>" in (audited.folder / "first/report.html").read_text()


def test_the_report_is_drawn_again_from_the_folder_alone(audited, redrawn):
    assert audited.printed.startswith(redrawn(audited.folder / "first").partition("Report:")[0])


def test_each_row_is_one_finished_child_run(audited):
    runs = tracked(audited.client)
    (parent,) = (run for run in runs if run.data.tags["extractlab.kind"] == "audit")
    trials = [run for run in runs if run.data.tags["extractlab.kind"] == "trial"]
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert {run.data.tags["mlflow.parentRunId"] for run in trials} == {parent.info.run_id}
    assert sorted(
        (
            run.data.params["attack"],
            run.data.params["defense"],
            round(run.data.metrics["student_accuracy"], 9),
        )
        for run in trials
    ) == sorted(
        audited.table[["attack", "defense", "student_accuracy"]].round(9).itertuples(index=False, name=None)
    )
    assert all(audited.client.list_artifacts(run.info.run_id) for run in trials)
    assert {each.path for each in audited.client.list_artifacts(parent.info.run_id)} == {
        "report.html",
        "results.csv",
        "curves.csv",
        "summary.json",
    }


def test_a_killed_audit_repeats_only_what_is_missing_and_gets_the_same_numbers(
    audited, user_files, new_store
):
    uri, trials = new_store(audited.folder / "killed.db"), audited.folder / "resumed/trials"
    files = ["--model", user_files.model, "--data", user_files.data]
    driver = subprocess.run(
        [sys.executable, "-c", DYING_DRIVER, "audit", "--quick", *files, "--out", "resumed"],
        cwd=audited.folder,
        env={**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address, "MLFLOW_TRACKING_URI": uri},
    )
    written = {path: path.stat().st_mtime_ns for path in trials.glob("*.json")}
    assert (driver.returncode, len(written)) == (-signal.SIGKILL, 8)
    audited.run("resumed", "--workers", "0", uri=uri)
    assert {path: path.stat().st_mtime_ns for path in written} == written
    again = pd.read_csv(audited.folder / "resumed/results.csv")
    pd.testing.assert_frame_equal(
        again.drop(columns="seconds"), audited.table.drop(columns="seconds"), check_exact=True
    )
    assert (audited.folder / "resumed/curves.csv").read_text() == (
        audited.folder / "first/curves.csv"
    ).read_text()
    kinds = Counter((run.data.tags["extractlab.kind"], run.info.status) for run in tracked(MlflowClient(uri)))
    del kinds["superseded", "KILLED"]
    assert kinds == {("audit", "FINISHED"): 1, ("trial", "FINISHED"): len(again)}


def test_too_many_workers_are_refused_before_any_trial(audited, store):
    with pytest.raises(extractlab.InputError, match="can never run here"):
        audited.run("crowded", "--workers", "99999", uri=store)
    assert not (audited.folder / "crowded/trials").exists()


def test_a_thorough_audit_ranks_every_defense_and_attacks_moved_boundaries(
    ray_cluster, user_files, store, tmp_path, monkeypatch
):
    effort = replace(
        plan.THOROUGH,
        seeds=1,
        quantiles=(),
        networks=Networks(recipe=Recipe(epochs=5)),
    )
    monkeypatch.setattr(
        local, "students", lambda adaptive: [ATTACKS[name]() for name in ("soft", "hard", "smoothing")]
    )
    audit = audit_sources(
        Sources(user_files.model, user_files.data),
        tmp_path / "out",
        effort,
        AttackOptions(0, 3000, 0),
        PriceOptions(),
        Progress(),
    )
    table = pd.read_csv(audit.results_path).fillna({"variant": ""})
    rivals = {"rounding", "top-k", "noise", "reverse-sigmoid", "mad", "modelguard-w"}
    assert set(table.defense) == {"none", "ads", "ads-c", *rivals}
    assert (table.queries <= table.max_queries).all()
    assert table.served_kl.between(0, 1e6).all()
    copies = table[table.attack == "cryptanalytic"]
    assert [variant.partition("=")[0] for variant in copies.variant] == ["", "min_strength", "input_step"]
    # A line for each setting, and the heading. Top-1 stands as labels only.
    (ranking,) = (part.splitlines() for part in audit.in_brief if part.startswith("Rank"))
    assert len(ranking) == len(table.groupby(["defense", "strength", "variant"])) + 1
    page = audit.report_path.read_text()
    assert page.count("moves the boundary") == 2
    assert "ModelGuard-W with ε = 1" in page


def test_a_scikit_learn_model_is_audited_on_a_csv_and_class_names_stay_text(ray_cluster, store, monkeypatch):
    monkeypatch.setattr(plan, "QUICK", BRIEF)
    x, y = load_wine(return_X_y=True, as_frame=True)
    kinds = np.array(["=1+1", "=<script>", "@SUM(A1)"])[y]
    model = make_pipeline(StandardScaler(), MLPClassifier((8,), solver="lbfgs", random_state=0)).fit(x, kinds)
    x.assign(kind=kinds).to_csv("wine.csv", sep=";", decimal=",", index=False)
    audit = extractlab.audit(model, "wine.csv", target="kind", quick=True, max_queries=3000, workers=0)
    table = pd.read_csv(audit.results_path)
    assert (table.victim_accuracy == 1).all()
    assert set(table.worst_class) <= {"'=1+1", "'=<script>", "'@SUM(A1)"}
    assert any("may have trained the model" in warning for warning in audit.warnings)
    page = audit.report_path.read_text()
    assert "<script" not in page
    assert "=&lt;script&gt;" in page
