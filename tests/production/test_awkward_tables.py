"""Whatever a table's columns hold, the model gets what its own library would, or the table is refused."""

from datetime import date, timedelta

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from extractlab.errors import InputError
from extractlab.workflows.opening import Sources, open_sources

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = 160
AWKWARD = [
    *("01234", "1234", "001", "1", "1.0", "1.1", "1.10", "1e5", "100000", "+1", "1,2", "1,200", "0x1F"),
    *("NA", "N/A", "null", "None", "nan", "?", "-", "True", "true", "false", "inf"),
    *(
        "a",
        "A",
        " a",
        "a ",
        "A-",
        "a,b",
        "a;b",
        'say "hi"',
        "two\nlines",
        "é",
        "e\u0301",
        "日本",
        "2024-01-31",
    ),
]
IDS = [2**53, 2**53 + 1, 1234567890123456789, 1234567890123456788, 7, -1]
DAYS = [date(2024, 1, 1) + timedelta(days=37 * k) for k in range(5)]


def few(values):
    return st.lists(st.sampled_from(values), min_size=2, max_size=5, unique=True)


# What a column is to a model, its values and its dtype.
COLUMNS = st.one_of(
    st.tuples(st.just("category"), few(AWKWARD), st.sampled_from(["str", "object", "category", "ordered"])),
    st.tuples(st.just("category"), few(AWKWARD[:13]), st.just("str")),
    st.tuples(st.just("category"), few([*IDS, 12, 36]), st.sampled_from(["int64", "category", "ordered"])),
    st.tuples(st.just("category"), st.just([True, False]), st.just("bool")),
    st.tuples(st.just("number"), few([0, 1, 5, 1000, -999]), st.sampled_from(["int16", "int64", "Int64"])),
    st.tuples(st.just("number"), few([1.1, 2.25, 1.234, 1e-7, 3.0]), st.sampled_from(["float32", "float64"])),
    st.tuples(st.just("number"), st.just([True, False]), st.just("bool")),
    st.tuples(st.just("date"), few(DAYS), st.sampled_from(["datetime64[ns]", "datetime64[us, Asia/Tokyo]"])),
)


def table(columns, seed):
    """Rows with these columns, of which some have missing values, and labels that depend on each column."""
    rng = np.random.default_rng(seed)
    x, score = pd.DataFrame({"amount": rng.normal(size=ROWS)}), np.zeros(ROWS)
    for k, (_, values, dtype) in enumerate(columns):
        picks = rng.integers(len(values), size=ROWS)
        dtype = pd.CategoricalDtype(values, ordered=True) if dtype == "ordered" else dtype
        cells = pd.Series([values[each] for each in picks], dtype=object).astype(dtype)
        if rng.random() < 0.3 and (cells.dtype.kind in "Of" or dtype == "Int64"):
            cells = cells.mask(rng.random(ROWS) < 0.1, None if dtype == "object" else np.nan)
        x[f"c{k}"], score = cells, score + rng.normal(size=len(values))[picks]
    return x, (score + x.amount > np.median(score + x.amount)).astype(int)


def trained(library, x, y, roles, folder):
    """The model as a user would give it, the rows that it was trained on, and its own scores for them."""
    categories, dates = (
        [name for name, own in roles.items() if own == role] for role in ("category", "date")
    )
    if library == "pipeline":
        numbers = [name for name in x if name not in (*categories, *dates)]
        months = FunctionTransformer(lambda rows: rows.apply(lambda times: times.dt.month + times.dt.hour))
        columns = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), categories),
            (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
            (months, dates),
        )
        model = make_pipeline(columns, LogisticRegression()).fit(x, y)
        return model, x, model.predict_proba(x)
    x = x.drop(columns=dates)
    if library.startswith("catboost"):
        x = x.assign(**{name: x[name].astype(object).map(str) for name in categories if x[name].hasnans})
        model = catboost.CatBoostClassifier(8, depth=4, verbose=0, thread_count=1, allow_writing_files=False)
        model.fit(x, y, cat_features=categories)
    else:
        typed = (name for name in categories if x[name].dtype != "category" and x[name].dtype != bool)
        x = x.astype(dict.fromkeys(typed, "category"))
        model = (
            xgboost.XGBClassifier(n_estimators=6, n_jobs=1, enable_categorical=True)
            if library.startswith("xgboost")
            else lightgbm.LGBMClassifier(
                n_estimators=6, n_jobs=1, verbose=-1, min_data_per_group=3, min_child_samples=3
            )
        ).fit(x, y)
    if library.endswith("object"):
        return model, x, model.predict_proba(x)
    getattr(model, "booster_", model).save_model(path := str(folder / "model.json"))
    return path, x, model.predict_proba(x)


def as_json(x):
    cells = x.astype(object).where(x.notna(), None).to_dict("records")
    return [{k: v.isoformat() if isinstance(v, pd.Timestamp) else v for k, v in row.items()} for row in cells]


@pytest.mark.parametrize(
    "library", ["pipeline", "xgboost", "xgboost object", "lightgbm", "lightgbm object", "catboost"]
)
@settings(
    max_examples=8,
    phases=[Phase.explicit, Phase.generate],  # shrinking would train hundreds of models
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@example(columns=[("category", [True, False], "bool"), ("category", ["7", "1.1", "1,2"], "str")], seed=79)
@example(columns=[("category", ["01234", "1234"], "str")], seed=3)
@given(columns=st.lists(COLUMNS, min_size=1, max_size=4), seed=st.integers(0, 99))
def test_the_scores_are_the_librarys_own_from_parquet_from_csv_and_when_served(
    library, columns, seed, served, tmp_path_factory
):
    (x, y), folder = table(columns, seed), tmp_path_factory.mktemp("table")
    model, x, expected = trained(library, x, y, {f"c{k}": each[0] for k, each in enumerate(columns)}, folder)
    x.assign(label=y).to_parquet(folder / "rows.parquet")
    x.assign(label=y).to_csv(folder / "rows.csv", index=False)
    for path in (folder / "rows.parquet", folder / "rows.csv"):
        try:
            victim, data = open_sources(Sources(model, path))
        except InputError as refusal:
            # Only XGBoost, which garbles text that is not ASCII, leaves a cause for that.
            assert library.startswith("xgboost") and not x.to_csv().isascii(), refusal
            continue
        np.testing.assert_allclose(victim.logits(data.rows.x).softmax(dim=1), expected, rtol=0, atol=1e-6)
        answer = served(model, path).post("/predict", json={"input": as_json(x)})
        assert answer.status_code == 200, answer.text
        np.testing.assert_allclose(answer.json()["probabilities"], expected, rtol=0, atol=1e-6)
