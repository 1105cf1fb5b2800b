"""The models that the servers are tried with, and their data. It needs only scikit-learn and pandas."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, load_digits, make_classification
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

CASES = ("ten-classes", "sigmoid", "text-labels", "category")
TARGET = "label"


def table(case: str) -> pd.DataFrame:
    if case in ("ten-classes", "sigmoid"):
        x, y = (load_digits if case == "ten-classes" else load_breast_cancer)(return_X_y=True)
    else:
        x, y = make_classification(
            1200, 5, n_informative=4, n_redundant=0, n_classes=3, n_clusters_per_class=1, random_state=0
        )
    frame = pd.DataFrame(x.round(4) + 0.0, columns=[f"x{k}" for k in range(x.shape[1])])
    if case == "category":
        frame["shop"] = np.array(["books", "café", "fuel"])[(y + (x[:, 0] > 1)) % 3]
    return frame.assign(**{TARGET: np.array(["ham", "phishing", "spam"])[y] if case == "text-labels" else y})


def fitted(case: str):
    """The encoder of `category` raises on a category that it has not seen."""
    frame = table(case)
    first = StandardScaler()
    if case == "category":
        first = make_column_transformer((OneHotEncoder(), ["shop"]), remainder=StandardScaler())
    return make_pipeline(first, LogisticRegression(max_iter=2000)).fit(
        frame.drop(columns=TARGET), frame[TARGET]
    )


def answer(case: str, model, rows) -> np.ndarray:
    """What a server with one output gives: labels, the second class's probability, or all probabilities."""
    if case == "text-labels":
        return model.predict(rows)
    return (
        model.predict_proba(rows)[:, 1].astype(np.float32) if case == "sigmoid" else model.predict_proba(rows)
    )


def form_data(form: str) -> tuple[np.ndarray, np.ndarray]:
    """Colour pictures, (n, 8, 8, 3), or rows of four numbers of which a missing one marks a class."""
    if form == "pictures":
        x, y = load_digits(return_X_y=True)
        grey = (15 * x[:400]).reshape(-1, 8, 8)
        return np.stack([grey, 240 - grey, grey.transpose(0, 2, 1)], axis=-1).astype(np.uint8), y[:400]
    x = np.random.default_rng(0).normal(size=(600, 4)).round(3)
    x[::3, 0] = np.nan
    return x, np.where(np.isnan(x[:, 0]), 2, x[:, 1] > x[:, 2])


def of_form(form: str):
    """A function from such rows to their probabilities."""
    x, y = form_data(form)
    steps = SimpleImputer(add_indicator=True), StandardScaler(), LogisticRegression(C=100, max_iter=2000)
    model = make_pipeline(*steps).fit(x.reshape(len(x), -1), y)
    return lambda rows: model.predict_proba(rows.reshape(len(rows), -1).astype(float))
