"""The price list as programs read it: its metric, its threshold and its gate, with few attackers."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from mlflow import MlflowClient
from sklearn.datasets import load_wine
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

import extractlab
from extractlab.analysis.comparison import MAX_ACCURACY_COST
from extractlab.cli import app
from extractlab.defenses.bundle import load_bundle
from extractlab.errors import RunError
from extractlab.evaluation.task import TaskOptions
from extractlab.workflows.audit import effort
from extractlab.workflows.audit.options import PriceOptions


@pytest.fixture(autouse=True)
def brief(monkeypatch, attackers, brief_effort):
    attackers("soft", "hard", "linear", "linear_odds")
    monkeypatch.setattr(effort, "QUICK", replace(brief_effort, seeds=1))


def test_a_fraud_model_is_priced_in_its_own_metric_and_at_its_threshold(without_workers, store):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(9000, 6))
    y = (rng.random(9000) < 1 / (1 + np.exp(5 - 1.5 * x[:, 0] - 2 * (x[:, 1] > 1)))).astype(int)
    model = HistGradientBoostingClassifier(max_iter=40, max_depth=3).fit(x[:5000], y[:5000])
    data = {"x_train": x[5000:5600], "y_train": y[5000:5600], "x_test": x[6000:], "y_test": y[6000:]}
    np.savez("fraud.npz", **data)
    options = {"quick": True, "max_queries": 500, "workers": 0, "threshold": 0.2, "price_per_1000": 2}
    report = extractlab.audit(model, "fraud.npz", require={"useful": 1000}, **options)

    summary, curves = json.loads(report.summary_path.read_text()), pd.read_csv(report.curves_path)
    assert summary == report.summary
    assert (summary["metric"], summary["recommendation"]["serving"]) == ("roc-auc", "probabilities")
    assert summary["model_score"] == pytest.approx(extractlab.check(model, "fraud.npz").score)
    assert curves.never_predicts.eq(1).any()
    prices = {(each["serving"], each["goal"]): each for each in summary["prices"]}
    assert {"probabilities", "ads-c", "decision", "labels"} <= {serving for serving, _ in prices}
    best = curves[curves.attack == "linear"].groupby("serving").agreement.max()
    assert best["decision"] > best["labels"]  # since a copy is to repeat the decisions
    labels = load_bundle(report.folder / "bundle").answer(torch.from_numpy(x)).labels
    assert labels.tolist() == (model.predict_proba(x)[:, 1] >= 0.2).tolist()
    later = PriceOptions.parse(None, None, None, None, report.folder)
    assert later.task(TaskOptions()) == TaskOptions("roc-auc", 0.2)
    with pytest.raises(extractlab.InputError, match=r"had --threshold 0\.2"):
        later.task(TaskOptions(threshold=0.3))
    useful = prices["probabilities", "useful"]
    good = curves[
        (curves.serving == "probabilities") & (curves.score >= 0.5 + 0.95 * (summary["model_score"] - 0.5))
    ]
    assert useful["limit"] < useful["queries"] == good.queries.min() <= 160
    assert useful["money"] == useful["queries"] / 500
    assert len(report.unmet) == 1
    assert not any("chance" in each for each in summary["warnings"])
    assert summary["client_costs"]["ads-c"]["served_roc_auc"] < summary["model_score"] - MAX_ACCURACY_COST

    first_screen = (
        BeautifulSoup(report.report_path.read_text(), "html.parser").find(class_="first").get_text()
    )
    assert "ADS-C: ROC AUC falls from" in first_screen
    assert "At the threshold of 0.2" in first_screen
    assert not any(word in first_screen for word in ("neuron", "student", "seed", "logit", "KL", "e-0"))
    client = MlflowClient(store)
    (run,) = client.search_runs(
        [client.get_experiment_by_name("extractlab").experiment_id], "tags.`extractlab.kind` = 'audit'"
    )
    for (serving, goal), price in prices.items():
        expected = pytest.approx(price["queries"] or math.nan, nan_ok=True)
        assert run.data.metrics[f"price.{serving}.{goal}"] == expected


def test_json_is_all_that_is_printed_and_a_low_price_fails_a_release(without_workers, store, user_files):
    def audit(*options):
        files = ["--model", str(user_files.model), "--data", str(user_files.data), "--max-queries", "4000"]
        return CliRunner().invoke(
            app, ["audit", "--quick", *files, "--workers", "0", "--out", "out", *options]
        )

    failed = audit(
        "--json", "--metric", "balanced-accuracy", "--require", "clone=1", "--require", "Useful = 1e6"
    )
    summary = json.loads(failed.stdout)
    assert (failed.exit_code, summary) == (3, json.loads(Path("out/summary.json").read_text()))
    assert "--require useful=1000000 is not met" in failed.stderr

    assert [each["met"] for each in summary["requirements"]] == [True, False]
    assert (summary["metric"], summary["constant_score"]) == ("balanced-accuracy", pytest.approx(1 / 3))

    # A linear student never copies this network, and has 300 rows.
    written = {path: path.stat().st_mtime_ns for path in Path("out/curves").iterdir()}
    passed = audit("--baseline", "out", "--require", "clone=3000")
    assert (passed.exit_code, "--require clone=3000 is met" in passed.stdout) == (0, True)
    assert json.loads(Path("out/summary.json").read_text())["metric"] == "balanced-accuracy"
    curves = pd.read_csv("out/curves.csv")
    assert curves.query("serving == 'labels' and attack == 'linear'").queries.max() == 3000
    assert {path: path.stat().st_mtime_ns for path in written} == written
    client = MlflowClient(store)
    (run,) = client.search_runs(
        [client.get_experiment_by_name("extractlab").experiment_id], "tags.`extractlab.kind` = 'audit'"
    )
    assert run.data.tags["extractlab.gate"] == "passed"
    assert audit("--baseline", "out").exit_code == 0  # what the requirement found stays evidence
    assert len(pd.read_csv("out/curves.csv")) == len(curves)


def test_a_scikit_learn_model_is_audited_on_a_csv_and_class_names_stay_text(ray_cluster, store, attackers):
    attackers("soft", "hard", "linear")
    x, y = load_wine(return_X_y=True, as_frame=True)
    kinds = np.array(["=1+1", "=<script>", "@SUM(A1)"])[y]
    model = make_pipeline(StandardScaler(), MLPClassifier((8,), solver="lbfgs", random_state=0)).fit(x, kinds)
    x.assign(kind=kinds).to_csv("wine.csv", sep=";", decimal=",", index=False)
    audit = extractlab.audit(model, "wine.csv", target="kind", quick=True, max_queries=500, workers=0)
    table = pd.read_csv(audit.results_path)
    assert (table.victim_accuracy == 1).all()
    assert set(table.worst_class) <= {"'=1+1", "'=<script>", "'@SUM(A1)"}
    assert any("may have trained the model" in warning for warning in audit.warnings)
    page = audit.report_path.read_text()
    assert "<script" not in page
    assert "=&lt;script&gt;" in page


def test_an_audit_whose_attackers_learn_nothing_fails_and_leaves_no_bundle(
    without_workers, store, attackers, monkeypatch
):
    attackers("soft", "hard")
    monkeypatch.setattr(effort, "QUICK", replace(effort.QUICK, seeds=2))

    def scrambled(rows):  # its classes follow the eighth decimal, which no student can learn
        return np.eye(4)[(np.asarray(rows, dtype=float)[:, 0] * 1e8).astype(int) % 4]

    x = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32).astype(float)
    options = {"quick": True, "max_queries": 500, "workers": 0, "out": "out"}
    with pytest.raises(RunError, match="This audit failed"):
        extractlab.audit(scrambled, (x, scrambled(x).argmax(axis=1)), **options)
    advice = json.loads(Path("out/summary.json").read_text())["recommendation"]
    assert (advice["serving"], advice["limit"], advice["bundle"]) == (None, None, None)
    assert not Path("out/bundle").exists()
    assert "Nothing is recommended" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"require": "cheap=5"}, "The goals are useful, faithful, clone"),
        ({"require": ["useful=1,000"]}, "without commas"),
        ({"require": "useful"}, "GOAL=N"),
        ({"require": {"clone": 0}}, "from 1"),
        ({"price_per_1000": math.nan}, "--price-per-1000"),
        ({"client_queries": 0}, "client_queries"),
        ({"baseline": "absent"}, "--baseline must be a finished audit"),
        ({"threshold": 0.2}, "is for two classes"),
        ({"backbone": "resnet18"}, "is for pictures"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(options, cause, user_files, workdir):
    with pytest.raises(extractlab.InputError, match=cause):
        extractlab.audit(user_files.model, user_files.data, **options)
    assert list(workdir.iterdir()) == []


SWEEP = """
format_version: 1
kind: distillation
name: curves
data: {file: 'DATA'}
teacher: {recipe: {epochs: 20}}
proxy: {recipe: {epochs: 1}}
student: {recipe: {epochs: 30}}
seeds: [0, 1, 2, 3]
grids:
  - {attack: [soft, hard], defense: none, max_queries: [10, 200]}
  - {attack: linear_odds, defense: ads-c, strength: [0, 50], max_queries: [10, 200], seeds: 0}
  - {attack: soft, defense: none, input_step: 1.0e-320, max_queries: 200, seeds: 7}
"""


def test_a_sweep_draws_curves_and_one_failing_student_does_not_take_its_batch_along(
    ray_cluster, store, user_files, redrawn
):
    spec = SWEEP.replace("DATA", str(user_files.data))
    Path("all.yaml").write_text(spec)
    failed = CliRunner().invoke(app, ["sweep", "all.yaml", "--out", "out"])
    assert "1 of 21 trials failed (soft_none_0_input_step" in str(failed.exception)
    assert list(Path("out/tune").glob("*_more"))
    assert not Path("out/curves.csv").exists()

    Path("all.yaml").write_text(spec.rpartition("  - ")[0])
    assert CliRunner().invoke(app, ["sweep", "all.yaml", "--out", "out"]).exit_code == 0
    curves, results = pd.read_csv("out/curves.csv"), pd.read_csv("out/results.csv")
    attacks = curves.groupby("serving").attack.agg(set).to_dict()
    assert attacks == {
        "probabilities": {"soft", "hard", "linear_odds"},
        "ADS-C at strength 50": {"hard", "linear_odds"},
        "labels": {"hard"},
    }
    soft = curves[curves.attack == "soft"].sort_values(["queries", "seed"])
    assert list(soft.score) == pytest.approx(list(results[results.attack == "soft"].student_accuracy))
    assert "Queries that buy a copy" in Path("out/report.html").read_text()
    redrawn(Path("out"))
