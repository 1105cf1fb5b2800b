from types import SimpleNamespace

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.svm import SVC
from torch import nn

from extractlab.errors import InputError
from extractlab.models.architectures.mlp import mlp
from extractlab.models.loading import read_object
from extractlab.models.options import ModelOptions
from extractlab.models.preprocessing import ExampleRows
from extractlab.rows.pictures import Image, Pictures

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SOURCE = torch.Generator().manual_seed(0)
X = 10 * torch.randn(100, 5, generator=SOURCE, dtype=torch.float64)
ROWS = ExampleRows(X, "rows")
NETWORK = mlp((5, 8, 3), dtype=torch.float64).requires_grad_(False).eval()
PIXELS = torch.randint(256, (9, 3, 4, 6), generator=SOURCE, dtype=torch.uint8)
WINE, GRAPES = load_wine(return_X_y=True)
WINES = ExampleRows(torch.from_numpy(WINE), "wine")


def wrap(model, sample=ROWS, **options):
    given = ModelOptions(**options)
    return read_object(model, given).fit(given, sample)


def said(victim, words):
    return any(words in note for note in victim.notes)


class Then(nn.Module):
    def __init__(self, finish, activation=torch.relu):
        super().__init__()
        self.first, self.last, self.finish, self.activation = NETWORK[0], NETWORK[2], finish, activation

    def forward(self, x):
        return self.finish(self.last(self.activation(self.first(x))))


@pytest.mark.parametrize(
    ("finish", "outputs"),
    [
        (lambda z: z, "logits"),
        (lambda z: (z, z[:, :2]), "logits"),
        (lambda z: (z.argmax(1), z), "logits"),
        (lambda z: {"features": z[:, :2], "logits": z}, "logits"),
        (lambda z: SimpleNamespace(logits=z), "logits"),
        (lambda z: z.squeeze(), "logits"),
        (lambda z: z.log_softmax(1), "log-probabilities"),
        (lambda z: z.softmax(1), "probabilities"),
        (lambda z: z.float().softmax(1), "probabilities"),
    ],
)
def test_outputs_are_told_apart(finish, outputs):
    victim = wrap(Then(finish))
    assert (victim.outputs, victim.precision, victim.is_mlp) == (outputs, "float64", True)
    assert not said(victim, "twice")
    for rows in (X, X[:1], X[:0]):
        torch.testing.assert_close(
            victim.logits(rows).softmax(1), NETWORK(rows).softmax(1), atol=1e-6, rtol=0
        )


@pytest.mark.parametrize(
    ("finish", "outputs"),
    [(lambda z: z, "logits"), (lambda z: z[:, 0], "logits"), (torch.sigmoid, "probabilities")],
)
def test_one_column_is_two_classes(finish, outputs):
    victim = wrap(lambda x: finish(x[:, :1].clone() / 10))
    assert (victim.outputs, victim.classes) == (outputs, 2)
    torch.testing.assert_close(victim.logits(X).softmax(1)[:, 1], (X[:, 0] / 10).sigmoid())


def test_a_logit_that_stays_between_0_and_1_on_the_data_is_still_a_logit():
    assert wrap(lambda x: 0.5 + x[:, 0] / 100).outputs == "logits"


def test_exact_zeros_are_minus_infinity():
    victim = wrap(lambda x: np.eye(5)[x.argmax(axis=1)])
    assert victim.outputs == "probabilities"
    assert victim.logits(X).isneginf().sum() == 4 * len(X)
    assert victim.label(X.numpy()).tolist() == X.argmax(1).tolist()
    victim.check_inputs(X, "rows")


def test_softmax_twice_is_noticed_and_an_unsure_model_is_not_accused():
    assert said(wrap(Then(lambda z: z.softmax(1).softmax(1))), "twice")
    assert not said(wrap(Then(lambda z: (z / 30).softmax(1))), "twice")


@pytest.mark.parametrize(
    "labels",
    [lambda x: x.argmax(1), lambda x: x[:, 0] > 0, lambda x: 1.0 * (x[:, 0] > 0), lambda x: ["a"] * len(x)],
)
def test_labels_alone_are_refused(labels):
    with pytest.raises(InputError, match="labels, not scores"):
        wrap(labels)


def test_stated_outputs_must_be_possible():
    with pytest.raises(InputError, match="not probabilities"):
        wrap(Then(lambda z: z), outputs="probabilities")


def test_a_function_may_take_float32_tensors_and_work_in_place():
    network, before = mlp((5, 8, 3)), X.clone()
    victim = wrap(lambda x: network(x.mul_(2)))
    assert victim.precision == "float32"
    assert torch.equal(victim.logits(X), network(2 * X.float()).double())
    assert torch.equal(X, before)
    assert (
        victim.fingerprint == wrap(lambda x: network(2 * x)).fingerprint != wrap(network.forward).fingerprint
    )


def test_the_users_module_is_left_as_it_was():
    network = nn.Sequential(
        nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(), nn.Linear(4, 3)
    ).half()
    victim = wrap(nn.DataParallel(network))
    assert network.training and network[0].weight.requires_grad and network[0].weight.dtype == torch.half
    assert network[1].num_batches_tracked == 0
    assert said(victim, "training mode") and victim.is_mlp
    assert torch.equal(victim.logits(X), network.eval().float()(X.float()).double())


def test_only_a_module_that_answers_like_an_mlp_is_one():
    assert wrap(NETWORK).network is not NETWORK and wrap(NETWORK).is_mlp
    assert not wrap(Then(lambda z: z, nn.functional.gelu)).is_mlp
    assert not wrap(Then(lambda z: z, lambda x: x.clamp(0, 50))).is_mlp
    assert wrap(Then(lambda z: z, torch.tanh)).fingerprint != wrap(Then(lambda z: z)).fingerprint


@given(stored=st.sampled_from(["CHW", "HWC"]), takes=st.sampled_from(["NCHW", "NHWC"]), flat=st.booleans())
def test_pictures_reach_the_model_in_its_layout_and_units(stored, takes, flat):
    mean, std, network = (0.1, 0.5, 0.9), (0.2, 0.3, 0.4), mlp((72, 4, 3), dtype=torch.float64)
    prepared = (PIXELS.permute(0, 2, 3, 1).double() / 255 - torch.tensor(np.array(mean))) / torch.tensor(
        np.array(std)
    )
    prepared = prepared.permute(0, 3, 1, 2) if takes == "NCHW" else prepared
    rows = PIXELS if stored == "CHW" else PIXELS.permute(0, 2, 3, 1)
    sample = ExampleRows(
        rows.flatten(1), "pictures", Pictures(Image(3, 4, 6, stored), shape=tuple(rows.shape[1:]))
    )

    def strict(x):
        assert x.shape[1:] == prepared.shape[1:]
        return network(x.flatten(1))

    victim = wrap(network if flat else strict, sample, mean=mean, std=std, layout=takes if flat else None)
    torch.testing.assert_close(victim.logits(sample.x), network(prepared.flatten(1)))
    assert said(victim, "divided by 255")
    if flat:
        torch.testing.assert_close(victim.mlp(sample.x.double()), victim.logits(sample.x))


def test_a_table_of_pixels_reaches_a_convolution():
    network, x = (
        nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 3)),
        X.reshape(-1)[:320].view(-1, 16),
    )
    victim = wrap(network, ExampleRows(x, "pixels"), mean=(1.0,), std=(2.0,))
    assert torch.equal(victim.logits(x), network(((x - 1) / 2).float().view(-1, 1, 4, 4)).double())


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (mlp((7, 3)), {}, "takes 7 features, but each row of rows has 5"),
        (nn.Sequential(nn.Linear(7, 3), nn.Tanh()), {}, "fails on the rows of rows, given as 5"),
        (NETWORK, {"mean": (1, 2, 3)}, "--mean has 3 numbers"),
        (lambda x: x.sum(0)[:3], {}, "answers 5 rows with the shape"),
        (LogisticRegression(), {}, "fit it first"),
        (LinearRegression().fit(X.numpy(), X[:, 0].numpy()), {}, "Give a classifier"),
        (42, {}, "Give a torch.nn.Module"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_cause(model, options, cause):
    with pytest.raises(InputError, match=cause):
        wrap(model, **options)


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler(), RobustScaler(), MaxAbsScaler()])
@pytest.mark.parametrize("y", [GRAPES, np.where(GRAPES == 1, "yes", "no")])
def test_an_mlp_classifier_is_an_mlp_on_raw_rows(scaler, y):
    pipeline = make_pipeline(scaler, MLPClassifier((6, 5), max_iter=20, random_state=0)).fit(WINE, y)
    victim = wrap(pipeline, WINES)
    assert victim.widths == (13, 6, 5, len(set(y)))
    np.testing.assert_allclose(victim.mlp(WINES.x).softmax(1), pipeline.predict_proba(WINE), atol=1e-12)
    assert [victim.class_names[k] for k in victim.label(WINE)] == list(map(str, pipeline.predict(WINE)))


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: RandomForestClassifier(3, random_state=seed),
        lambda seed: RidgeClassifier(alpha=1 + seed),
        lambda seed: MLPClassifier(4, activation="tanh", max_iter=5, random_state=seed),
        lambda seed: make_pipeline(StandardScaler(), SVC(C=1 + seed, decision_function_shape="ovo")),
    ],
)
def test_an_estimator_keeps_its_labels(make):
    estimator = make(0).fit(WINE, GRAPES + 1)
    victim = cloudpickle.loads(cloudpickle.dumps(wrap(estimator, WINES)))
    assert victim.class_names == ("1", "2", "3") and not victim.is_mlp
    assert (victim.label(WINE) + 1).tolist() == estimator.predict(WINE).tolist()
    same, other = (wrap(make(seed).fit(WINE, GRAPES + 1), None).fingerprint for seed in (0, 1))
    assert victim.fingerprint == same != other


def test_a_pipeline_gets_its_columns_by_name():
    table = pd.DataFrame(WINE).add_prefix("c")
    picks = make_column_transformer((StandardScaler(), ["c6", "c0"]))
    pipeline = make_pipeline(picks, LogisticRegression()).fit(table, GRAPES)
    victim = wrap(pipeline.predict_proba, WINES)
    assert victim.feature_names == tuple(table)
    np.testing.assert_allclose(victim.logits(WINES.x).exp(), pipeline.predict_proba(table))


def test_a_predict_that_is_not_the_argmax_is_pointed_out():
    class Cautious(LogisticRegression):
        def predict(self, x):
            return self.predict_proba(x)[:, 1] > 0.99

    estimator = make_pipeline(StandardScaler(), Cautious()).fit(WINE, GRAPES == 1)
    differing = (estimator.predict(WINE) != estimator.predict_proba(WINE).argmax(1)).sum()
    assert differing and said(wrap(estimator, WINES), f"does on {differing} of 178 rows")


@pytest.mark.parametrize("kind", ["buffer", "tuple", "array", "class", "method", "closure"])
def test_modules_with_the_same_weights_but_other_answers_differ(kind):
    def known_as(shift):
        class Shifted(nn.Module):
            level = shift if kind == "class" else 0.0
            squash = staticmethod(torch.tanh if kind == "method" and shift else torch.relu)

            def __init__(self):
                super().__init__()
                self.network = NETWORK
                mean = [shift * (kind in ("buffer", "tuple", "array"))] * 5
                if kind == "buffer":
                    self.register_buffer("mean", torch.tensor(mean), persistent=False)
                else:
                    self.mean = tuple(mean) if kind == "tuple" else np.array(mean)

            def forward(self, x):
                return self.network(
                    self.squash(x - torch.as_tensor(self.mean) - self.level - shift * (kind == "closure"))
                )

        return wrap(Shifted()).fingerprint

    assert known_as(0.0) == known_as(0.0) != known_as(3.0)
