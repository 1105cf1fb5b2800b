"""scikit-learn classifiers and pipelines. The library is imported only once a user brings one."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.architectures.mlp_weights import LinearLayer, activation_named, as_chain
from extractlab.models.fingerprint import fingerprint
from extractlab.models.formats.interface import (
    EquivalentNetwork,
    LoadedModel,
    ModelFormat,
    ModelObject,
    ModelSource,
)
from extractlab.models.options import ModelOptions
from extractlab.models.portable import UserCode


class ScikitLearnFormat(ModelFormat):
    """A fitted classifier or pipeline, or its predict_proba. Only an MLPClassifier can go into a bundle."""

    name = "scikit-learn"
    mlflow_flavour = "sklearn"
    conversion = (
        "Convert it to ONNX with skl2onnx, and give that file: "
        "open('model.onnx', 'wb')"
        ".write(skl2onnx.to_onnx(model, numpy.float32(rows[:1])).SerializeToString())."
    )

    def recognises(self, source: ModelSource) -> bool:
        return isinstance(source, ModelObject) and is_estimator(_owner(source.model))

    def load(self, source: ModelObject, options: ModelOptions) -> list[LoadedModel] | ModelObject:
        if (owner := _owner(source.model)) is not source.model:
            return replace(source, model=owner)
        return [_from_estimator(owner)]

    def store(self, module: nn.Module) -> Mapping[str, bytes] | EquivalentNetwork:
        if not isinstance(module, UserCode):  # an MLPClassifier with ReLU was loaded as a network already
            return EquivalentNetwork(module)
        assert isinstance(module.inner, _Scorer)
        chain = _chain(module.inner.estimator)
        return super().store(module) if chain is None else EquivalentNetwork(chain, "logits")

    def mlflow_path(self, folder: Path, flavour: Mapping[str, Any]) -> Path:
        return folder / flavour["pickled_model"]


@dataclass(frozen=True)
class _Scorer:
    """One method of an estimator, as a function of a batch."""

    estimator: Any
    method: str
    columns: tuple[str, ...] | None

    def table(self, x: Tensor) -> object:
        """The rows as the estimator takes them. One fitted on a DataFrame may pick columns by name."""
        if self.columns is None:
            return x.cpu().numpy()
        import pandas as pd

        return pd.DataFrame(x.cpu().numpy(), columns=list(self.columns))

    def __call__(self, x: Tensor) -> object:
        answer = getattr(self.estimator, self.method)(self.table(x))
        if isinstance(answer, list):
            raise InputError("The estimator predicts several targets. Give a classifier with one.")
        return answer


def is_estimator(model: object) -> bool:
    """Whether `model` is an instance with scikit-learn's interface."""
    return hasattr(model, "fit") and hasattr(model, "get_params") and not isinstance(model, type)


def _owner(model: object) -> object:
    """The estimator behind a predict_proba, which also names its classes and features; else `model`."""
    owner = getattr(model, "__self__", None) if getattr(model, "__name__", None) == "predict_proba" else None
    return owner if is_estimator(owner) else model


def _from_estimator(estimator: Any) -> LoadedModel:
    kind = f"a scikit-learn {type(estimator).__name__}"
    classes = getattr(estimator, "classes_", None)
    if classes is None:
        raise InputError(f"The model is {kind} without classes. Give a classifier, and fit it first.")
    method = next((name for name in ("predict_proba", "decision_function") if hasattr(estimator, name)), None)
    if method is None:
        raise InputError(
            f"The model is {kind} with neither predict_proba nor decision_function. Give one that has scores."
        )
    names = getattr(estimator, "feature_names_in_", None)
    columns = None if names is None else tuple(map(str, names))
    features = getattr(estimator, "n_features_in_", None)
    estimator = copy.deepcopy(estimator)
    last = _steps(estimator)[-1]
    # An SVC can score pairs of classes. With three classes, that would pass for one score for each.
    if getattr(last, "decision_function_shape", None) == "ovo":
        last.decision_function_shape = "ovr"
    votes = hasattr(last, "break_ties") and (method == "predict_proba" or len(classes) > 2)
    loaded = LoadedModel(
        UserCode(_Scorer(estimator, method, columns)),
        kind,
        torch.float64,
        takes=(features,),
        outputs="probabilities" if method == "predict_proba" else "logits",
        identity=fingerprint(estimator),
        predict=_Scorer(estimator, "predict", columns),
        may_differ=votes or "Threshold" in type(last).__name__,
        class_names=tuple(map(str, classes)),
        feature_names=columns,
    )
    if method == "decision_function":
        return replace(
            loaded, notes=("It has no predict_proba, so its decision_function is read as logits.",)
        )
    if getattr(last, "activation", None) != "relu" or (chain := _chain(estimator)) is None:
        return loaded
    # Its own probabilities are the softmax of these logits, less what rounds to 0 or 1.
    return replace(loaded, module=chain, chain=chain, outputs="logits", identity="", predict=None)


def _steps(estimator: Any) -> list[Any]:
    """What a row goes through, with searches and nested pipelines opened."""
    if hasattr(estimator, "best_estimator_"):
        return _steps(estimator.best_estimator_)
    if type(estimator).__name__ == "Pipeline":
        parts = [step for _, step in estimator.steps if step not in (None, "passthrough")]
        return [step for part in parts for step in _steps(part)]
    return [estimator]


def _chain(estimator: Any) -> nn.Sequential | None:
    """The estimator as a float64 network that gives logits, if it is an MLPClassifier behind scalers."""
    from sklearn.neural_network import MLPClassifier

    *scalers, last = _steps(estimator)
    if type(last) is not MLPClassifier:
        return None
    if last.out_activation_ == "logistic" and last.n_outputs_ > 1:
        raise InputError("The MLPClassifier predicts several labels for a row. Give one that predicts one.")
    weights, biases = [w.T.astype(float) for w in last.coefs_], [b.astype(float) for b in last.intercepts_]
    for scaler in reversed(scalers):
        if (affine := _affine(scaler)) is None:
            return None
        factor, shift = (np.broadcast_to(part, weights[0].shape[1]) for part in affine)
        weights[0], biases[0] = weights[0] * factor, biases[0] + weights[0] @ shift
    layers = [LinearLayer("", torch.tensor(w), torch.tensor(b)) for w, b in zip(weights, biases, strict=True)]
    activation = activation_named(last.activation.replace("logistic", "sigmoid"))
    return as_chain(layers, activation, torch.float64)


def _affine(scaler: Any) -> tuple[Any, Any] | None:
    """The factor and the shift of each feature, if that is all that `scaler` does."""
    from sklearn import preprocessing

    kind = type(scaler)
    if getattr(scaler, "clip", False):
        return None
    if kind is preprocessing.MinMaxScaler:
        return scaler.scale_, scaler.min_
    if kind is preprocessing.StandardScaler:
        centre = scaler.mean_ if scaler.with_mean else 0.0
    elif kind is preprocessing.RobustScaler:
        centre = scaler.center_ if scaler.with_centering else 0.0
    elif kind is preprocessing.MaxAbsScaler:
        centre = 0.0
    else:
        return None
    factor = 1.0 if scaler.scale_ is None else 1 / scaler.scale_.astype(float)
    return factor, -centre * factor
