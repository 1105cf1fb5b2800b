"""A model gets each column with the type and the spelling that its own library would get."""

import json
from datetime import date

import catboost
import numpy as np
import pandas as pd
import pytest
import xgboost
from imblearn.pipeline import make_pipeline as with_sampler
from imblearn.under_sampling import RandomUnderSampler
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, StackingClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from typed_tables import (
    FORMS,
    IDS,
    REGIONS,
    ROWS,
    VERSIONS,
    ZIPS,
    assert_scores,
    assert_served,
    cats,
    linear,
    one_hot,
    table,
    trees,
)

import extractlab
from extractlab.errors import InputError
from extractlab.models.options import ModelOptions
from extractlab.workflows.opening import Sources, open_sources

pytestmark = pytest.mark.filterwarnings("ignore")


class Copying(TransformerMixin, BaseEstimator):
    """A user's own step, which records nothing about its columns."""

    def fit(self, x, y=None):
        return self

    def transform(self, x):
        return x.assign(amount=x.amount)


WRAPPERS = {
    "sampler": lambda: with_sampler(RandomUnderSampler(random_state=0), one_hot(), LogisticRegression()),
    "voting": lambda: VotingClassifier(
        [("a", linear(one_hot())), ("b", cats(cat_features=("code",)))], voting="soft"
    ),
    "stacking": lambda: StackingClassifier([("a", linear(one_hot()))], cv=2),
    "search": lambda: GridSearchCV(linear(one_hot()), {"logisticregression__C": [1]}, cv=2),
    "calibration": lambda: CalibratedClassifierCV(linear(one_hot()), cv=2),
    "threshold": lambda: FixedThresholdClassifier(linear(one_hot()), threshold=0.3),
    "imputer": lambda: linear(one_hot(SimpleImputer(strategy="most_frequent"))),
    "own step": lambda: linear(Copying(), one_hot()),
    "passed on to a booster": lambda: make_pipeline(
        make_column_transformer(
            (StandardScaler(), ["amount"]), remainder="passthrough", verbose_feature_names_out=False
        ).set_output(transform="pandas"),
        cats(cat_features=["code"]),
    ),
}


@pytest.mark.parametrize("values", [ZIPS, VERSIONS, REGIONS])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_text_that_looks_like_something_else_is_found_inside_wrappers(wrapper, values, saved):
    x, y = table(values)
    model = WRAPPERS[wrapper]().fit(x, y)
    for form in ("csv", "parquet"):
        assert_scores(model, saved(x, y, form), model.predict_proba(x))


@pytest.mark.parametrize("values", [ZIPS, IDS, [1, 2, 3], [True, False], [*REGIONS, None]])
@pytest.mark.parametrize("form", FORMS)
def test_a_pipeline_that_spells_its_cells_gets_their_own_types(values, form, saved, served):
    x, y = table(values)
    model = linear(one_hot(FunctionTransformer(lambda rows: rows.astype(str)))).fit(x, y)
    victim, _ = assert_scores(model, data := saved(x, y, form), model.predict_proba(x))
    assert not victim.inputs.is_continuous  # so no attacker sends 1.5
    rows = x.astype(object).where(x.notna(), None).to_dict("records")
    assert_served(served(model, data), rows, model.predict_proba(x))


def test_integers_stay_plain_numbers_for_a_model_that_takes_them_so(saved):
    x, y = table([1, 2, 3, 4])
    model = linear(StandardScaler()).fit(x, y)
    padded = x.assign(code=x.code.map("{:03}".format))
    assert assert_scores(model, saved(padded, y, "csv"), model.predict_proba(x))[0].inputs.is_continuous


def test_a_model_that_was_trained_on_pandas_reading_of_a_file_gets_that(saved):
    x, y = table(ZIPS)
    x["plan"] = np.random.default_rng(1).choice([" basic", " plus"], ROWS)
    y = y ^ (x.plan == " plus")
    read = pd.read_csv(path := saved(x, y, "csv")).drop(columns="label")
    for rows in (read, read.assign(plan=read.plan.str.strip())):
        model = cats(cat_features=["code", "plan"], one_hot_max_size=9).fit(rows, y)
        assert "code was respelt" in assert_scores(model, path, model.predict_proba(rows))[1]


def test_a_typed_file_is_believed(saved):
    x, y = table(["1.1", "a", "b"])
    model = linear(one_hot()).fit(x, y)
    others = x.assign(code=[*("1.10", "A", " b", "NA") * 10, *x.code[40:]])
    _, said = assert_scores(model, saved(others, y, "parquet"), model.predict_proba(others))
    assert "does not list 4 of the categories" in said


def test_an_encoder_that_knows_none_gets_none_and_an_empty_category_is_not_guessed(saved):
    x, y = table(["a", None, "b"], object)
    model = linear(one_hot()).fit(x, y)
    for form in FORMS:
        assert_scores(model, saved(x, y, form), model.predict_proba(x))
    x, y = table(["a", "", "b"])
    model = linear(one_hot()).fit(x, y)
    assert_scores(model, saved(x, y, "parquet"), model.predict_proba(x))
    with pytest.raises(InputError, match="empty text as a category of code"):
        extractlab.check(model, saved(x, y, "csv"))


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "datetime64[s]", "datetime64[us, Asia/Tokyo]"])
@pytest.mark.parametrize("form", FORMS)
def test_dates_reach_the_model_and_the_server_as_dates(dtype, form, saved, served):
    x, y = table([f"2024-03-0{k} {3 * k:02}:30:00" for k in range(1, 8)])
    x["code"] = pd.to_datetime(x.code).astype(dtype.partition(",")[0].rstrip("]") + "]")
    x["code"] = x.code.dt.tz_localize("Asia/Tokyo") if "," in dtype else x.code
    hours = FunctionTransformer(lambda rows: (rows.code.dt.hour % 2).to_frame())
    model = linear(make_column_transformer((hours, ["code"]), remainder="passthrough")).fit(x, y)
    assert_scores(model, data := saved(x, y, form), model.predict_proba(x))
    client = served(model, data)
    assert_served(client, json.loads(x.to_json(orient="records", date_format="iso")), model.predict_proba(x))
    refusal = client.post("/predict", json={"input": [{"code": "3/1/2024", "amount": 1}]})
    assert (refusal.status_code, "'code' of row 0 must be a date in ISO 8601" in refusal.text) == (400, True)


def test_days_and_ordered_categories_keep_their_types(saved, served):
    x, y = table(["low", "high", "mid"], pd.CategoricalDtype(["low", "mid", "high", "top"], ordered=True))
    x["day"] = [date(2024, 1, 1 + k % 28) for k in range(ROWS)]

    def numbers(rows):
        return np.c_[
            rows.code.cat.codes, rows.code >= "high", rows.amount, [each.weekday() for each in rows.day]
        ]

    model = linear(FunctionTransformer(numbers)).fit(x, y)
    assert_scores(model, data := saved(x, y, "parquet"), model.predict_proba(x))
    assert_served(served(model, data), x.astype({"day": str}).to_dict("records"), model.predict_proba(x))


def test_a_column_that_no_model_can_get_is_refused_only_if_it_is_read(saved):
    x, y = table(ZIPS)
    x["tags"], x["band"] = [["a"]] * ROWS, pd.cut(x.amount, 3)
    model = linear(one_hot()).fit(x[["code", "amount"]], y)
    assert_scores(model, x.assign(label=y), model.predict_proba(x[["code", "amount"]]))
    for name, kind in (("tags", "list"), ("band", "Interval")):
        with pytest.raises(InputError, match=f"{name} holds values of the type {kind}"):
            extractlab.check(lambda rows: rows[["amount"]], x[["amount", name]].assign(label=y))


def test_lightgbm_finds_its_ordered_columns_among_others_like_them(saved, served, tmp_path):
    x, y = table([12, 36, 60], pd.CategoricalDtype([60, 12, 36], ordered=True))
    rng = np.random.default_rng(1)
    x.insert(0, "children", rng.integers(3, size=ROWS))
    x["shop"], x["hour"] = pd.Categorical(rng.choice(ZIPS, ROWS)), rng.integers(4, size=ROWS)
    y = y ^ (x.shop == ZIPS[0]) ^ (x.hour == 2)
    model = trees().fit(x, y, categorical_feature=["shop", "hour"])
    model.booster_.save_model(tmp_path / "model.txt")
    for source in (model, tmp_path / "model.txt"):
        for form in FORMS:
            assert_scores(source, saved(x, y, form), model.predict_proba(x))
    unseen = x.assign(code=pd.Categorical([*[48] * 40, *x.code[40:]]))
    assert_served(served(source, saved(x, y, "csv")), unseen.to_dict("records"), model.predict_proba(unseen))
    with pytest.raises(InputError, match="with the categories 60, 12, 36, and no column"):
        extractlab.check(source, saved(x.assign(code=1000), y, "csv"))


def test_lightgbm_with_an_objective_of_ones_own_gives_logits(saved):
    def objective(truth, score):
        p = 1 / (1 + np.exp(-score))
        return p - truth, p * (1 - p)

    x, y = table([1, 2])
    model = trees(objective=objective).fit(x, y)
    p = 1 / (1 + np.exp(-model.booster_.predict(x)))
    assert_scores(model, saved(x, y, "csv"), np.c_[1 - p, p])


@pytest.mark.parametrize("name", ["id", "class", "Unnamed: 0"])
def test_a_column_that_the_model_takes_is_no_index_and_no_label(name, saved):
    x, y = table(list(range(ROWS)))
    x = x.assign(code=range(ROWS)).rename(columns={"code": name})
    for rows in (x, x.to_numpy()) if name == "id" else (x,):
        model = HistGradientBoostingClassifier(max_iter=5).fit(rows, y)
        assert_scores(model, saved(x, y, "csv"), model.predict_proba(rows))


def test_an_mlflow_signature_gives_the_names_the_order_and_the_types(saved, tmp_path):
    import mlflow

    x, y = table(VERSIONS)
    columns = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), [0]), remainder="passthrough")
    for name, model in {
        "array": linear(columns).fit(x.to_numpy(), y),
        "text": linear(FunctionTransformer(np.asarray), columns).fit(x, y),
    }.items():
        signature = mlflow.models.infer_signature(x, y)
        mlflow.sklearn.save_model(
            model,
            tmp_path / name,
            signature=signature,
            pip_requirements=[],
            serialization_format="cloudpickle",
        )
        victim, data = open_sources(
            Sources(
                tmp_path / name,
                saved(x[["amount", "code"]], y, "csv"),
                options=ModelOptions(trust_pickle=True),
            )
        )
        np.testing.assert_allclose(
            victim.logits(data.rows.x).softmax(dim=1), model.predict_proba(x.to_numpy())
        )


def test_xgboosts_marker_for_missing_values_is_kept_or_named(saved, tmp_path):
    x, y = table([-999.0, 0.5, 1.5, 2.5])
    x.loc[x.code > 0, "code"] = np.random.default_rng(1).normal(size=(x.code > 0).sum())
    y = np.where(x.code == -999, 1, x.code > 0)
    model = xgboost.XGBClassifier(n_estimators=5, n_jobs=1, missing=-999).fit(x, y)
    assert "-999" not in assert_scores(model, saved(x, y, "csv"), model.predict_proba(x))[1]
    model.save_model(path := tmp_path / "model.json")
    check = extractlab.check(path, saved(x, y, "csv"))
    assert "With -999 as a missing value" in check.warnings[0] and "missing=-999" in " ".join(check.notes)
    assert_scores(path, saved(x.replace(-999, np.nan), y, "csv"), model.predict_proba(x))


@pytest.mark.parametrize("form", ["cbm", "json", "object", "loaded", "mlflow"])
def test_catboost_is_checked_and_served_without_pickle(form, saved, served, tmp_path):
    import mlflow

    x, y = table(ZIPS)
    x["store"], y = (
        np.random.default_rng(1).choice([101, 205], ROWS),
        np.array(["no", "yes", "?!"])[y + (x.amount > 1)],
    )
    model, source = cats(cat_features=["code", "store"]).fit(x, y), tmp_path / "model"
    if form == "mlflow":
        mlflow.catboost.save_model(
            model, source, signature=mlflow.models.infer_signature(x), pip_requirements=[]
        )
    else:
        model.save_model(str(source), format="json" if form == "json" else "cbm")
    source = {"object": model, "loaded": form == "loaded" and cats().load_model(str(source))}.get(
        form, source
    )
    data = saved(x.iloc[:, ::-1], y, "csv")
    assert extractlab.check(source, data).accuracy == (model.predict(x).ravel() == y).mean()
    client, rows = served(source, data), x.assign(code=["99999", *x.code[1:]])
    assert_served(client, rows.to_dict("records"), model.predict_proba(rows))
    assert sorted(path.name for path in client.folder.glob("victim.*")) == [
        "victim.cbm",
        "victim.safetensors",
    ]


def test_catboosts_threshold_is_read_and_what_is_no_classifier_is_refused(saved, tmp_path):
    x, y = table([1.5, 2.5])
    (model := cats().fit(x.to_numpy(), y)).set_probability_threshold(0.2)
    assert extractlab.check(model, saved(x, y, "csv")).threshold == 0.2
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    model.save_model(str(path := tmp_path / "model.cbm"))
    path.write_bytes(path.read_bytes()[:-500])
    for source, cause in [
        (catboost.CatBoostRegressor(3, **quiet).fit(x, y), "no classifier: its loss is RMSE"),
        (cats(loss_function="MultiLogloss").fit(x, np.c_[y, 1 - y]), "Multi-label"),
        (cats(), "was not trained"),
        (path, "is damaged"),
    ]:
        with pytest.raises(InputError, match=cause):
            extractlab.check(source, saved(x, y, "csv"))


def test_an_onnx_graph_gets_text_as_it_is_spelt_and_large_integers_exactly(saved, tmp_path):
    from skl2onnx import to_onnx

    for values in (VERSIONS, IDS):
        x, y = table(values)
        x = x.astype({"amount": "float32"} | ({"code": object} if values is VERSIONS else {}))
        model = linear(one_hot()).fit(x, y)
        (path := tmp_path / "m.onnx").write_bytes(to_onnx(model, x[:1]).SerializeToString())
        for form in ("csv", "parquet"):
            assert extractlab.check(path, saved(x, y, form)).accuracy == model.score(x, y)


def test_a_workbook_is_read_with_its_types_below_a_title(saved, tmp_path):
    x, y = table(ZIPS)
    x["when"] = pd.date_range("2024-01-01", periods=ROWS, freq="h")
    hours = FunctionTransformer(lambda rows: rows.assign(when=rows.when.dt.hour))
    model = linear(hours, one_hot()).fit(x, y)
    with pd.ExcelWriter(path := tmp_path / "rows.xlsx") as book:
        x.assign(label=y).to_excel(book, sheet_name="Rows", startrow=2, startcol=1, index=False)
        book.sheets["Rows"]["A1"] = "Payments of January"
        x.to_excel(book, sheet_name="Old")
    _, said = assert_scores(model, path, model.predict_proba(x))
    assert "The sheet Rows was read, and not Old" in said and "The header is on row 3" in said
