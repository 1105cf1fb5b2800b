"""A table's categories at the endpoint: how they are matched, and who may see them. No Ray is started."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
import uvicorn
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from typer.testing import CliRunner

import extractlab
from extractlab.cli import app
from extractlab.data.loading import read_data
from extractlab.defenses.bundle import Bundle
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.errors import InputError
from extractlab.rows.columns import Column, ColumnType
from extractlab.rows.descriptions import ColumnInput, TableInput
from extractlab.rows.tables import Table
from extractlab.serve.fields import rows_of_columns
from extractlab.serve.keys import add_key
from extractlab.workflows.opening import Sources, open_sources

JOBS, ZIPS, ONLY_IN_DATA = ("Private", "Self-emp", "Café"), ("01234", "90210"), "ann@example.com"
ROW = {"years": 0.1, "employer": "Private", "postcode": "01234"}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    columns = {"employer": rng.choice(JOBS, 200), "postcode": rng.choice(ZIPS, 200)}
    x = pd.DataFrame({"years": rng.normal(size=200), **columns})
    return x, (x.years + 2 * (x.employer == "Private") + (x.postcode == "01234") > 1).astype(int)


def bundle_of(table, unknown):
    """It is not stored, so like a bundle of format 2 it has a category that only the data had."""
    (x, y), encoder = table, OneHotEncoder(handle_unknown=unknown)
    columns = make_column_transformer((encoder, ["employer", "postcode"]), remainder="passthrough")
    model = make_pipeline(columns, LogisticRegression()).fit(x, y)
    victim, _ = open_sources(Sources(model, table))
    years, employer, postcode = victim.inputs.columns
    schema = Table((years, employer.with_categories((*employer.categories, ONLY_IN_DATA)), postcode))
    return Bundle(victim.with_table(schema), UNDEFENDED, None)


@pytest.fixture(scope="module")
def lenient(table):
    return bundle_of(table, "ignore")


def predict(client, *changes, key=""):
    return client.post(
        "/predict", json={"input": [ROW | each for each in changes]}, headers={"X-API-Key": key}
    )


def test_other_spellings_get_the_same_answer_and_only_unknown_ones_are_counted(local_endpoint, lenient):
    client = local_endpoint(lenient)
    spellings = [{"employer": each} for each in (" Private", "private", "PRIVATE\t")] + [{"postcode": 1234}]
    unknown = [{"employer": "Public"}, {"employer": "Public", "postcode": 7}, {"employer": None}]
    exact, *answers = predict(client, {}, *spellings, *unknown).json()["probabilities"]
    assert [each == pytest.approx(exact) for each in answers] == [True] * 4 + [False] * 3
    metrics = client.get("/metrics").text
    assert 'extractlab_unknown_categories_total{column="employer",model="tiny"} 2.0' in metrics
    assert 'extractlab_unknown_categories_total{column="postcode",model="tiny"} 1.0' in metrics
    assert "Public" not in metrics


NAMES = st.sampled_from(
    ["Private", "private", "Self-emp", "self_emp", "Café", "Cafe\u0301", "01", "1", "NA", "?"]
)
CELLS = st.builds("{}{}{}".format, st.sampled_from(["", " "]), NAMES, st.sampled_from(["", "  "]))


def read_by_server(known, cells):
    rows = rows_of_columns(
        Table((Column("c", ColumnType.CATEGORY, tuple(known), listed=len(known), dtype="object"),)),
        [cells],
        1e30,
    )
    return rows.table.frame(torch.from_numpy(rows.x)).c.tolist()


@given(st.lists(NAMES, min_size=1, unique=True), st.lists(CELLS, min_size=1, max_size=8))
def test_the_server_matches_a_cell_as_a_file_does(tmp_path_factory, known, cells):
    cells, path = ["other", *cells], tmp_path_factory.getbasetemp() / "cells.csv"
    pd.DataFrame({"c": cells, "n": 1.5}).to_csv(path, index=False)
    takes = TableInput({0: ColumnInput(ColumnType.CATEGORY, tuple(known))}, names=("c", "n"))
    data = read_data(path, labelled=False).fit(takes).rows
    in_file = data.inputs.columns[0].cells(data.x[:, 0].numpy())
    for cell, read, answered in zip(cells, in_file, read_by_server(known, cells), strict=True):
        # JSON has types, so a client's text is never a missing value, nor a number that lost its zeros.
        is_retyped = read is None or (cell.strip(), read) == ("1", "01")
        assert answered == (cell if is_retyped else read)


@pytest.mark.parametrize(
    ("known", "sent", "read"),
    [
        ((10, 20), ["10", " 20.0", "30", 30.0], [10, 20, 30, 30]),
        ((False, True), [1, 0.0, "1"], [True, False, True]),
        (("01", "x"), [1, 2.0], ["01", "2"]),
    ],
)
def test_a_number_is_taken_as_the_columns_kind_whether_or_not_it_is_known(known, sent, read):
    assert repr(read_by_server(known, sent)) == repr(read)
    for wrong in ("ten", "inf") if "x" not in known else ([1],):
        with pytest.raises(InputError, match="'c' of row 1 must be"):
            read_by_server(known, [None, wrong])


def test_no_route_shows_a_category_but_to_an_operator(local_endpoint, table, tmp_path):
    keys, strict = tmp_path / "keys.txt", bundle_of(table, "error")
    alice, operator = add_key(keys, "alice", 9), add_key(keys, "ops", 0, operator=True)

    def everything(client, key=""):
        paths = ("/docs", "/openapi.json", "/v2", "/v2/models/tiny", "/metrics", "/usage", "/nowhere")
        values = (ONLY_IN_DATA.upper(), "unknown", 3, [], None)
        answers = [predict(client, {"employer": each}, key=key) for each in values]
        return "".join(
            each.text for each in [*answers, *(client.get(p, headers={"X-API-Key": key}) for p in paths)]
        )

    keyed, values = local_endpoint(strict, keys), (*JOBS, *ZIPS, ONLY_IN_DATA)
    for text in (everything(keyed, alice), everything(local_endpoint(strict))):
        assert f"refuses the category '{ONLY_IN_DATA.upper()}'" in text
        assert not [value for value in values if value in text]
    assert not [value for value in (*values, *ROW) if value in everything(keyed)]
    for text in (everything(keyed, operator), everything(local_endpoint(strict, shown=True))):
        assert all(value in text for value in values)
    shown = local_endpoint(strict, keys, shown=True)
    assert not [value for value in (*values, *ROW) if value in everything(shown)]


@contextmanager
def on_loopback(app):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        pool.submit(server.run, [listener])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True


def test_the_client_takes_the_categories_from_its_own_data(local_endpoint, lenient, table, workdir):
    x, y = table
    x.replace("Private", "private").assign(label=y).to_csv("rows.csv", index=False)
    with on_loopback(local_endpoint(lenient).app) as url:
        served = extractlab.check(url=url, data="rows.csv")
    assert served.accuracy > 0.95


@pytest.mark.parametrize("reads", ["labels", "probabilities"])
def test_a_served_table_is_extracted_within_the_budget(reads, local_endpoint, lenient, table, store, workdir):
    table[0].to_csv("rows.csv", index=False)
    with on_loopback(local_endpoint(lenient).app) as url:
        line = f"extract --url {url} --data rows.csv --reads {reads} --max-queries 600 --out copy"
        CliRunner().invoke(app, line.split(), catch_exceptions=False)
    record = json.loads((workdir / "copy/result.json").read_text())
    assert record["queries"] <= 600 and record["status"] == ("exact" if reads != "labels" else "approximate")
    assert extractlab.check("copy/model.safetensors", table).accuracy > 0.93
