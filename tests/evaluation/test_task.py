import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from typer.testing import CliRunner

import extractlab
from extractlab.cli import app
from extractlab.errors import InputError
from extractlab.evaluation.goals import wilson
from extractlab.evaluation.task import Metric, Task, TaskOptions
from extractlab.models.architectures.mlp import mlp
from extractlab.models.storage.networks import save_network

Y = torch.tensor([0, 0, 0, 1, 1])
P = torch.tensor([0.1, 0.15, 0.3, 0.2, 0.6], dtype=torch.float64)
ANSWERS = torch.stack([1 - P, P], dim=1)


def labels(*counts):
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))


@pytest.mark.parametrize(
    ("metric", "threshold", "score", "constant"),
    [
        ("accuracy", None, 4 / 5, 3 / 5),
        ("accuracy", 0.15, 3 / 5, 3 / 5),
        ("Balanced accuracy", None, 3 / 4, 1 / 2),
        ("balanced_accuracy", 0.2, 5 / 6, 1 / 2),
        ("ROC AUC", None, 5 / 6, 1 / 2),
        ("average-precision", None, (1 + 2 / 3) / 2, 2 / 5),
    ],
)
def test_each_metric_worked_by_hand(metric, threshold, score, constant):
    task = TaskOptions.parse(metric, threshold).for_labels(Y, 2)
    assert (task.score(ANSWERS, Y), task.constant_score(Y)) == pytest.approx((score, constant))


@pytest.mark.parametrize(
    ("counts", "task"),
    [
        ((37, 63), Task(Metric.ACCURACY)),
        ((98, 2), Task(Metric.ROC_AUC, positive=1)),
        ((2, 98), Task(Metric.ROC_AUC, positive=0)),
        ((30, 0, 40), Task(Metric.ACCURACY)),
        ((90, 5, 5), Task(Metric.BALANCED_ACCURACY)),
    ],
)
def test_the_default_metric_follows_the_balance_of_the_classes(counts, task):
    assert TaskOptions().for_labels(labels(*counts), len(counts)) == task


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_balanced_accuracy_is_scikit_learns(pairs):
    y, answered = torch.tensor(pairs).T
    found = Task(Metric.BALANCED_ACCURACY).score(torch.eye(4)[answered], y)
    assert found == pytest.approx(balanced_accuracy_score(y, answered))


@pytest.mark.parametrize("metric", Metric)
def test_the_order_of_two_classes_changes_no_score(metric):
    first, second = Task(metric, 0.2, positive=1), Task(metric, 0.2, positive=0)
    assert first.score(ANSWERS, Y) == pytest.approx(second.score(ANSWERS.flip(1), 1 - Y))


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5)), max_size=30))
def test_roc_auc_is_scikit_learns_also_with_ties(pairs):
    y, fifths = torch.tensor([(0, 2), (1, 3), *pairs]).T
    answers = torch.stack([5 - fifths, fifths], dim=1).double() / 5
    assert Task(Metric.ROC_AUC).score(answers, y) == pytest.approx(roc_auc_score(y, fifths))


@pytest.mark.parametrize(("hits", "rows"), [(0, 1), (0, 40), (7, 40), (40, 40), (9_990, 10_000)])
def test_the_interval_of_a_share_is_scipys(hits, rows):
    assert wilson(hits / rows, rows) == pytest.approx(binomtest(hits, rows).proportion_ci(0.95, "wilson"))


def test_rows_of_one_class_have_no_ranking():
    assert Task(Metric.ROC_AUC).score(ANSWERS[:3], Y[:3]) is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("f1", None), "no metric 'f1'.*roc-auc"),
        ((None, 20), "between 0 and 1, not 20"),
        ((None, float("nan")), "between 0 and 1"),
        ((None, "0.2"), "not '0.2'"),
        ((None, 0.2), "--threshold is for two classes, and this model has 3"),
        (("roc-auc", None), "--metric roc-auc is for two classes"),
    ],
)
def test_wrong_options_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        TaskOptions.parse(*options).for_labels(labels(5, 5, 5), 3)


@pytest.fixture
def rare(workdir):
    """The true model of a class that one row in thirty has, and that is hardly ever the likelier one."""
    rng, network = np.random.default_rng(0), mlp((4, 2), dtype=torch.float64).requires_grad_(False)
    network[0].weight[:], network[0].bias[:] = 0, torch.tensor([0, -4.2])
    network[0].weight[1, :2] = 1
    x = rng.normal(size=(4000, 4))
    chance = network(torch.from_numpy(x)).softmax(dim=1)[:, 1].numpy()
    np.savez("rows.npz", x=x, y=(rng.random(4000) < chance).astype(int))
    save_network(network, workdir / "model.safetensors")
    return chance


def run(line):
    files = "--model model.safetensors --data rows.npz"
    return CliRunner().invoke(app, f"{line} {files}", catch_exceptions=False).stdout


def test_a_model_that_ranks_a_rare_class_well_is_not_near_chance_and_one_that_does_not_is(rare):
    found = json.loads(run("check --json"))
    assert found["accuracy"] < found["majority_share"] + 0.005
    assert (found["metric"], found["constant_score"], found["warnings"]) == ("roc-auc", 0.5, [])
    assert found["score"] > 0.75
    assert f"{(rare >= 0.1).sum():,} rows have a probability of 0.1 or more for class 1" in run(
        "check --threshold 0.1"
    )
    x, y = np.load("rows.npz").values()
    (warning,) = extractlab.check("model.safetensors", (x[:, ::-1].copy(), y), metric="accuracy").warnings
    assert "near chance" in warning
    assert "ROC AUC" in warning


def row(printed, name):
    return next(line for line in printed.splitlines() if line.strip().startswith(name)).split()[-2:]


def test_defend_writes_nothing_if_its_default_is_too_costly_and_each_choice_works(rare, store, workdir):
    files = set(workdir.rglob("*"))
    with pytest.raises(InputError, match="too much, so nothing was written") as refusal:
        run("defend --threshold 0.1 --out bundle")

    assert set(workdir.rglob("*")) == files
    before, after = map(float, row(str(refusal.value).partition("Predicted cost")[2], "ROC AUC"))
    assert before - after > 0.02
    choices = re.findall(r"^  (--.*?)  ", str(refusal.value), re.MULTILINE)
    assert choices == ["--defense none", "--labels-only", "--defense ads-c"]
    printed = [run(f"defend --threshold 0.1 {each}") for each in choices]
    assert [float(row(each, "ROC AUC")[1]) for each in printed[::2]] == [before, after]


def test_defend_shows_and_warns_of_what_ranking_clients_lose_although_no_label_changes(rare, store):
    printed = run("defend --labels-only --threshold 0.1 --out labels")
    before, after = map(float, row(printed, "ROC AUC"))
    flagged, still = map(int, row(printed, "Decided for class 1 at 0.1"))
    assert row(printed, "Labels changed")[-1] == row(printed, "Decisions changed")[-1] == "0"
    assert flagged == still > 0
    assert f"Warning: ROC AUC falls from {before:.3f} to {after:.3f}" in printed

    # A temperature keeps the order of the rows, but moves them across a threshold.
    printed = run("defend --defense none --temperature 4 --threshold 0.1 --out soft")
    assert len(set(row(printed, "ROC AUC"))) == 1
    flagged, now = map(int, row(printed, "Decided for class 1 at 0.1"))
    assert f"Warning: At the threshold of 0.1, {now - flagged} decisions change" in printed
    assert printed.count("Warning:") == printed.count("Warning: At the threshold") == 1
    assert "Warning" not in run("defend --defense none --threshold 0.1 --out plain")
