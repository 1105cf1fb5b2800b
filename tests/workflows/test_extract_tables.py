"""`extract` and sweeps on tables with categories and missing values."""

import json

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from typer.testing import CliRunner

import extractlab
from extractlab.cli import app
from extractlab.errors import InputError

RNG, ROWS = np.random.default_rng(0), 900
X = pd.DataFrame(
    {
        "zip": RNG.choice(["01234", "07654", "NA"], ROWS),
        "amount": np.where(RNG.random(ROWS) < 0.1, np.nan, RNG.normal(size=ROWS)),
        "calls": RNG.poisson(3, ROWS),
    }
)
Y = (2 * (X.zip == "01234") + X.amount.fillna(-1) - 0.3 * X.calls + 0.3 * RNG.normal(size=ROWS) > 0).astype(
    int
)


@pytest.fixture(scope="module")
def linear():
    steps = (OneHotEncoder(), ["zip"]), (SimpleImputer(), ["amount"])
    return make_pipeline(make_column_transformer(*steps, remainder="passthrough"), LogisticRegression()).fit(
        X, Y
    )


@pytest.fixture
def files(workdir):
    model = lightgbm.LGBMClassifier(n_estimators=10, num_leaves=4, n_jobs=1, verbose=-1)
    model.fit(X.astype({"zip": "category"}), Y).booster_.save_model("model.txt")
    X.assign(left=Y).to_csv("rows.csv", index=False)
    return model


def test_a_linear_function_of_frames_is_solved_and_gets_only_frames_like_the_example(linear):
    seen = []

    def answer(frame):
        seen.append(frame)
        return linear.predict_proba(frame)

    copy = extractlab.extract(answer, reads="probabilities", inputs=X[:300])

    assert (copy.status, copy.queries) == ("exact", sum(map(len, seen))) and copy.queries < 300
    assert all(frame.dtypes.equals(X.dtypes) for frame in seen)
    np.testing.assert_allclose(
        copy.predict_proba(X[300:].iloc[:, ::-1]), linear.predict_proba(X[300:]), atol=1e-6
    )


def test_from_labels_a_copy_keeps_to_its_budget_and_is_never_exact(linear):
    copy = extractlab.extract(linear.predict, inputs=X[:300], max_queries=560)

    assert (copy.status, copy.queries) == ("approximate", 560)
    assert (copy.predict_proba(X[300:]).argmax(axis=1) == linear.predict(X[300:])).mean() > 0.95


def test_the_command_leaves_a_copy_that_is_read_as_a_model_and_goes_on_with_more_queries(
    files, store, workdir
):
    def extract(queries, *more):
        line = f"extract --model model.txt --data rows.csv --target left --max-queries {queries} --out copy"
        CliRunner().invoke(app, [*line.split(), *more], catch_exceptions=False)
        return json.loads((workdir / "copy/result.json").read_text())

    first, second = extract(280), extract(600)

    assert (first["queries"], second["queries"], second["status"]) == (280, 600, "approximate")
    assert {stage["name"] for stage in second["stages"]} == {"fitting", "verification"}
    others = X[X.zip != "01234"].iloc[:, ::-1]
    labels = files.predict(X.astype({"zip": "category"})[X.zip != "01234"])
    assert extractlab.check("copy/model.safetensors", others.assign(y=labels)).accuracy > 0.93
    with pytest.raises(InputError, match="--bounds is for real numbers"):
        extract(600, "--bounds", "0", "1")


SWEEPS = {
    "trained teacher": "kind: distillation\nname: n\ndata: {file: rows.csv, target: left}\nteacher: {}\n",
    "given teacher": "kind: distillation\nname: n\ndata: {file: rows.csv, target: left}\n"
    "teacher: {model: model.txt}\n",
    "extraction": "kind: extraction\nvictim: {model: model.txt, data: rows.csv, target: left}\n"
    "grid: {attack: hard, seeds: 0, max_queries: 600}",
}


@pytest.mark.parametrize("kind", SWEEPS)
def test_a_sweep_takes_a_table(kind, files, store, workdir, without_workers):
    brief = "{recipe: {epochs: 30}}"
    networks = f"proxy: {brief}\nstudent: {brief}\nseeds: 0\ngrids: [{{defense: ads-c, strength: 0.1}}]"
    (workdir / "s.yaml").write_text(f"format_version: 1\n{SWEEPS[kind]}{networks * (kind != 'extraction')}")

    CliRunner().invoke(app, ["sweep", "s.yaml", "--out", "out"], catch_exceptions=False)

    assert pd.read_csv("out/results.csv").agreement.min() > 0.9
    if kind == "trained teacher":
        assert (
            extractlab.check(
                next(workdir.glob("out/**/teacher.safetensors")), X.iloc[:, ::-1].assign(y=Y)
            ).accuracy
            > 0.9
        )
