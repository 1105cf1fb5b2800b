import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock, Mock

import numpy as np
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient
from typer.testing import CliRunner

import extractlab
from extractlab.analysis.report import REPORTED
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.attacks.interface import PAYS_AGAIN
from extractlab.attacks.registry import ATTACKS
from extractlab.cli import app
from extractlab.defenses.registry import make_defense
from extractlab.errors import InputError, RunError
from extractlab.evaluation.copy_record import saved_copy
from extractlab.models.storage.networks import load_network
from extractlab.models.training import Recipe
from extractlab.rows.numbers import NUMBERS
from extractlab.targets.endpoint import http
from extractlab.targets.endpoint.target import EndpointTarget
from extractlab.targets.offers import Client, Offer
from extractlab.workflows.audit import effort, endpoint

KEY = "s3cret-key"
FRESH = np.random.default_rng(5).normal(size=(20_000, 8))


@pytest.fixture(autouse=True)
def surroundings(store, monkeypatch):
    monkeypatch.setenv("EXTRACTLAB_API_KEY", KEY)
    monkeypatch.setattr(http, "BACKOFF", (0.0,) * 3)
    monkeypatch.setattr(Recipe, "for_rows", partial(Recipe.for_rows, min_steps=200, min_epochs=4))


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    assert KEY not in result.output
    return result.output


def extract(server, budget, *options):
    run("extract", "--url", server.url, "--max-queries", budget, "--out", "copy", *options)
    result = json.loads(Path("copy/result.json").read_text())
    assert result["queries"] == sum(stage["queries"] for stage in result["stages"]) <= budget
    return result


def true_agreement(server):
    copied = load_network(Path("copy/model.safetensors"))(torch.from_numpy(FRESH)).argmax(dim=1)
    return (copied.numpy() == server.label(FRESH)).mean()


def test_a_spent_key_ends_with_the_best_copy_so_far_and_a_larger_one_finishes_it(mock_server, monkeypatch):
    monkeypatch.setitem(
        vars(CryptanalysisSettings.rounds), "most_walkers", 16
    )  # so that each of two workers has a task
    server = mock_server(key=KEY, budget=0)
    with pytest.raises(RunError, match="Nothing was answered"):
        extract(server, 2_000_000)
    for server.budget in (3000, 40_000):  # before the attack, and in the middle of a walk
        result = extract(server, 2_000_000, "--workers", 2)
        assert (result["status"], result["cut_short"]) == ("approximate", True)
        assert "budget ran out" in result["reason"]
        assert server.budget - 2048 < result["queries"] == server.answered
        assert result["agreement"] == result["random_inputs"]["rate"]
        assert 0.9 < true_agreement(server) == pytest.approx(result["agreement"], abs=0.02)

    server.budget, server.faults, refused = (
        np.inf,
        {server.requests + 50: 500},
        server.received - server.answered,
    )
    result = extract(server, 2_000_000, "--workers", 2)
    assert result["queries"] == server.received - refused > server.answered
    assert (result["cut_short"], result["alignment"], result["victim_precision"]) == (False, [], None)
    assert true_agreement(server) >= 0.9999
    stages = {stage["name"]: stage["queries"] for stage in result["stages"]}
    record = saved_copy(Path("copy")).record
    assert record.overhead == stages["scoring"] + stages["resuming"] > 0
    assert record.lost == stages.get("interrupted", 0) + stages["failed requests"] > 0
    for path in Path().rglob("*"):
        assert path.is_dir() or KEY.encode() not in path.read_bytes()


def test_failures_and_resuming_never_pass_the_budget(mock_server, user_files):
    server = mock_server(faults=dict.fromkeys(range(0, 999, 3), 503))
    for budget in (1, 900):
        result = extract(server, budget, "--data", user_files.data)
        assert result["queries"] == server.received
    assert result["held_out"]["rows"] == result["random_inputs"]["rows"] == 45


def test_a_folder_follows_its_model_to_another_url_and_refuses_a_changed_one(mock_server):
    first, second = mock_server(budget=300), mock_server(budget=200)
    extract(first, 100_000)
    assert extract(second, 100_000)["queries"] == first.answered + second.answered
    second.weights[-1][0] += 0.05
    second.budget, before = np.inf, Path("copy/result.json").read_bytes()
    with pytest.raises(InputError, match="has changed"):
        extract(second, 100_000)
    assert Path("copy/result.json").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("extract", "--model, or its endpoint"),
        ("extract --url URL", "needs --max-queries"),
        ("audit --url URL", "needs --max-queries"),
        ("audit --url URL --max-queries 500", "--data"),
        ("audit --url URL --max-queries 500 --data digits", "takes 8 features"),
        ("extract --url URL --max-queries 5 --model m.pt", "without --model"),
        ("extract --url URL --max-queries 5 --rate-limit nan", "--rate-limit"),
        ("extract --model m.pt --rate-limit 5", "Give both"),
    ],
)
def test_wrong_options_cost_no_query_and_write_nothing(mock_server, options, cause):
    server = mock_server()
    with pytest.raises(InputError, match=cause):
        run(*options.replace("URL", server.url).split())
    assert not server.requests
    assert list(Path().iterdir()) == [Path("mlflow.db")]


def test_an_audit_pays_for_shared_rows_once_and_invents_nothing(
    mock_server, user_files, store, attackers, brief_students, monkeypatch
):
    attackers("soft", "hard", "sharpen", "smoothing", "denoiser")
    monkeypatch.setattr(effort, "STANDARD", replace(effort.STANDARD, seeds=2))
    server = mock_server(outputs={"scores": "logits"})
    arguments = (
        "audit",
        "--url",
        server.url,
        "--data",
        user_files.data,
        "--max-queries",
        3000,
        "--out",
        "audit",
    )
    run(*arguments)
    table, sent = pd.read_csv("audit/results.csv"), json.loads(Path("audit/queries.json").read_text())
    assert sent["queries"] == server.received <= 3000
    assert (sent["purposes"]["training rows"], sent["purposes"]["smoothing"]) == (300 + 75, 2 * 150)
    used = table.groupby("attack").queries.agg(list).to_dict()
    assert used.pop("cryptanalytic") == [sent["purposes"]["label-only attack"] + 375]
    assert used == {"soft": [300] * 2, "hard": [300] * 2, "sharpen": [300] * 2, "smoothing": [450] * 2}
    assert table[["defense", "strength", "victim_accuracy", "served_kl"]].isna().all(axis=None)
    assert (table.agreement > 0.8).all()
    assert set(table.worst_class) <= {"'=ant", "<script>bee", "cat"}
    page = Path("audit/report.html").read_text()
    assert "<script>" not in page
    assert "may have trained the model" in page
    assert f"{ATTACKS['smoothing'].title}, since {PAYS_AGAIN}" in page

    run(*arguments, "--held-out")
    assert server.received <= 3000
    assert "may have trained the model" not in Path("audit/report.html").read_text()
    pd.testing.assert_frame_equal(pd.read_csv("audit/results.csv"), table)
    client = MlflowClient(store)
    experiments = [client.get_experiment_by_name("extractlab").experiment_id]
    (parent,) = client.search_runs(experiments, f"tags.`extractlab.url` = '{server.url}/v2/models/m'")
    trials = f"tags.`extractlab.kind` = 'trial' and tags.`mlflow.parentRunId` = '{parent.info.run_id}'"
    assert len(client.search_runs(experiments, trials)) == len(table)

    run(*(3100 if word == 3000 else word for word in arguments))  # too few more to smooth again
    assert list(pd.read_csv("audit/results.csv").attack) == list(table.attack)


def test_an_audit_of_a_labels_only_endpoint_that_refuses_random_inputs_says_what_it_left_out(
    mock_server, user_files, attackers
):
    attackers("soft", "hard", "boundary")
    largest = np.abs(user_files.x).max()
    server = mock_server(outputs={"label": "label"}, metadata={"parameters": {}}, largest_value=largest)
    audit = extractlab.audit(url=server.url, data=(user_files.x, user_files.y), max_queries=10**6, quick=True)
    table = pd.read_csv(audit.results_path)
    assert list(table.attack) == ["hard"] * 2
    assert table.calibration_error.isna().all()
    assert {each["serving"] for each in audit.summary["prices"]} == {"labels"}
    assert audit.summary["prices_without_data"] == []
    not_tested = audit.summary["not_tested"]
    assert any(each.startswith(ATTACKS["cryptanalytic"].title) and "refuses" in each for each in not_tested)


def test_an_endpoint_is_priced_from_shared_answers_and_its_own_queries_are_counted(
    mock_server, user_files, brief_students, monkeypatch
):
    server = mock_server(outputs={"scores": "logits"})
    arguments = {"url": server.url, "data": user_files.data, "max_queries": 4000, "quick": True, "out": "out"}
    summary = extractlab.audit(**arguments).summary
    curves, sent = pd.read_csv("out/curves.csv"), json.loads(Path("out/queries.json").read_text())
    assert sent["queries"] == server.received <= 4000
    for_numbers = {
        name for name, kind in ATTACKS.items() if kind.suits(NUMBERS) and Offer.BACKBONE not in kind.needs
    }
    excuses = {"sharpen": "undo a defense", "smoothing": "undo a defense", "denoiser": "undo a defense"}
    excuses["tree_rules"] = "allows it under 4,096 queries"
    # No fit has to pad its queries for a goal here, so the wary ones have nothing to lower.
    assert not any(each["keys"] for each in summary["prices"])
    assert for_numbers - set(curves.attack) == {*excuses, "fitting_wary", "fitting_labels_wary"}
    assert all(any(excuse in each for each in summary["not_tested"]) for excuse in excuses.values())
    assert "Marks, since pricing them takes --max-queries 16667 or more." in summary["not_tested"]
    assert 0 < sent["purposes"]["guard and gateway"] <= 800
    guarded = f"{summary['recommendation']['serving'].removesuffix('+guard')}+guard"
    curves = curves[curves.serving != guarded]  # those repeat other curves, with padding
    own = curves[curves.attack == "boundary"].groupby(["attacker_has", "seed"]).queries.max()
    # With data, some of its questions are its own rows, which the students have paid for.
    assert 0 < own["nothing"].sum() < sent["purposes"]["boundary"] <= own.sum()
    fitted = curves[curves.attack == "fitting"].groupby("serving").queries.max()
    assert list(fitted.index) == ["ads-c", "ads-clipped", "coarse", "probabilities"]
    assert fitted.max() < sent["purposes"]["fitting"] < fitted.sum() <= 800  # all start with the same rows
    best = curves[curves.attack == "linear_odds"].groupby(["attacker_has", "serving"]).agreement.max()
    assert best["data", "ads-c"] < best["data", "probabilities"]
    assert best["nothing", "probabilities"] > 0.85
    assert {each["serving"] for each in summary["prices"]} == {*fitted.index, "labels", guarded}
    monkeypatch.setattr(ATTACKS["boundary"], "version", ATTACKS["boundary"].version + 1)
    stored = set(Path("out/curves").iterdir())
    assert extractlab.audit(**arguments).summary["prices"] == summary["prices"]
    assert {path.name.partition("_")[0] for path in set(Path("out/curves").iterdir()) - stored} == {
        "boundary"
    }
    assert server.received <= 4000


def test_a_required_price_is_tested_on_the_endpoint_as_it_is_and_a_cut_run_never_passes(
    mock_server, attackers, brief_effort
):
    """Its model is linear, so a few probabilities give it away, and only many labels do."""
    attackers("hard", "linear", "linear_odds")
    server, x = mock_server(), FRESH[:1600]
    server.weights = [np.eye(3, 8), np.zeros(3)]
    arguments = {"url": server.url, "data": (x, server.label(x)), "quick": True, "workers": 0, "out": "out"}

    report = extractlab.audit(**arguments, max_queries=5000, require={"faithful": 100, "useful": 2})
    assert report.summary["recommendation"]["serving"] != "probabilities"
    (unmet,), (met,) = report.unmet, report.met
    assert "faithful=100 is not met: against the endpoint as it is, an attack made" in unmet
    assert "useful=2 is met" in met

    finished = {name: Path("out", name).read_bytes() for name in REPORTED}
    server.budget = server.answered + 200
    report = extractlab.audit(**arguments, max_queries=9000, require={"useful": 2})
    assert "The audit was cut short" in report.unmet[0]
    assert report.summary_path == Path("out/unfinished/summary.json")
    assert {name: Path("out", name).read_bytes() for name in REPORTED} == finished


def test_probabilities_are_fitted_through_a_spent_key_and_labels_alone_are_refused(mock_server):
    server = mock_server(key=KEY, budget=500)
    result = extract(server, 1200, "--reads", "probabilities")
    assert (result["cut_short"], result["queries"]) == (True, server.answered)
    server.budget = np.inf
    result = extract(server, 1200, "--reads", "probabilities")
    assert (result["cut_short"], result["queries"]) == (False, server.answered)
    assert true_agreement(server) > 0.99

    labels_only = mock_server(key=KEY, outputs={"label": "label"})
    with pytest.raises(InputError, match="serves only labels"):
        run("extract", "--url", labels_only.url, "--max-queries", 100, "--reads", "probabilities")


def test_weights_are_fitted_even_if_no_spare_row_has_scores(
    mock_server, user_files, attackers, brief_effort, monkeypatch
):
    attackers("hard", "fitting")
    monkeypatch.setattr(endpoint, "SPARE_SHARE", 0)
    extractlab.audit(url=mock_server().url, data=user_files.data, max_queries=2000, quick=True, out="out")
    assert "fitting" in set(pd.read_csv("out/curves.csv").attack)


def test_a_label_attack_gets_the_labels_that_a_tried_defense_would_serve():
    x, defense = FRESH[:200, :3], make_defense("noise", 1)
    served = torch.from_numpy(x).softmax(dim=1)
    session = Mock()
    session.endpoint.budget.counts, session.samples.pool = (
        {},
        MagicMock(scores=served, __len__=lambda _: len(x)),
    )
    session.receipts.scores.return_value, session.receipts.labels.return_value = served, served.argmax(dim=1)
    target = EndpointTarget(session, held_out=None).behind(defense)
    with (
        target.oracle(Client("hard")) as labels,
        target.oracle(Client("soft", (Offer.PROBABILITIES,))) as scores,
    ):
        seen = labels.labels(torch.from_numpy(x)).numpy()
        assert (seen == scores.probabilities(torch.from_numpy(x)).numpy().argmax(axis=1)).all()
    assert (seen != x.argmax(axis=1)).any()
