"""Columns whose type a file does not show, for a model whose own code hides what it takes."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from typed_tables import ROWS, ZIPS, assert_scores, assert_served, cats, linear, one_hot, table, trees

import extractlab
from extractlab.errors import InputError
from extractlab.workflows.opening import Sources, open_sources

pytestmark = pytest.mark.filterwarnings("ignore")


def step(change):
    return FunctionTransformer(lambda rows: rows.assign(code=change(rows.code)))


@pytest.mark.parametrize("values", [["1234", "777", "98765"], ["1.1", "1.10", "2"], ["true", "false"]])
def test_text_that_a_step_further_on_lists_stays_text(values, saved):
    x, y = table(values)
    for model in (
        make_pipeline(step(lambda code: code.astype("category")), trees()),
        linear(step(np.copy), one_hot()),
    ):
        assert_scores(model.fit(x, y), saved(x, y, "csv"), model.predict_proba(x))


@pytest.mark.parametrize(("values", "dtype"), [([1, 2, 3, None], "Int64"), ([1.0, 2.0, 3.0], None)])
@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_numbers_that_a_step_spells_are_spelt_as_in_training(values, dtype, form, saved):
    x, y = table(values, dtype)
    model = linear(step(lambda code: code.astype(str)), one_hot()).fit(x, y)
    assert_scores(model, saved(x, y, form), model.predict_proba(x))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (["a", None, "b"], object),
        ([True, np.nan, False], object),
        ([0.1, 0.2, 0.3], "float32"),
        (["2024-01-01", "2024-02-01", "2024-03-01"], "datetime64[ns]"),
        ([date(2024, 1, 1), date(2024, 2, 1)], object),
    ],
)
def test_an_encoder_gets_its_own_missing_value_dates_and_precision(values, dtype, saved):
    x, y = table(values, dtype)
    hidden = [linear(step(pd.Series.copy), one_hot())] if None in values else []
    for model in (linear(one_hot()), *hidden):
        for form in ("csv", "parquet"):
            assert_scores(model.fit(x, y), saved(x, y, form), model.predict_proba(x))


def test_what_no_table_can_show_is_refused(saved):
    x, y = table(["a", None, np.nan, "b"], object)
    with pytest.raises(InputError, match="None and NaN in the column code"):
        extractlab.check(linear(one_hot()).fit(x, y), saved(x, y, "frame"))
    x, y = table(["2020-01-01", "2024-02-01"], "datetime64[ns]")
    model = linear(step(lambda code: code.astype("int64") / 1e18 - 1.6)).fit(x, y)
    assert_scores(model, saved(x, y, "parquet"), model.predict_proba(x))
    with pytest.raises(InputError, match="dates in code as counts of some unit"):
        extractlab.check(model, saved(x, y, "csv"))


def test_arrows_dates_and_an_imputers_own_marker_reach_the_model(saved):
    x, y = table([date(2024, 1, 1), date(2024, 2, 1)], "date32[pyarrow]")
    model = linear(step(lambda code: code.dt.month)).fit(x, y)
    assert_scores(model, saved(x, y, "parquet"), model.predict_proba(x))
    x, y = table(["a", "?", "b"])
    model = linear(one_hot(SimpleImputer(missing_values="?", strategy="most_frequent"))).fit(x, y)
    assert_scores(model, saved(x, y, "csv"), model.predict_proba(x))


def test_stray_text_among_a_boosters_numbers_is_not_taken_for_categories(saved):
    x, y = table(ZIPS, "category")
    booster, slip = trees().fit(x, y).booster_, x.astype({"amount": object})
    slip.loc[5, "amount"] = "unknown"
    with pytest.raises(InputError, match="amount has text instead of a number at line 7"):
        extractlab.check(booster, saved(slip, y, "csv"))


@pytest.mark.parametrize("values", [ZIPS, [True, False], [7, 12]])
def test_the_folders_of_a_partitioned_table_are_read_as_the_model_wants(values, tmp_path):
    x, y = table(values)
    x.assign(label=y).to_parquet(tmp_path / "parts", partition_cols=["code"])
    ordered = x.iloc[x.code.astype(str).argsort(kind="stable")]
    for model in (linear(one_hot()), cats(cat_features=["code"])):
        assert_scores(model.fit(x, y), tmp_path / "parts", model.predict_proba(ordered))


def test_catboost_gets_whole_numbers_from_files_in_any_two_forms(saved):
    x, y = table([10, 20, 30])
    model = cats(cat_features=["code"]).fit(x, y)
    assert_scores(model, saved(x.astype({"code": float}), y, "csv"), model.predict_proba(x))
    for first in (saved(x, y, "parquet"), saved(x.astype({"code": "category"}), y, "frame")):
        victim, data = open_sources(Sources(model, first, test_data=saved(x, y, "csv")))
        np.testing.assert_allclose(victim.logits(data.test.x).softmax(dim=1), model.predict_proba(x))


def test_the_server_keeps_apart_what_a_model_without_a_list_may_know(saved, served):
    x, y = table(["a", "A", "b"])
    model = cats(cat_features=["code"], one_hot_max_size=1).fit(x, y)
    client = served(model, saved(x[kept := x.code != "A"], y[kept], "frame"))
    assert_served(client, x.to_dict("records"), model.predict_proba(x))


def test_the_server_takes_a_name_that_lightgbm_has_changed(saved, served):
    x, y = table(ZIPS, "category")
    model = trees().fit(x := x.rename(columns={"amount": "loan amount"}), y)
    assert_served(served(model.booster_, saved(x, y, "csv")), x.to_dict("records"), model.predict_proba(x))


def test_a_function_that_answers_arrays_gets_frames_if_it_is_meant_for_those(saved):
    x, y = table([1.5, 2.5, 3.5])
    model = xgboost.XGBClassifier(n_estimators=4, n_jobs=1).fit(x, y)
    assert_scores(lambda rows: model.predict_proba(rows), saved(x, y, "csv"), model.predict_proba(x))
    with pytest.raises(InputError, match="feature_names mismatch"):
        extractlab.check(lambda rows: model.predict_proba(rows), saved(x.iloc[:, ::-1], y, "csv"))


def test_extract_asks_a_function_only_about_its_own_integer_codes():
    x, y = table([10, 20, 30, 40])
    model = linear(one_hot().set_params(pipeline__onehotencoder__handle_unknown="error")).fit(x, y)
    copy = extractlab.extract(model.predict_proba, reads="probabilities", inputs=x)
    assert copy.status == "exact" and copy.queries < 2 * ROWS
