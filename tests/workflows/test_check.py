import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn
from typer.testing import CliRunner

from extractlab import InputError, check
from extractlab.cli import app
from extractlab.data.dataset import Dataset
from extractlab.data.loading import load_data
from extractlab.data.splits import split
from extractlab.defenses.pipeline import Pipeline
from extractlab.models.architectures.mlp import mlp
from extractlab.models.training import Recipe, train
from extractlab.progress import Progress
from extractlab.targets.interface import HeldOut
from extractlab.targets.local import LocalTarget
from extractlab.targets.offers import Offer
from extractlab.workflows.opening import Sources
from extractlab.workflows.subject import Networks, prepare

SHARED = Path(__file__).parents[3] / "shared" / "data"


@pytest.fixture(scope="module")
def wine():
    """A network that was trained on standardised rows."""
    x, y = load_wine(return_X_y=True)
    standardised, network = (x - x.mean(0)) / x.std(0), mlp((13, 8, 3), dtype=torch.float64)
    train(network, torch.from_numpy(standardised), torch.from_numpy(y), Recipe(epochs=40), seed=0)
    return network, x, standardised, y


def run(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False).stdout


def test_accuracy_is_measured_on_all_rows_or_on_the_test_pair(user_files, tmp_path):
    x, y = user_files.x, user_files.y
    right = user_files.network(torch.from_numpy(x)).argmax(dim=1).numpy() == y
    np.savez(tmp_path / "pair.npz", x_train=x[:350], y_train=y[:350], x_test=x[350:], y_test=y[350:])
    for data, rows in ((user_files.data, right), (tmp_path / "pair.npz", right[350:])):
        found = json.loads(run("--model", user_files.model, "--data", data, "--json"))
        assert (found["accuracy"], found["rows"], found["classes"]) == (rows.mean(), len(rows), 3)
        assert found["warnings"] == []
    assert run("--model", user_files.model, "--data", user_files.data).endswith("No problem was found.\n")


def test_missing_normalisation_is_named_and_mean_and_std_mend_it(wine):
    network, x, _, y = wine
    (warning,) = check(network, (x, y)).warnings
    assert "near chance" in warning
    assert "each feature standardised" in warning
    mended = check(network, (x, y), mean=x.mean(0), std=x.std(0))
    assert mended.accuracy > 0.95
    assert mended.warnings == ()


def test_doubled_normalisation_is_named(wine):
    network, x, standardised, y = wine
    assert (
        "no --mean and --std" in check(network, (standardised, y), mean=x.mean(0), std=x.std(0)).warnings[0]
    )


def test_classes_in_another_order_are_named(wine):
    network, _, x, y = wine
    assert "classes in another order" in check(network, (x, (y + 1) % 3)).warnings[0]


def test_no_cause_is_made_up_for_labels_that_are_noise(wine):
    network, _, x, y = wine
    (warning,) = check(network, (x, np.random.default_rng(0).permutation(y))).warnings
    assert "near chance" in warning
    assert "With " not in warning


@pytest.mark.parametrize(
    ("layer", "cause"), [(nn.Dropout(), "dropout"), (nn.BatchNorm1d(13), "rest of its batch")]
)
def test_a_function_around_a_model_in_training_mode_is_not_deterministic(wine, layer, cause):
    network, _, x, y = wine
    model = nn.Sequential(layer.double().train(), network)
    found = check(lambda rows: model(torch.as_tensor(rows)).detach(), (x, y))
    assert not found.deterministic
    assert cause in found.warnings[-1]
    assert check(model, (x, y)).deterministic


def test_an_order_of_many_classes_is_not_fitted_to_noise():
    rng = np.random.default_rng(0)
    network = mlp((100, 100), dtype=torch.float64)
    (warning,) = check(network, (rng.normal(size=(300, 100)), np.arange(300) % 100)).warnings
    assert "another order" not in warning


def test_a_pipeline_with_categories_gets_its_own_columns_and_no_input_that_it_refuses():
    x, y = load_wine(return_X_y=True, as_frame=True)
    x = x.assign(cellar=np.arange(len(x)) % 3)
    encode = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["cellar"]), remainder="passthrough"
    )
    model = make_pipeline(encode, GaussianNB()).fit(x, y)
    table = x[x.columns[::-1]].assign(price=1.5, kind=y)
    assert check(model, table, target="kind").accuracy == model.score(x, y)
    subject = prepare(Sources(model, table, "kind"), Networks(), 0, Progress())
    assert "takes categories" in subject.offers.why_not([Offer.ANY_INPUT, Offer.CONTINUOUS])
    victim, pool, held_out = subject.victim, subject.splits.pool.x, HeldOut.of(subject.splits.evaluation)
    target = LocalTarget(victim, Pipeline(victim.logits), held_out, pool, 0, offers=subject.offers)
    random, _ = target.for_students(pool).student_inputs
    assert set(random[:, -1].tolist()) == {0, 1, 2}


def test_a_bad_model_and_bad_data_are_named_in_one_message(tmp_path):
    with pytest.raises(InputError, match=r"gone\.npz.*gone\.pt"):
        check(tmp_path / "gone.pt", tmp_path / "gone.npz")


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published ResNet-56 and a sample of CIFAR-10")
def test_the_published_resnet_56_has_its_published_accuracy():
    files = ["--model", SHARED / "resnet56-4bfd9763.th", "--data", SHARED / "cifar10-sample.npz"]
    assert "92.6% on 1,000 test rows" in run(*files, "--mean", ".485,.456,.406", "--std", ".229,.224,.225")


@given(rows=st.integers(80, 200), repeats=st.integers(0, 20), seed=st.integers(0, 99), paired=st.booleans())
def test_no_evaluation_row_is_among_the_others_even_if_the_file_repeats_it(rows, repeats, seed, paired):
    x = torch.cat([torch.arange(rows), torch.arange(repeats)]).double()[:, None]
    data = Dataset(x, x[:, 0].long() % 2, "rows")
    splits = split(data, seed, data.take(torch.arange(15)) if paired else None)
    assert not torch.isin(splits.pool.x, splits.evaluation.x).any()
    assert torch.cat([splits.holdout.x, splits.proxy.x]).equal(splits.pool.x)
    assert splits.repeated == 15 if paired else splits.repeated <= repeats


def test_the_warning_about_training_rows_goes_away_when_it_is_not_true(user_files):
    x, y = user_files.x, user_files.y

    def subject(data, **more):
        return prepare(Sources(user_files.model, data, **more), Networks(), 0, Progress())

    plain, held_out = subject((x, y)), subject((x, y), held_out=True)
    apart = subject((x[:300], y[:300]), test_data=(x[300:], y[300:]))

    assert "--held-out" in plain.warnings[0] and not plain.unseen
    assert [(each.warnings, each.unseen) for each in (held_out, apart)] == [((), True)] * 2
    assert held_out.data_hash == plain.data_hash != apart.data_hash
    assert sorted(apart.splits.evaluation.x.tolist()) == sorted(x[300:].tolist())
    assert check(user_files.model, (x[:300], y[:300]), test_data=(x[300:], y[300:])).rows == 100


def test_a_test_file_gets_the_columns_categories_and_classes_of_the_data(tmp_path):
    (tmp_path / "a.csv").write_text("plan,size,code,y\nbasic,1,a7,no\nmax,2,7,maybe\npro,3,8,yes\n")
    (tmp_path / "b.csv").write_text("y,code,size,plan\nyes,8,0.5,pro\nno,9,,free\n")

    data = load_data(tmp_path / "a.csv", test=tmp_path / "b.csv")

    def cells(part):
        return [column.cells(part.x[:, k].tolist()) for k, column in enumerate(part.inputs.columns)]

    assert cells(data.rows) == [["basic", "max", "pro"], [1, 2, 3], ["a7", "7", "8"]]
    assert cells(data.test) == [["pro", "free"], [0.5, None], ["8", "9"]]
    assert [data.test.class_names[label] for label in data.test.y] == ["yes", "no"]


def test_test_labels_follow_the_class_names_of_the_data():
    def named(*names):
        return {"x": np.eye(2), "y": np.arange(2), "class_names": np.array(names)}

    assert load_data(named("cat", "dog"), test=named("dog", "cat")).test.y.tolist() == [1, 0]
    with pytest.raises(InputError, match="--test-data names dog, fox"):
        load_data(named("cat", "dog"), test=named("dog", "fox"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data a.csv --test-data gone.csv", "gone.csv. Check the path given to --test-data"),
        ("--data a.csv --test-data b.csv", "lacks these columns of --data: second"),
        ("--data a.csv --test-data a.npz", "Only one of --data and --test-data is a table"),
        ("--data a.npz --test-data b.npz", r"x of --test-data has float64 rows of \(3,\)"),
        ("--data both.npz --test-data a.npz", "--data has a test part of its own"),
        ("--data digits --test-data a.npz", "digits has a test part of its own"),
        ("--held-out", "--held-out goes with --data"),
    ],
)
def test_test_data_that_does_not_fit_is_refused(flags, cause, user_files, workdir):
    x, y = np.eye(2), np.arange(2)
    table = pd.DataFrame({"first": [0.5, 1], "second": [2, 0.5], "y": y})
    table.to_csv("a.csv", index=False)
    table.drop(columns="second").to_csv("b.csv", index=False)
    np.savez("a.npz", x=x, y=y)
    np.savez("b.npz", x=np.eye(2, 3), y=y)
    np.savez("both.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    with pytest.raises(InputError, match=cause):
        CliRunner().invoke(
            app, ["defend", "--model", str(user_files.model), *flags.split()], catch_exceptions=False
        )
