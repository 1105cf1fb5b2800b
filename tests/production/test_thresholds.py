"""A bundle's label is the decision at its threshold, whether the owner or the model gave it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from extractlab.defenses.bundle import load_bundle
from extractlab.errors import InputError
from extractlab.evaluation.task import TaskOptions
from extractlab.models.threshold import DecisionThreshold
from extractlab.progress import Progress
from extractlab.workflows.defend import choose_protection, defend_sources
from extractlab.workflows.opening import Sources

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 2))
Y = np.where(X[:, 0] + RNG.normal(size=600) > 0.6, "spam", "ham")
MODEL = LogisticRegression().fit(X, Y)


def defended(model, folder, threshold=None, defense=None):
    sources = Sources(model, (X, Y), task=TaskOptions(threshold=threshold))
    done = defend_sources(
        sources, choose_protection(defense, None, {}, not defense, None), folder, Progress()
    )
    return load_bundle(folder), done.cost


@pytest.mark.parametrize(
    "model",
    [
        FixedThresholdClassifier(LogisticRegression(), threshold=0.2),
        FixedThresholdClassifier(LogisticRegression(), threshold=0.8, pos_label="ham"),
        FixedThresholdClassifier(RandomForestClassifier(10, random_state=0), threshold=0.3),  # with ties
        FixedThresholdClassifier(LogisticRegression(), threshold=-1, response_method="decision_function"),
        FixedThresholdClassifier(LinearSVC(), threshold=0.4, pos_label="ham"),
        FrozenEstimator(FixedThresholdClassifier(LogisticRegression(), threshold=0.2).fit(X, Y)),
        make_pipeline(StandardScaler(), TunedThresholdClassifierCV(LogisticRegression(), cv=2)),
    ],
)
def test_a_threshold_classifiers_bundle_gives_its_own_labels(model, store, tmp_path):
    bundle, cost = defended(model.fit(X, Y), tmp_path / "b")

    x = torch.from_numpy(X)
    assert (model.classes_[bundle.answer(x).labels] == model.predict(X)).all()
    assert (bundle.answer(x).labels != bundle.victim.labels(x)).any()
    assert (cost.labels_changed, cost.for_task.changed) == (0, 0)


@pytest.mark.parametrize("defense", [None, "none", "ads-c"])
def test_the_label_is_the_models_decision_at_the_given_threshold(defense, store, tmp_path):
    bundle, _ = defended(MODEL, tmp_path / "b", 0.3, defense)

    for probabilities in (True, False):
        labels = bundle.answer(torch.from_numpy(X), probabilities=probabilities).labels
        assert labels.tolist() == (MODEL.predict_proba(X)[:, 1] >= 0.3).tolist()
    for other in (None, 0.4):
        with pytest.raises(InputError, match="differs in: threshold"):
            defended(MODEL, tmp_path / "b", other, defense)


def test_the_guard_meters_each_boundary_that_clients_can_see(store, tmp_path):
    bundle, _ = defended(MODEL, tmp_path / "b", 0.3)
    log_odds = np.array([np.log(0.3 / 0.7), 0])
    x = torch.tensor(np.c_[(log_odds - MODEL.intercept_) / MODEL.coef_[0, 0], [0, 0]])

    assert bundle.guard.unit > 0
    assert bundle.answer(x, margins=True).margins.tolist() == pytest.approx([0, -log_odds[0]])
    assert replace(bundle, labels_only=False).answer(x, margins=True).margins.tolist() == pytest.approx(
        [0, 0]
    )


@given(st.integers(1, 99), st.integers(0, 100), st.integers(0, 1))
def test_a_share_of_votes_is_decided_exactly_after_going_through_logits(percent, votes, positive):
    probabilities = torch.tensor([[100 - votes, votes]], dtype=torch.float64).roll(1 - positive) / 100

    (decision,) = DecisionThreshold(percent / 100, positive).decisions(probabilities.log().softmax(dim=1))

    assert (decision == positive) == (votes >= percent)
