"""Text through a bundle's server, the endpoint client and the gateway, with real servers on loopback."""

import gc
import json
from contextlib import ExitStack, chdir
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from hypothesis import given, settings
from hypothesis import strategies as st
from loopback_app import listening
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from skops.io import dump
from starlette.testclient import TestClient
from typer.testing import CliRunner

from extractlab import protect
from extractlab.cli import app as command
from extractlab.defenses.hashing import input_keys
from extractlab.models.training import Recipe
from extractlab.rows import corpus
from extractlab.serve.fields import LONGEST_FREE_TEXT, MOST_TEXT_ROWS
from extractlab.serve.keys import key_hash
from extractlab.serve.plan import plan
from extractlab.serve.routes import application
from extractlab.serve.service import Service
from extractlab.serve.settings import EndpointSettings
from extractlab.serve.usage import UsageTracker
from extractlab.targets.endpoint.private_texts import without_texts
from extractlab.tensor_coding import encode_cells, join_body

PLANTED = "Zebulon quaffs vexing marzipan"
AWKWARD = ["", " card ", "NA", "12", "я потерял карту", "卡丢了 💳", 'a "loan"\r\n[rate]\x00', "wire " * 5000]
KEY = {"Authorization": "Bearer the-clients-key"}


def run(*arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def has_planted(*things):
    """Whether any of the planted words is in these texts, or in a file in these folders."""
    files = (file for each in things if isinstance(each, Path) for file in each.rglob("*") if file.is_file())
    found = [*(each.encode() for each in things if isinstance(each, str)), *map(Path.read_bytes, files)]
    return any(word in each.lower() for word in PLANTED.lower().encode().split() for each in found)


@pytest.fixture(scope="module")
def data(intents, tmp_path_factory):
    """The flags for a file in which every text, and so every row that is sent, has the planted phrase."""
    path = tmp_path_factory.mktemp("data") / "intents.csv"
    intents.assign(message=intents.message + f" {PLANTED}").to_csv(path, index=False)
    return "--data", path, "--target", "intent"


@pytest.fixture(scope="module")
def home(tmp_path_factory, new_store):
    """The folder for all that this module's commands write, which is searched for the planted phrase."""
    folder = tmp_path_factory.mktemp("home")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", new_store(folder / "mlflow.db"))
        patch.setattr(Recipe, "for_rows", partial(Recipe.for_rows, min_steps=30, min_epochs=1))
        yield folder


@pytest.fixture(scope="module")
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def defend(home, data, intent_model, tmp_path_factory):
    dump(intent_model, model := tmp_path_factory.mktemp("model") / "intents.skops")

    def bundle(name, *flags, source=("--model", model)):
        if not (home / name).exists():
            assert not has_planted(run("defend", *source, *data, "--out", home / name, *flags))
        return home / name

    return bundle


def keys(folder):
    (path := Path(f"{folder}.keys")).write_text(
        f"the-clients-key 1000000\nanother-clients-key 1000000\nsha256:{key_hash('op')} 0 name=op operator\n"
    )
    return path


@pytest.fixture(scope="module")
def served(stack):
    """`served(folder)`: a client of that bundle's routes, without Ray."""

    def start(folder):
        planned = plan(EndpointSettings(models={"m": {"bundle": str(folder)}}, keys=keys(folder)))
        tracker = UsageTracker(*planned.tracker_arguments)

        async def call_tracker(method, *arguments):
            return getattr(tracker, method)(*arguments)

        service = Service([planned.models[0].load("cpu")], call_tracker, True, planned.settings)
        client = stack.enter_context(TestClient(application(service), headers=KEY))
        stack.callback(client.portal.call, service.transport.close)
        return client

    return start


@pytest.fixture(scope="module")
def plain(defend, served):
    return served(defend("plain", "--defense", "none"))


@pytest.fixture(scope="module")
def upstream(stack, intent_model):
    """The routes of several servers of text. A refusal quotes the request, as FastAPI's and MLflow's do."""
    app = FastAPI()

    def scores(texts):
        if not (isinstance(texts, list) and all(isinstance(each, str) for each in texts)):
            raise TypeError
        app.seen = texts
        return intent_model.predict_proba(texts).tolist()

    def ranked(texts):
        rows = (sorted(zip(row, intent_model.classes_, strict=True), reverse=True) for row in scores(texts))
        return [[{"label": label, "score": score} for score, label in row] for row in rows]

    def pipeline(inputs, parameters={}):  # noqa: B006
        rows = ranked([inputs] if isinstance(inputs, str) else inputs)
        if "top_k" not in parameters:
            return [row[0] for row in rows]
        rows = [row[: parameters["top_k"]] for row in rows]
        return rows[0] if isinstance(inputs, str) else rows

    def embeddings(inputs, **_):
        if isinstance(inputs, str):
            return ranked([inputs])[0]
        if isinstance(inputs[0], str):  # one text, or a pair
            return ranked([" ".join(inputs) if len(inputs) <= 2 else None])[0]
        return ranked([text for (text,) in inputs])

    def mlflow(inputs=None, dataframe_split=None, **_):  # a vectoriser iterates over a table's names
        return {"predictions": scores(inputs or dataframe_split["columns"])}

    def tensors(inputs, **_):
        ((name, texts),) = [(each["name"], each["data"]) for each in inputs]
        found = {"name": "scores", "datatype": "FP64", "shape": [len(texts), 3]}
        return {"outputs": [found | {"data": np.ravel(scores({"TEXT": texts}[name])).tolist()}]}

    routes = {
        "/models/org/intents": pipeline,
        "/tei/predict": embeddings,
        "/invocations": mlflow,
        "/v2/models/m/infer": tensors,
        "/v1/models/m:predict": lambda instances: {"predictions": scores(instances)},
        "/one": lambda query: {"echo": query, "probabilities": scores([query])[0]},
        "/many": lambda queries: {"probabilities": scores(queries)},
    }

    @app.post("/predictions/m")
    async def torchserve(request: Request):
        return dict(zip(intent_model.classes_, scores([(await request.body()).decode()])[0], strict=True))

    @app.post("/{path:path}")
    async def respond(request: Request):
        try:
            return JSONResponse(routes[request.url.path](**await request.json()))
        except (TypeError, KeyError, ValueError):
            return Response(f"Cannot read {await request.json()}", 422)

    @app.get("/tei/info")
    async def info():
        return {"model_type": {"classifier": {}}, "max_client_batch_size": 32}

    @app.get("/v2")
    @app.get("/v2/models/m")
    async def metadata():
        return {
            "name": "m",
            "inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [-1, 1]}],
            "outputs": [],
        }

    app.url = stack.enter_context(listening(app))
    return app


def test_every_route_gives_the_models_own_probabilities(plain, intent_model):
    expected, count = intent_model.predict_proba(AWKWARD), len(AWKWARD)
    found = [
        plain.post("/predict", json={"input": rows}).json()["probabilities"]
        for rows in (AWKWARD, [[each] for each in AWKWARD], [{"body": each} for each in AWKWARD])
    ]
    for binary in (False, True):
        tensor, data = encode_cells("any", "BYTES", [count], AWKWARD, binary)
        body, headers = join_body({"inputs": [tensor]}, [data] * binary)
        reply = plain.post("/v2/models/m/infer", content=body, headers=headers).json()
        found.append(np.reshape(reply["outputs"][1]["data"], (count, 3)))
    listed = plain.post("/models/m", json={"inputs": AWKWARD}).json()
    assert all(row == sorted(row, key=lambda each: -each["score"]) for row in listed)
    found.append([[each["score"] for each in sorted(row, key=lambda each: each["label"])] for row in listed])
    for each in found:
        np.testing.assert_allclose(each, expected, rtol=0, atol=1e-9)
    ((top,),) = plain.post("/", json={"inputs": "stolen card", "parameters": {"top_k": 1}}).json()
    assert top["label"] == "card"
    assert "/models/{name}" in plain.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/predict", {"input": [PLANTED.ljust(LONGEST_FREE_TEXT + 1)]}, 400, "limit of 100000 for one text"),
        (
            "/predict",
            {"input": [PLANTED.ljust(LONGEST_FREE_TEXT)] * 11},
            413,
            "characters are over the limit",
        ),
        ("/", {"inputs": [PLANTED] * (MOST_TEXT_ROWS + 1)}, 413, "rows are over the limit"),
        ("/predict", {"input": [f"{PLANTED} \ud83d"]}, 400, "surrogate"),
        ("/predict", {"input": [f"\udc00 {PLANTED}"]}, 400, "surrogate"),
        ("/predict", {"input": [PLANTED, 4503599627370]}, 400, "must be a string"),
        ("/predict", {"input": [PLANTED, None]}, 400, "missing value"),
        ("/", {"inputs": PLANTED, "parameters": {"function_to_apply": "none"}}, 400, "function_to_apply"),
        ("/", {"inputs": [[PLANTED, "b"]]}, 400, "no pairs of texts"),
        ("/", {"inputs": {"text": PLANTED, "text_pair": "b"}}, 400, "a text, or a list"),
    ],
)
def test_a_refusal_names_its_cause_and_not_the_text(plain, path, body, status, cause):
    reply = plain.post(path, content=json.dumps(body))
    assert (reply.status_code, cause in reply.text, has_planted(reply.text)) == (status, True, False)


def test_a_server_forgets_texts_and_shows_none(plain, home, caplog):
    def send(start):
        texts = [f"{PLANTED} {number}" for number in range(start, start + 500)]
        assert plain.post("/predict", json={"input": texts}).status_code == 200
        gc.collect()
        return len(corpus._KEPT)

    assert send(0) >= send(500) >= send(1000)
    pages = ("/metrics", "/v2/models/m", "/openapi.json")
    shown = [plain.get(page, headers={"Authorization": "Bearer op"}).text for page in pages]
    assert "unlike_data" in Path(f"{home}/plain.keys.ledger.alerts").read_text()
    assert not has_planted(home, caplog.text, *shown)


def test_ads_c_and_a_mark_keep_the_label_in_any_batch(defend, served, intents, intent_model, home):
    client, texts = (
        served(defend("marked", "--defense", "ads-c", "--mark", "--register", "m")),
        [*intents.message[:40], *AWKWARD],
    )

    def answers(texts, **headers):
        return np.array(
            client.post("/predict", json={"input": texts}, headers=headers).json()["probabilities"]
        )

    clean, found = intent_model.predict_proba(texts), answers(texts)
    assert (found.argmax(axis=1) == clean.argmax(axis=1)).all() and np.abs(found - clean).max() > 0.05
    np.testing.assert_allclose(answers(texts[5:7]), found[5:7], atol=1e-7)
    assert np.abs(answers(texts, Authorization="Bearer another-clients-key") - found).max() > 1e-4
    assert not has_planted(home)


def test_two_codes_that_float32_cannot_tell_apart_get_different_noise():
    codes = torch.tensor([[2.0**50], [2.0**50 + 1]], dtype=torch.float64)
    assert len(input_keys(codes, b"secret").unique()) == 1
    assert len(input_keys(codes, b"secret", exactly=True).unique()) == 2


@pytest.fixture(scope="module")
def tickets(intents, tmp_path_factory):
    """A table with text, a category and a number, its model, and the flags for both."""
    rows = intents.assign(channel=np.resize(["app", "mail"], len(intents)), age=np.arange(len(intents)) % 70)
    steps = make_column_transformer(
        (TfidfVectorizer(), "message"), (OneHotEncoder(), ["channel"]), ("passthrough", ["age"])
    )
    model = make_pipeline(steps, LogisticRegression(max_iter=500)).fit(
        rows.drop(columns="intent"), rows.intent
    )
    folder = tmp_path_factory.mktemp("tickets")
    rows.assign(message=rows.message + f" {PLANTED}").to_csv(folder / "rows.csv", index=False)
    dump(model, folder / "model.skops")
    return model, ("--model", folder / "model.skops"), ("--data", folder / "rows.csv", "--target", "intent")


def test_text_as_a_column_is_served_and_can_be_put_behind_a_gateway(
    tickets, served, home, stack, monkeypatch
):
    model, source, data = tickets
    run("defend", *source, *data, "--defense", "none", "--out", home / "tickets")
    client, rows = (
        served(home / "tickets"),
        [{"message": each, "channel": "app", "age": 30} for each in AWKWARD],
    )
    monkeypatch.setenv("EXTRACTLAB_API_KEY", "the-clients-key")
    url = stack.enter_context(listening(served(home / "tickets").app))
    said = run(
        "defend",
        "--url",
        f"{url}/predict",
        *data,
        "--defense",
        "none",
        "--max-queries",
        900,
        "--out",
        home / "front",
    )
    for each in (client, served(home / "front")):
        found = each.post("/predict", json={"input": rows}).json()["probabilities"]
        np.testing.assert_allclose(found, model.predict_proba(pd.DataFrame(rows)), atol=1e-9)
    assert not has_planted(home, said)


def _tensor(texts):
    return {"inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [len(texts), 1], "data": texts}]}


SERVERS = {  # the URL's path and flags, the gateway's path, and a client's body for some texts
    "pipeline": (["/models/org/intents"], "/models/org/intents", lambda texts: {"inputs": texts}),
    "embeddings": (["/tei/predict"], "/tei/predict", lambda texts: {"inputs": [[each] for each in texts]}),
    "mlflow": (["/invocations"], "/invocations", lambda texts: {"inputs": texts}),
    "v2": (["/v2/models/m"], "/v2/models/m/infer", _tensor),
    "v1": (["/v1/models/m:predict"], "/v1/models/m:predict", lambda texts: {"instances": texts}),
    "torchserve": (["/predictions/m"], "/predictions/m", None),
    "one": (["/one", "--request", '{"query": {{text}}}'], "/one", lambda texts: {"query": texts[0]}),
    "many": (["/many", "--request", '{"queries": {{texts}}}'], "/many", lambda texts: {"queries": texts}),
}


@pytest.fixture(scope="module")
def gateway(upstream, defend):
    def bundle(server, name=None, flags=("--defense", "none")):
        path, *more = SERVERS[server][0]
        return defend(
            name or server, *flags, "--max-queries", 900, source=("--url", upstream.url + path, *more)
        )

    return bundle


@pytest.mark.parametrize("server", SERVERS)
def test_check_reads_each_kind_of_server_and_shows_no_text(server, upstream, data, home):
    path, *flags = SERVERS[server][0]
    said = run("check", "--url", upstream.url + path, *flags, *data)
    assert "Outputs:  probabilities" in said and "Sent:     16 rows" in said and "[text]" in said
    assert int(said.partition("Accuracy: ")[2].split()[0]) >= 13 and not has_planted(said)


@pytest.mark.parametrize("server", ["pipeline", "embeddings", "mlflow", "v2", "torchserve", "many"])
def test_a_gateway_passes_texts_and_answers_unchanged(server, gateway, served, upstream, home):
    client, (_, path, body) = served(gateway(server)), SERVERS[server]
    for texts in [AWKWARD] if body else [[each] for each in AWKWARD]:
        request = {"json": body(texts)} if body else {"content": texts[0].encode()}
        found = client.post(path, **request).json()
        assert upstream.seen == texts
        assert found == TestClient(upstream).post(path, **request).json()
    assert not has_planted(home)


@pytest.mark.parametrize("server", ["pipeline", "embeddings"])
@pytest.mark.parametrize("parameters", [{}, {"top_k": 2}, {"top_k": None}])
def test_a_gateway_lays_out_its_reply_as_its_upstream_does(server, parameters, gateway, served, upstream):
    client, (_, path, body) = served(gateway(server)), SERVERS[server]
    for request in ({"inputs": "lost pin"}, {"inputs": ["lost pin"]}, body(["lost pin", "iban fee"])):
        request |= {"parameters": parameters}
        assert client.post(path, json=request).json() == TestClient(upstream).post(path, json=request).json()


def test_protect_sorts_the_defended_scores_anew(gateway, upstream, intents, intent_model):
    folder, texts = gateway("pipeline", "defended", ("--defense", "ads-c")), list(intents.message[:100])
    with TestClient(protect(upstream, folder, keys(folder)), headers=KEY) as client:
        rows = client.post("/models/org/intents", json={"inputs": texts, "parameters": {"top_k": 3}}).json()
    assert all(row == sorted(row, key=lambda each: -each["score"]) for row in rows)
    found = np.array([[each["label"] for each in row] for row in rows])
    clean = intent_model.classes_[np.argsort(-intent_model.predict_proba(texts), axis=1)]
    assert (found[:, 0] == clean[:, 0]).all() and (found != clean).any()


def test_a_gateway_keeps_no_text_to_test_its_upstream(gateway, served):
    client, text = served(gateway("many")), f"Only a client says {PLANTED}"
    (code,) = corpus.Corpus().add([text])
    gc.disable()  # a server collects cycles too seldom to rely on that
    try:
        for texts in ([text] * 200, ["card"] * 1000):  # too large to be answered on the event loop
            assert client.post("/many", json={"queries": texts}).status_code == 200
        with pytest.raises(LookupError):
            corpus.texts_of([code])
    finally:
        gc.enable()


def test_a_refusal_that_quotes_the_rows_is_shown_without_them(upstream, data, home):
    arguments = [
        "check",
        "--url",
        f"{upstream.url}/one",
        "--request",
        '{"wrong": {{texts}}}',
        *map(str, data),
    ]
    result = CliRunner().invoke(command, arguments)
    said = result.output + str(result.exception)
    assert "Cannot read" in said and not has_planted(said)


@settings(max_examples=25)
@given(st.lists(st.text(max_size=20).map(lambda text: f"{text} {PLANTED}"), min_size=1, max_size=4))
def test_texts_are_hidden_in_any_quoting(texts):
    for said in (
        json.dumps(texts),
        json.dumps(texts, ensure_ascii=False),
        repr(texts),
        f"{texts[0][:-9]}...",
    ):
        assert not has_planted(without_texts(said, texts))
