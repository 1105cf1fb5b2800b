"""MLflow's server runs here. The others need their own environments, so they are replayed."""

import json
from pathlib import Path

import pytest
from compare import RECORDED_BUDGET, RECORDINGS, steps_apart
from hosting import Relay, running
from served_models import CASES, TARGET, fitted, table

import extractlab


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("server", ["mlserver", "kserve-v2", "kserve-v1", "mlflow", "triton"])
def test_a_recorded_server_is_understood_and_every_row_is_counted(server, case):
    recording = json.loads((RECORDINGS / f"{server}_{case}.json").read_text())
    with Relay(None, recording["exchanges"]) as relay:
        url = relay.url + recording["path"]
        found = extractlab.check(url=url, data=table(case), target=TARGET, max_queries=RECORDED_BUDGET)
    hides_nothing = case == "text-labels" and server != "mlserver"  # which has predict_proba for all who ask
    assert found.outputs == ("labels" if hides_nothing else "probabilities")
    assert (found.accuracy, found.classes) == (1, table(case)[TARGET].nunique())
    assert found.rows_sent == relay.rows
    assert any("could not be told" in warning for warning in found.warnings) == (
        hides_nothing and server != "triton"  # which lists its outputs
    )


def test_an_audit_through_mlflow_counts_every_row_and_prices_as_a_local_one(
    without_workers, store, attackers, brief_effort
):
    attackers("soft", "hard", "linear")
    options = {"data": table("category"), "target": TARGET, "quick": True, "workers": 0, "max_queries": 3000}
    with running("on_mlflow.py", "/ping", "category") as url, Relay(url) as relay:
        remote = extractlab.audit(url=f"{relay.url}/invocations", out="remote", **options)
    assert json.loads(Path("remote/queries.json").read_text())["queries"] == relay.rows <= 3000
    local = extractlab.audit(fitted("category"), **options)
    useful = [
        next(
            p["queries"] for p in each.summary["prices"] if (p["serving"], p["goal"]) == ("labels", "useful")
        )
        for each in (local, remote)
    ]
    assert None not in useful
    assert steps_apart(*useful) <= 1
