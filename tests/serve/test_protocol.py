"""The endpoint's routes, without Ray."""

import asyncio
import gzip
import json
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from starlette.requests import Request

from extractlab.defenses.bundle import Bundle
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import make_defense, usual_defenses
from extractlab.models.architectures.mlp import mlp
from extractlab.models.threshold import DecisionThreshold
from extractlab.models.victim import Victim
from extractlab.rows.numbers import Numbers
from extractlab.serve import bodies, service
from extractlab.serve.errors import RequestError
from extractlab.serve.keys import add_key
from extractlab.tensor_coding import DATATYPES, LENGTH_HEADER, decode, encode, join_body, split_body

INFER = "/v2/models/tiny/infer"
ROW = [0, 1, 2, 3, 4, 5, 6, 7]
ALICE = {"Authorization": "Bearer alice-key"}


def message(**changes):
    return {"inputs": [{"name": "input", "shape": [1, 8], "datatype": "FP64", "data": ROW} | changes]}


def post(client, x, binary=True, path=INFER, headers=None, **fields):
    tensor, data = encode("input", x, binary)
    body, own = join_body({"inputs": [tensor], **fields}, [data] if binary else [])
    return client.post(path, content=body, headers=own | (headers or {}))


def outputs(response):
    assert response.status_code == 200, response.text
    fields, rest = split_body(response.content, response.headers.get(LENGTH_HEADER))
    found = {}
    for tensor in fields["outputs"]:
        size = tensor.get("parameters", {}).get("binary_data_size", 0)
        found[tensor["name"]] = decode(tensor["datatype"], tensor["shape"], tensor.get("data", rest[:size]))
        rest = rest[size:]
    assert not rest
    return found


def with_hook(bundle, hook):
    network = mlp((8, 3), dtype=torch.float64)
    network.register_forward_hook(lambda *_: hook())
    return replace(bundle, victim=Victim(network, "hooked"))


@given(
    st.sampled_from(list(DATATYPES.values())).flatmap(
        lambda dtype: arrays(dtype, array_shapes(min_side=0, max_side=3), elements={"allow_nan": False})
    ),
    st.booleans(),
)
def test_a_tensor_survives_either_encoding_exactly(array, binary):
    if not binary and not np.isfinite(array).all():
        return
    tensor, data = encode("x", array, binary)
    body, headers = join_body(tensor, [data] if binary else [])
    sent, rest = split_body(body, headers.get(LENGTH_HEADER))
    back = decode(sent["datatype"], sent["shape"], sent.get("data", rest))
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_health_and_metadata(local_endpoint, bundle):
    client = local_endpoint(replace(bundle, victim=replace(bundle.victim, inputs=Numbers(shape=(2, 4)))))
    assert client.get("/v2").json()["models"] == ["tiny"]
    assert client.get("/v2/health/live").json() == {"live": True}
    assert client.get("/v2/models/tiny/versions/1/ready").json() == {"name": "tiny", "ready": True}
    metadata = client.get("/v2/models/tiny")
    assert metadata.json()["inputs"] == [{"name": "input", "datatype": "FP64", "shape": [-1, 2, 4]}]
    assert metadata.json()["parameters"]["class_names"] == ["ant", "bée", "<cat>"]
    assert "ads" not in metadata.text
    for path in ("/v2/models/other", "/v2/models/other/ready", "/v2/models/tiny/versions/2", "/nowhere"):
        assert (client.get(path).status_code, list(client.get(path).json())) == (404, ["error"])
    assert client.post("/v2/models/other/infer", json=message()).status_code == 404


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_and_layout_gets_the_bundles_answer(local_endpoint, bundle, datatype):
    client = local_endpoint(replace(bundle, victim=replace(bundle.victim, inputs=Numbers(shape=(2, 4)))))
    x = np.random.default_rng(0).integers(5, size=(6, 2, 4)).astype(DATATYPES[datatype])
    expected = bundle.answer(torch.from_numpy(x.reshape(6, 8).astype(float))).probabilities.numpy()
    nested = client.post(INFER, json=message(shape=[6, 2, 4], datatype=datatype, data=x.tolist()))
    for response in (post(client, x), post(client, x.reshape(6, 8), binary=False), nested):
        np.testing.assert_allclose(outputs(response)["probabilities"], expected, rtol=1e-9)


@pytest.mark.parametrize("rows", [0, 3])
def test_requested_outputs_and_their_encodings(local_endpoint, bundle, rows):
    client, x = local_endpoint(bundle), np.ones((rows, 8))
    plain = post(client, x, id="é1", outputs=[{"name": "label"}])
    assert (plain.json()["id"], plain.json()["model_name"], list(outputs(plain))) == ("é1", "tiny", ["label"])
    asked = [{"name": "probabilities"}, {"name": "label", "parameters": {"binary_data": False}}]
    mixed = post(client, x, binary=False, outputs=asked, parameters={"binary_data_output": True})
    assert [(name, each.shape) for name, each in outputs(mixed).items()] == [
        ("probabilities", (rows, 3)),
        ("label", (rows,)),
    ]
    assert len(mixed.content) - int(mixed.headers[LENGTH_HEADER]) == rows * 3 * 8


@pytest.mark.parametrize(
    "defense",
    [*usual_defenses(), make_defense("ads", 3), make_defense("ads-c", 3, enforcement=0.5)],
    ids=repr,
)
def test_any_defense_answers_a_row_alone_as_in_a_batch(local_endpoint, bundle, user_files, defense):
    client, x = local_endpoint(replace(bundle, defense=defense)), user_files.x[:4]
    together = outputs(post(client, x))
    alone = np.concatenate([outputs(post(client, row[None]))["probabilities"] for row in x])
    np.testing.assert_allclose(alone, together["probabilities"], atol=1e-9)
    assert (together["label"] == together["probabilities"].argmax(axis=1)).all()


@pytest.mark.parametrize("labels_only", [False, True])
def test_the_label_is_the_decision_at_the_threshold(local_endpoint, user_files, labels_only):
    victim, x = Victim(mlp((8, 2), seed=0, dtype=torch.float64), "two"), user_files.x
    scores = victim.logits(torch.from_numpy(x)).softmax(dim=1)[:, 1]
    threshold = DecisionThreshold(probability=float(scores.quantile(0.1)), positive=1)
    names = {"class_names": ("no", "yes"), "labels_only": labels_only}
    client = local_endpoint(Bundle(victim, UNDEFENDED, None, threshold=threshold, **names))
    answer = client.post("/predict", json={"input": x.tolist()}).json()
    assert answer["label"] == outputs(post(client, x))["label"].tolist() != victim.label(x).tolist()
    assert answer["class_name"].count("yes") == sum(answer["label"]) == 360


def test_labels_only_gives_no_probabilities_by_any_route(local_endpoint, bundle):
    client, x = local_endpoint(replace(bundle, labels_only=True)), np.ones((2, 8))
    assert list(outputs(post(client, x))) == list(outputs(post(client, x[:0]))) == ["label"]
    assert post(client, x, outputs=[{"name": "probabilities"}]).status_code == 400
    assert set(client.post("/predict", json={"input": ROW}).json()) == {"label", "class_name"}
    assert "probabilities" not in client.get("/v2/models/tiny").text


def test_predict_takes_what_curl_sends_and_needs_a_name_among_several(local_endpoint, bundle):
    client = local_endpoint({"tiny": bundle, "other": bundle})
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    answer = client.post(
        "/predict?model=tiny", content=json.dumps({"input": [ROW, ROW]}), headers=form
    ).json()
    (label,) = bundle.victim.label(np.array([ROW], float))
    assert (answer["label"], answer["class_name"]) == ([label] * 2, [bundle.class_names[label]] * 2)
    assert "?model=" in client.post("/predict", json={"input": ROW}).json()["error"]
    assert client.post("/predict?model=tiny", json={"input": []}).json()["label"] == []
    for wrong in ([ROW, ROW[:7]], [ROW[:7]], [[True] * 8], "rows"):
        assert client.post("/predict?model=tiny", json={"input": wrong}).status_code == 400


def test_a_bad_request_gets_400_with_its_cause_and_is_not_charged(local_endpoint, bundle):
    client = local_endpoint(bundle, keys={"alice-key": 1})
    head = json.dumps(message(data=None, parameters={"binary_data_size": 64})).encode()
    cases = [
        (b"", "not valid JSON"),
        (b'{"inputs": [', "not valid JSON"),
        (b'{"id": "\xff"}', "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[" + b"[[]]," * 100_000 + b"[]]", "nested too deeply for rows of the shape [8]"),
        (b"[1]", "JSON object"),
        ({}, "inputs"),
        ({"inputs": message()["inputs"] * 2}, "inputs"),
        (message() | {"id": 7}, "id"),
        (message() | {"outputs": [{"name": "logits"}]}, "no output 'logits'"),
        (message() | {"outputs": [{"name": "label", "parameters": {"classification": 2}}]}, "classification"),
        (message(name="x" * 10_000), "named 'input'"),
        (message(shape=[8]), "takes [n, 8]"),
        (message(shape=[]), "takes [n, 8]"),
        (message(shape=[-1, 8]), "shape"),
        (message(shape=[True, 8]), "shape"),
        (message(shape=[10**12, 8]), "data has the shape [8]"),
        (message(data=[ROW[:4], ROW[4:]]), "data has the shape [2, 4]"),
        (message(data=[ROW[:5], ROW[5:]]), "ragged"),
        (message(data=json.loads("[" * 80 + "]" * 80)), "nested too deeply"),
        (message(data=None), "either data or"),
        (message(datatype="BYTES"), "datatype"),
        (message(datatype="INT32", data=[0.5] * 8), "not integers"),
        (message(datatype="UINT8", data=[-1] * 8), "range of UINT8"),
        (message(datatype="FP32", data=[1e39] * 8), "range of FP32"),
        (message(data=[10**400] * 8), "range of FP64"),
        (message(data=[1e300] * 8), "too large"),
        (message(data=[*ROW[1:], True]), "a boolean"),
        (message(data=[*ROW[1:], "1"]), "a string"),
        (message(data=[*ROW[1:], None]), "null"),
        (message(data=[*ROW[1:], [1]]), "a list"),
        (message(data=[*ROW[1:], float("nan")]), "NaN"),
        (message(data=[*ROW[1:], -float("inf")]), "infinity"),
        (head + np.full(8, np.nan).tobytes(), "NaN", {LENGTH_HEADER: str(len(head))}),
        (head + bytes(65), "binary_data_size", {LENGTH_HEADER: str(len(head))}),
        (head.replace(b"64}", b"63}") + bytes(63), "takes 64 bytes", {LENGTH_HEADER: str(len(head))}),
        (head + bytes(64), LENGTH_HEADER, {LENGTH_HEADER: "9999"}),
        (head + bytes(64), LENGTH_HEADER, {LENGTH_HEADER: "-1"}),
        (head, "not valid gzip", {"Content-Encoding": "gzip"}),
        (gzip.compress(head)[:-9], "whole gzip", {"Content-Encoding": "gzip"}),
    ]
    for body, cause, *headers in cases:
        content = body if isinstance(body, bytes) else json.dumps(body)
        response = client.post(INFER, content=content, headers=ALICE | dict(*headers))
        assert response.status_code == 400, cause
        assert cause in response.json()["error"]
        assert len(response.text) < 300
    assert client.post(INFER, json=message(), headers=ALICE).status_code == 200


def test_a_model_that_overflows_or_fails_gives_nothing_away(local_endpoint, bundle, caplog, monkeypatch):
    monkeypatch.setattr(service.logger, "propagate", True)  # importing Serve turns it off

    def fail():
        raise RuntimeError(f"logits were {torch.tensor(2469 / 2)}")

    steep = mlp((8, 3))
    torch.nn.init.constant_(steep[0].weight, 1e30)
    models = {"tiny": replace(bundle, victim=Victim(steep, "steep")), "broken": with_hook(bundle, fail)}
    client = local_endpoint(models, keys={"alice-key": 5})
    overflowed = post(client, np.full((1, 8), 1e20), headers=ALICE)
    failed = post(client, np.ones((1, 8)), path="/v2/models/broken/infer", headers=ALICE)
    assert (overflowed.status_code, failed.status_code) == (400, 500)
    assert "too large" in overflowed.text
    assert "RuntimeError" in caplog.text
    assert "1234.5" not in failed.text + caplog.text
    assert client.get("/usage", headers=ALICE).json()["spent"] == 0


def test_limits_hold_for_compressed_bodies_and_for_answers(local_endpoint, bundle):
    wide = replace(bundle, victim=Victim(mlp((8, 4096)), "wide"), defense=UNDEFENDED, class_names=None)
    client = local_endpoint(wide, max_body_mib=0.1)
    text = json.dumps(message()).encode()
    for encoding, compress in (("gzip", gzip.compress), ("deflate", zlib.compress)):
        headers = {"Content-Encoding": encoding}
        assert client.post(INFER, content=compress(text), headers=headers).status_code == 200
        assert client.post(INFER, content=compress(text + b" " * 2**20), headers=headers).status_code == 413
    assert client.post(INFER, content=text, headers={"Content-Encoding": "br"}).status_code == 415
    most = client.get("/v2/models/tiny").json()["parameters"]["max_rows"]
    refused = post(client, np.zeros((most + 1, 8), np.uint8))
    assert (most, refused.status_code) == (1024, 413)


@pytest.mark.parametrize(
    ("headers", "pause", "status", "chunks"),
    [([], 0, 413, 11), ([(b"content-length", b"1001")], 0, 413, 0), ([], 3600, 408, 1)],
)
def test_an_endless_or_stalled_body_is_not_read_to_its_end(monkeypatch, headers, pause, status, chunks):
    asked = []

    async def receive():
        asked.append(1)
        await asyncio.sleep(pause)
        return {"type": "http.request", "body": bytes(100), "more_body": True}

    if pause:
        monkeypatch.setattr(bodies, "STALL_SECONDS", 0.01)
    with pytest.raises(RequestError) as refused:
        asyncio.run(bodies.read_body(Request({"type": "http", "headers": headers}, receive), 1000))
    assert (refused.value.status, len(asked)) == (status, chunks)


def test_a_busy_model_leaves_health_answering_and_sheds_load(local_endpoint, bundle):
    release = threading.Event()
    client = local_endpoint(with_hook(bundle, lambda: release.wait(120) and None), max_pending=2)
    with ThreadPoolExecutor(5) as pool:
        done = as_completed([pool.submit(client.post, INFER, json=message()) for _ in range(5)])
        try:
            shed = [next(done).result() for _ in range(3)]
            assert client.get("/v2/health/ready").status_code == 200
        finally:
            release.set()
        assert [each.result().status_code for each in done] == [200, 200]
    assert {(each.status_code, each.headers["Retry-After"], *each.json()) for each in shed} == {
        (503, "1", "error")
    }
    assert client.post(INFER, json=message()).status_code == 200


def test_keys_and_budgets(local_endpoint, bundle, tmp_path):
    passes = []
    client = local_endpoint(with_hook(bundle, lambda: passes.append(1)), keys={"alice-key": 10, "bob-key": 1})
    x = np.ones((6, 8))
    for headers in ({}, {"Authorization": "Bearer alice-kez"}, {"Authorization": "Basic alice-key"}):
        refused = [post(client, x, headers=headers), client.get("/v2/models/tiny", headers=headers)]
        refused += [client.post("/predict", json={"input": ROW}, headers=headers)]
        assert {(each.status_code, "alice" in each.text) for each in refused} == {(401, False)}
    assert post(client, x, headers=ALICE).status_code == 200
    passes.clear()
    over = post(client, x, headers=ALICE)
    assert (over.status_code, "Retry-After" in over.headers, "4 rows left" in over.text) == (429, False, True)
    assert (post(client, x, headers=ALICE).status_code, passes) == (429, [])
    assert post(client, x[:4], headers={"X-API-Key": "alice-key"}).status_code == 200
    assert client.post("/predict", json={"input": ROW}, headers=ALICE).status_code == 429
    assert client.get("/usage", headers=ALICE).json() == {"budget": 10, "spent": 10, "remaining": 0}
    assert post(client, x[:1], headers={"Authorization": "bearer bob-key"}).status_code == 200
    operator = {"X-API-Key": add_key(tmp_path / "keys.txt", "ops", 0, operator=True)}
    metrics = client.get("/metrics", headers=operator).text
    assert 'extractlab_rows_total{model="tiny"} 11.0' in metrics
    assert 'extractlab_requests_total{model="tiny",status="429"} 3.0' in metrics
    assert "alice" not in metrics


def test_the_docs_are_served_whole_and_their_examples_work(local_endpoint, bundle):
    client = local_endpoint(bundle, keys={"alice-key": 10})
    assert "https://" not in client.get("/docs").text
    assert client.get("/static-offline-docs/swagger-ui-bundle.js").status_code == 200
    document = client.get("/openapi.json").json()
    posts = {path: each["post"] for path, each in document["paths"].items() if "post" in each}
    assert len(posts) == 3
    for path, operation in posts.items():
        values = {each["name"]: each["schema"].get("enum", [0])[0] for each in operation["parameters"]}
        example = operation["requestBody"]["content"]["application/json"]["example"]
        assert client.post(path.format(**values), json=example, headers=ALICE).status_code == 200
