"""Small tables with one awkward column, and models for them."""

import catboost
import lightgbm
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from extractlab.workflows.opening import Sources, open_sources

ROWS = 240
ZIPS, VERSIONS, REGIONS = ["01234", "07654", "12345", "00777"], ["1.1", "1.10", "1.2", "1.20"], ["NA", "EU"]
IDS = [1234567890123456788 + k for k in range(4)]
FORMS = ("csv", "parquet", "frame")


def table(values, dtype=None):
    """A column of these values and a number. Every other value raises the chance of the label 1."""
    rng = np.random.default_rng(0)
    picks, amount = rng.integers(len(values), size=ROWS), rng.normal(size=ROWS)
    x = pd.DataFrame({"code": pd.Series([values[k] for k in picks], dtype=dtype), "amount": amount})
    return x, (1 - 2 * (picks % 2) + amount > 0).astype(int)


def one_hot(*before):
    encoder = make_pipeline(*before, OneHotEncoder(handle_unknown="ignore"))
    return make_column_transformer((encoder, ["code"]), remainder="passthrough")


def linear(*steps):
    return make_pipeline(*steps, LogisticRegression())


def cats(**options):
    return catboost.CatBoostClassifier(10, verbose=0, thread_count=1, allow_writing_files=False, **options)


def trees(**options):
    return lightgbm.LGBMClassifier(n_estimators=8, n_jobs=1, verbose=-1, min_data_per_group=5, **options)


def assert_scores(model, data, expected):
    victim, opened = open_sources(Sources(model, data))
    np.testing.assert_allclose(victim.logits(opened.rows.x).softmax(dim=1), expected, rtol=0, atol=1e-6)
    return victim, " ".join(opened.notes)


def assert_served(client, rows, expected):
    answer = client.post("/predict", json={"input": rows})
    assert answer.status_code == 200, answer.text
    np.testing.assert_allclose(answer.json()["probabilities"], expected, rtol=0, atol=1e-6)
