"""What `check` says of a model from elsewhere is true, and its advice works."""

import sys
import types
import warnings

import joblib
import numpy as np
import PIL.Image
import pytest
import sklearn.base
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from extractlab import InputError, check

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 2))
SCORE = X[:, 0] - X[:, 1] + RNG.normal(0, 1.3, len(X))
Y = (SCORE > 0).astype(int)


def save(model, path):
    if path.suffix == ".skops":
        pytest.importorskip("skops.io").dump(model, path)
    elif path.suffix:
        (torch.save if path.suffix == ".pt" else joblib.dump)(model, path)
    else:
        path.mkdir()
        joblib.dump(model, path / "model.pkl")
        (path / "MLmodel").write_text("flavors: {sklearn: {pickled_model: model.pkl}}")
    return path


def saved_by_old_version(model, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", "1.4.2")
        return save(model, path)


@pytest.mark.parametrize("name", ["model.skops", "model.joblib", "model.pt", "mlflow"])
def test_scikit_learns_warning_of_another_version_is_shown_once(name, tmp_path):
    model = make_pipeline(StandardScaler(), RandomForestClassifier(3, random_state=0)).fit(X, Y)
    found = check(saved_by_old_version(model, tmp_path / name), (X, Y), trust_pickle=True)
    (warning,) = found.warnings
    assert "from version 1.4.2" in warning
    assert warning not in found.notes


def test_a_refusal_repeats_the_warning_that_may_be_its_cause(tmp_path):
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, Y)
    del model[0].with_mean
    with pytest.raises(InputError, match=r"with_mean.*from version 1\.4\.2"):
        check(saved_by_old_version(model, tmp_path / "model.joblib"), (X, Y), trust_pickle=True)


def test_xgboosts_warning_of_an_older_pickle_is_shown(tmp_path, monkeypatch):
    xgboost = pytest.importorskip("xgboost")
    model, state_of = xgboost.XGBClassifier(n_estimators=3, n_jobs=1).fit(X, Y), xgboost.Booster.__getstate__

    def older(booster):
        state, start = state_of(booster), b"version[#L" + (3).to_bytes(8) + b"i"
        major = int(xgboost.__version__.partition(".")[0])
        return {**state, "handle": state["handle"].replace(start + bytes([major]), start + b"\x02")}

    monkeypatch.setattr(xgboost.Booster, "__getstate__", older)
    (warning,) = check(save(model, tmp_path / "model.pkl"), (X, Y), trust_pickle=True).warnings
    assert "older version of XGBoost" in warning
    assert "WARNING" not in warning


class Talkative(LogisticRegression):
    def __setstate__(self, state):
        warnings.warn("Its lookup table is empty.", stacklevel=1)
        warnings.warn("Do not call this.", DeprecationWarning, stacklevel=1)
        super().__setstate__(state)


@pytest.mark.filterwarnings("ignore")
def test_any_other_warning_is_a_note_unless_it_is_for_programmers(tmp_path):
    found = check(save(Talkative().fit(X, Y), tmp_path / "model.pkl"), (X, Y), trust_pickle=True)
    assert [note.rpartition(": ")[2] for note in found.notes] == ["Its lookup table is empty."]
    assert found.warnings == ()


@pytest.mark.parametrize("name", ["model.skops", "model.joblib", "model.pt"])
@pytest.mark.parametrize(
    ("module", "advice"),
    [
        ("__main__", "Move it to a module of its own"),
        ("owners_features", "Install the package that has 'owners_features', or run from the folder"),
        ("sklearn.base", "another version than this sklearn"),
        ("sklearn.gone", "another version than this sklearn"),
    ],
)
def test_missing_code_gets_the_advice_that_suits_where_it_was(name, module, advice, tmp_path):
    def doubled(rows):
        return 2 * rows

    doubled.__module__, doubled.__qualname__ = module, "doubled"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module, sys.modules.get(module) or types.ModuleType(module))
        patch.setattr(sys.modules[module], "doubled", doubled, raising=False)
        path = save(
            make_pipeline(FunctionTransformer(doubled), LogisticRegression()).fit(X, Y), tmp_path / name
        )
    with pytest.raises(InputError, match=advice) as refusal:
        check(path, (X, Y), trust_pickle=True)
    assert ("--arch" in str(refusal.value)) == (name == "model.pt")


@pytest.mark.parametrize(
    ("shares", "weights"),
    [
        ([0.73], "balanced"),
        ([0.73], {1: 10}),
        ([0.5], {1: 8}),
        ([0.9], "balanced"),
        ([0.55, 0.8], "balanced"),
        ([0.7, 0.9], "balanced"),
    ],
)
def test_a_model_with_class_weights_is_not_taken_for_misread(shares, weights):
    y = np.digitize(SCORE, np.quantile(SCORE, shares))
    assert check(LogisticRegression(class_weight=weights).fit(X, y), (X, y)).warnings == ()


def test_a_weighted_model_that_is_misread_is_still_found():
    y = (np.quantile(SCORE, 0.73) < SCORE).astype(int)
    model = LogisticRegression(class_weight="balanced").fit(X, y)
    assert "standardised" in check(model, (X * [40, 1] + [5, 3], y)).warnings[0]
    assert "near chance" in check(model, (X + np.array([50, 0]), y)).warnings[0]
    assert "another order" in check(model, (X, 1 - y)).warnings[0]


def test_the_advice_for_deep_pictures_works(tmp_path):
    def write(change):
        for k in range(4):
            (tmp_path / "ab"[k % 2]).mkdir(exist_ok=True)
            values = change(np.full((6, 6), 60_000 * (k % 2), np.uint16))
            PIL.Image.fromarray(values).save(tmp_path / "ab"[k % 2] / f"{k}.png")

    def brightness(rows):
        return 10 * (rows.reshape(len(rows), -1).mean(1) - 0.5)

    write(lambda values: values)
    with pytest.raises(InputError, match=r"Save it with 8 bits.*divide 16-bit values by 257"):
        check(brightness, tmp_path, size=4)
    write(lambda values: (values // 257).astype(np.uint8))
    assert check(brightness, tmp_path, size=4).accuracy == 1
