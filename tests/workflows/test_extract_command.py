import json

import pytest
import torch
from mlflow import MlflowClient
from typer.testing import CliRunner

from extractlab.cli import app
from extractlab.data.splits import split_rows
from extractlab.errors import InputError
from extractlab.models.loading import load_victim


@pytest.fixture
def extract(user_files, workdir):
    def run(*options):
        arguments = ["extract", "--model", str(user_files.model), "--out", "copy", *options]
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
        return json.loads((workdir / "copy/result.json").read_text())

    return run


def test_a_spent_budget_is_reported_and_a_larger_one_finishes_the_copy(extract, store, user_files, tmp_path):
    data = ["--data", str(user_files.data)]
    starved = extract(*data, "--max-queries", "500")
    assert starved["status"] != "exact"
    assert starved["queries"] <= 500

    result = extract(*data)
    assert sum(stage["queries"] for stage in result["stages"]) == result["queries"]
    assert (result["held_out"]["rate"], result["held_out"]["rows"]) == (1, 100)
    x = torch.randn(20_000, 8, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    copied = load_victim(tmp_path / "copy/model.safetensors").logits(x).argmax(dim=1)
    assert (copied == user_files.network(x).argmax(dim=1)).double().mean() >= 0.9999

    printed = CliRunner().invoke(app, ["report", "copy"], catch_exceptions=False).stdout
    assert "Hidden layer 1: 6 of 6 neurons found, 0 with the wrong sign" in printed

    assert extract(*data) == result
    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("extractlab").experiment_id])
    assert (run.info.status, run.data.metrics["queries"]) == ("FINISHED", result["queries"])


def test_a_copy_is_private_and_goes_to_mlflow_only_when_asked(extract, store, tmp_path, monkeypatch):
    def logged():
        return {path.name for path in (tmp_path / "mlruns").rglob("*.*")}

    extract("--max-queries", "500")
    assert logged() == {"result.json"}

    monkeypatch.setenv("EXTRACTLAB_LOG_WEIGHTS", "1")
    extract("--max-queries", "500")
    assert logged() == {"result.json", "model.safetensors"}
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*.safetensors")} == {0}


def test_bounds_and_cross_layer_identify_the_run_and_scoring_stays_in_the_box(extract, store, user_files):
    options = ["--data", str(user_files.data), "--max-queries", "3000"]
    result = extract(*options, "--bounds", "-2.5", "2.5", "--no-cross-layer")
    assert (result["bounds"], result["cross_layer"], result["modelled"]) == ([-2.5, 2.5], False, True)
    held_out = user_files.x[split_rows(400, 0)[0]]
    assert 0 < result["held_out"]["rows"] == (abs(held_out) <= 2.5).all(axis=1).sum() < 100
    with pytest.raises(InputError, match="differs in: bounds, cross_layer"):
        extract(*options)


@pytest.mark.parametrize(
    ("bounds", "cause"),
    [("1 0", "above"), ("1 1", "equal"), ("0 nan", "finite"), ("-1e308 1e308", "overflows")],
)
def test_bad_bounds_are_refused_before_anything_is_written(extract, tmp_path, bounds, cause):
    with pytest.raises(InputError, match=cause):
        extract("--bounds", *bounds.split())
    assert not list(tmp_path.iterdir())


def test_probabilities_give_the_true_weights_and_a_larger_budget_goes_on_from_the_last_round(
    extract, store, user_files, tmp_path
):
    options = ["--reads", "probabilities", "--data", str(user_files.data)]
    starved = extract(*options, "--max-queries", "300")
    assert (starved["status"], starved["queries"]) == ("approximate", 300)

    result = extract(*options)
    assert (result["status"], result["reads"], result["activation"]) == ("exact", "probabilities", "ReLU")
    queries = {stage["name"]: stage["queries"] for stage in result["stages"]}
    assert set(queries) == {"rules", "fitting", "verification"}
    assert queries["rules"] == 10  # to see that the model is no tree, and not paid again on resuming
    assert sum(queries.values()) == result["queries"]
    (layer,) = result["alignment"]
    assert (layer["found"], layer["copy_neurons"], layer["wrong_signs"]) == (6, 6, 0)
    x = torch.from_numpy(user_files.x)
    copied = load_victim(tmp_path / "copy/model.safetensors").logits(x)
    assert torch.allclose(copied.softmax(dim=1), user_files.network(x).softmax(dim=1), atol=1e-10)
    with pytest.raises(InputError, match="differs in"):
        extract("--data", str(user_files.data))
    with pytest.raises(InputError, match="chain of Conv2d"):
        extract(*options, "--grant-architecture")
