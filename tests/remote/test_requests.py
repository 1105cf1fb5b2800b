"""Servers that are strict about what they take, as their documentation and their source describe them."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import softmax

import extractlab
from extractlab.errors import InputError

SOURCE = np.random.default_rng(0)
WEIGHTS, X = SOURCE.normal(size=(4, 3)), SOURCE.normal(size=(300, 4)).round(3)
PIXEL_WEIGHTS, PIXELS = (
    SOURCE.normal(size=(6 * 8 * 3, 3)),
    SOURCE.integers(256, size=(90, 6, 8, 3), dtype="u1"),
)
GAPPY = np.where(np.arange(300)[:, None] % 50 == [49, -1, -1, -1], np.nan, X)
TYPES = {"FP32": "<f4", "FP64": "<f8", "INT32": "<i4", "UINT8": "u1", "BOOL": "?"}


def scores(x):
    return softmax(np.nan_to_num(np.array(x, float), nan=3) @ WEIGHTS, axis=-1)


def of_pictures(pixels):
    """It takes only (n, 6, 8, 3), from 0 to 255."""
    if np.shape(pixels)[1:] != PIXELS.shape[1:]:
        raise ValueError("The shape is wrong")
    return softmax((np.reshape(pixels, (len(pixels), -1)) / 255 - 0.5) @ PIXEL_WEIGHTS, axis=-1)


def of_files(files):
    return of_pictures(np.array([Image.open(io.BytesIO(each), formats=["PNG"]) for each in files]))


def png_or_refusal(files):
    try:
        return of_files(files)
    except OSError as error:
        raise ValueError(error) from None


@pytest.fixture
def photos():
    for number, (pixels, p) in enumerate(zip(PIXELS, of_pictures(PIXELS), strict=True)):
        Path(folder := f"photos/{p.argmax()}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"{folder}/{number}.png")
    return "photos"


def table():
    frame = pd.DataFrame({"a": GAPPY[:, 0], "b": (3 * X[:, 1]).astype(int), "c": X[:, 2] > 0})
    frame["d"] = np.where(X[:, 3] > 0, "café", "shop")
    return frame.assign(y=of_columns(frame).argmax(axis=1))


def of_columns(columns):
    return scores(np.column_stack([*(columns[name] for name in "abc"), np.array(columns["d"]) == "café"]))


def stated(name, datatype, *shape):
    return {"name": name, "datatype": datatype, "shape": shape}


def decoded(tensor):
    """Triton takes neither null nor base64, so this takes only binary tensors."""
    data, cells = tensor["bytes"], []
    if tensor["datatype"] != "BYTES":
        return np.frombuffer(data, TYPES[tensor["datatype"]]).reshape(tensor["shape"])
    while data:
        cells.append(data[4 : (end := 4 + int.from_bytes(data[:4], "little"))])
        data = data[end:]
    return cells


@pytest.fixture
def triton(api):
    def start(model, *inputs, **config):
        def metadata(path):
            if path == "/v2":
                return {"name": "triton", "extensions": ["binary_tensor_data", "model_configuration"]}
            return config if path.endswith("/config") else {"inputs": inputs}

        def answer(request):
            p = model(**{tensor["name"]: decoded(tensor) for tensor in request["inputs"]})
            return {"outputs": [stated("output__0", "FP32", *p.shape) | {"data": p.ravel()}]}

        start.server = api(answer, metadata)
        return f"{start.server.url}/v2/models/m"

    return start


def assert_right(found, rows_sent=16):
    assert (found.accuracy, found.rows, found.outputs, found.warnings) == (1, 16, "probabilities", ())
    assert found.rows_sent == rows_sent


@pytest.mark.parametrize("shape", [(-1, 6, 8, 3), (-1, -1, -1, 3), (1, 6, 8, 3), (6, 8, 3)])
@pytest.mark.parametrize("datatype", ["FP32", "UINT8"])
def test_photos_go_pixel_by_pixel_to_a_model_that_states_so(triton, photos, shape, datatype):
    url = triton(lambda x: of_pictures(x.reshape(-1, *x.shape[-3:])), stated("x", datatype, *shape))
    assert_right(extractlab.check(url=url, data=photos))


def test_arrays_go_channel_by_channel_and_normalised(triton):
    mean, std = (0.4, 0.5, 0.6), (0.1, 0.2, 0.3)
    url = triton(
        lambda x: of_pictures(255 * (x.transpose(0, 2, 3, 1) * std + mean)), stated("x", "FP32", -1, 3, 6, 8)
    )
    data = (PIXELS, of_pictures(PIXELS).argmax(axis=1))
    assert "Pixels are sent from 0 to 255" in " ".join(extractlab.check(url=url, data=data).notes)
    assert_right(extractlab.check(url=url, data=data, scale=255, mean=mean, std=std))
    with pytest.raises(InputError, match="need --scale"):
        extractlab.check(url=url, data=data, mean=mean, std=std)
    with pytest.raises(InputError, match="Leave out --layout"):
        extractlab.check(url=url, data=data, layout="NHWC")


def test_photos_are_brought_to_the_stated_size(triton, photos):
    url = triton(lambda x: softmax(x[:, 0, :3, 0], axis=1), stated("x", "FP32", -1, 12, 16, 1))
    assert "stretched to 12×16" in " ".join(extractlab.check(url=url, data=photos).notes)


def test_a_picture_file_goes_as_its_own_bytes(triton, photos):
    assert_right(extractlab.check(url=triton(png_or_refusal, stated("files", "BYTES", -1, 1)), data=photos))
    url = triton(lambda x: png_or_refusal(list(map(bytes, x))), stated("x", "UINT8", -1, -1))
    assert_right(extractlab.check(url=url, data=photos), 32)


def test_a_missing_value_is_nan_in_a_binary_tensor(triton):
    url = triton(scores, stated("x", "FP32", -1, 4))
    assert_right(extractlab.check(url=url, data=(GAPPY, scores(GAPPY).argmax(axis=1))))
    assert np.isnan(decoded(triton.server.seen[0][0]["inputs"][0])).any()
    with pytest.raises(InputError, match="NaN"):
        extractlab.check(url=triton(scores, stated("x", "INT32", -1, 4)), data=(GAPPY, np.arange(300) % 3))


def test_each_column_has_its_stated_type(triton):
    def model(a, b, c, d):
        return of_columns({"a": a, "b": b, "c": c, "d": [each.decode() for each in d]})

    inputs = [stated(*each, -1, 1) for each in zip("dcba", ("BYTES", "BOOL", "INT32", "FP32"), strict=True)]
    assert_right(extractlab.check(url=triton(model, *inputs), data=table(), target="y"))
    inputs[0]["datatype"] = "INT32"
    with pytest.raises(InputError, match="column d has text"):
        extractlab.check(url=triton(model, *inputs), data=table(), target="y")


def test_an_optional_input_is_left_out_and_the_largest_batch_is_kept_to(triton):
    inputs = stated("x", "FP32", -1, 4), stated("temperature", "FP32", -1, 1)
    url = triton(scores, *inputs, max_batch_size=6, input=[{"name": "temperature", "optional": True}])
    assert_right(extractlab.check(url=url, data=(X, scores(X).argmax(axis=1))))
    assert [request["inputs"][0]["shape"][0] for request, _ in triton.server.seen] == [6, 6, 4]


def test_an_output_that_is_listed_but_not_sent_is_asked_for(api):
    def answer(request):
        p = scores(np.reshape(request["inputs"][0]["data"], (-1, 4)))
        outputs = {"label": ("INT64", p.argmax(axis=1)), "extra": ("FP32", p.ravel())}
        names = [each["name"] for each in request.get("outputs", [{"name": "label"}])]
        return {
            "outputs": [stated(n, outputs[n][0], outputs[n][1].size) | {"data": outputs[n][1]} for n in names]
        }

    outputs = [stated("label", "INT64", -1), stated("extra", "FP32", -1)]
    server = api(answer, {"inputs": [stated("x", "FP32", -1, 4)], "outputs": outputs})
    assert_right(extractlab.check(url=f"{server.url}/v2/models/m", data=(X, scores(X).argmax(axis=1))), 32)


def signatures(**inputs_by_signature):
    def tensors(inputs):
        return {
            name: {"dtype": f"DT_{kind}", "tensor_shape": {"dim": [{"size": str(size)} for size in shape]}}
            for name, (kind, *shape) in inputs.items()
        }

    listed = {
        name: {"inputs": tensors(each), "outputs": {"y": {}}} for name, each in inputs_by_signature.items()
    }
    listed["__saved_model_init_op"] = {"inputs": {}, "outputs": {}}
    metadata = {"metadata": {"signature_def": {"signature_def": listed}}}
    return lambda path: metadata if path == "/v1/models/m/metadata" else None


def typed(values, *kinds):
    """TensorFlow Serving takes neither 12.0 for an integer, nor null for any number."""
    if not set(map(type, np.array(values, object).ravel())) <= set(kinds):
        raise TypeError("JSON Value is not of expected type")
    return np.array(values)


@pytest.mark.parametrize(
    ("metadata", "rows_sent"), [(signatures(serving_default={"x": ("UINT8", -1, 6, 8, 3)}), 16), (None, 80)]
)
def test_tensorflow_serving_gets_whole_pixels_in_its_layout(api, photos, metadata, rows_sent):
    server = api(lambda request: {"predictions": of_pictures(typed(request["instances"], int))}, metadata)
    assert_right(extractlab.check(url=f"{server.url}/v1/models/m:predict", data=photos), rows_sent)


@pytest.mark.parametrize("metadata", [signatures(serving_default={"x": ("FLOAT", -1, 4)}), None])
def test_tensorflow_serving_gets_nan_for_a_missing_value(api, metadata):
    server = api(lambda request: {"predictions": scores(typed(request["instances"], float))}, metadata)
    found = extractlab.check(
        url=f"{server.url}/v1/models/m:predict", data=(GAPPY, scores(GAPPY).argmax(axis=1))
    )
    assert_right(found, sum(len(request["instances"]) for request, _ in server.seen))
    assert np.isnan(server.seen[-1][0]["instances"]).any()


def test_tensorflow_serving_gets_the_columns_of_its_only_signature(api):
    def answer(request):
        rows = {"serve": request["instances"]}[request["signature_name"]]
        assert set(rows[0]) == set("abcd")
        kinds = {"a": float, "b": int, "c": float, "d": str}
        columns = {name: typed([row[name][0] for row in rows], kind) for name, kind in kinds.items()}
        return {"predictions": of_columns(columns)}

    inputs = {
        name: (kind, -1, 1) for name, kind in zip("abcd", ("FLOAT", "INT64", "FLOAT", "STRING"), strict=True)
    }
    url = f"{api(answer, signatures(serve=inputs)).url}/v1/models/m"
    assert_right(extractlab.check(url=url, data=table().assign(unused=X[:, 0]), target="y"))


def test_tensorflow_serving_gets_a_file_in_base64(api, photos):
    def answer(request):
        return {"predictions": of_files([base64.b64decode(each["b64"]) for each in request["instances"]])}

    server = api(answer, signatures(serving_default={"image_bytes": ("STRING", -1)}))
    assert_right(extractlab.check(url=f"{server.url}/v1/models/m:predict", data=photos))


def test_another_signature_is_asked_for_scores_and_an_embedding_is_not_taken_for_them(api):
    def answer(request):
        p = scores(x := np.array(request["instances"]))
        by_signature = {None: p.argmax(axis=1), "embed": np.hstack([x, -x]), "soft": p}
        return {"predictions": by_signature[request.get("signature_name")]}

    inputs, data = {"x": ("FLOAT", -1, 4)}, (X, scores(X).argmax(axis=1))
    server = api(answer, signatures(serving_default=inputs, embed=inputs, soft=inputs))
    assert_right(extractlab.check(url=f"{server.url}/v1/models/m:predict", data=data), 48)
    server = api(answer, signatures(serving_default=inputs, embed=inputs))
    found = extractlab.check(url=f"{server.url}/v1/models/m:predict", data=data)
    assert found.outputs == "labels"
    assert "also gives embed" in found.warnings[0]


def test_torchserve_gets_one_file_and_may_answer_in_plain_text(api, photos):
    server = api(
        lambda file: {str(k): p for k, p in sorted(enumerate(of_files([file])[0]), key=lambda x: -x[1])[:2]}
    )
    assert_right(extractlab.check(url=f"{server.url}/predictions/m", data=photos))
    server = api(lambda row: f"kind {scores(row).argmax()}".encode())
    data = (X, np.array([f"kind {k}" for k in scores(X).argmax(axis=1)]))
    assert extractlab.check(url=f"{server.url}/predictions/m/1.0", data=data).accuracy == 1


def test_scores_beside_the_label_or_the_predictions_are_read(api):
    def answer(request):
        p = scores(request["instances"])
        return {"predictions": p.argmax(axis=1), "more": {"p": p}}

    server, data = api(answer), (X, scores(X).argmax(axis=1))
    assert_right(extractlab.check(url=f"{server.url}/v1/models/m:predict", data=data))
    assert_right(
        extractlab.check(url=server.url, data=data, request='{"instances": {{rows}}}', label="predictions")
    )


def test_an_audit_prices_unnamed_probabilities_and_resumes(api, attackers, brief_effort):
    def answer(request):
        return {"predictions": [{"label": p.argmax(), "output__1": p} for p in scores(request["instances"])]}

    attackers("hard", "linear_odds")
    server = api(answer)
    options = {"url": f"{server.url}/v1/models/m:predict", "quick": True, "workers": 0, "out": "run"}
    for budget in (600, 900):
        report = extractlab.audit(data=(X, scores(X).argmax(axis=1)), max_queries=budget, **options)
        assert "probabilities" in {each["serving"] for each in report.summary["prices"]}
    assert json.loads(Path("run/queries.json").read_text())["queries"] == sum(
        len(request["instances"]) for request, _ in server.seen
    )


def test_an_output_that_no_attack_read_passes_no_requirement(api, attackers, brief_effort):
    def answer(request):
        x = np.array(request["instances"])
        return {"predictions": [{"label": scores(row).argmax(), "embedding": np.tanh(row)} for row in x]}

    attackers("hard", "linear")
    url, data = f"{api(answer).url}/v1/models/m:predict", (X, scores(X).argmax(axis=1))
    options = {
        "url": url,
        "data": data,
        "quick": True,
        "workers": 0,
        "max_queries": 600,
        "require": {"faithful": 2},
    }
    report = extractlab.audit(**options, out="run")
    assert "also gives embedding" in " ".join(report.warnings)
    assert "No attack read the outputs beside the label" in report.unmet[0]
    assert not extractlab.audit(**options, label="label", out="named").unmet


@pytest.mark.parametrize(
    "answer",
    [
        lambda p: (p.argmax(axis=1), p),
        lambda p: {"label": p.argmax(axis=1), "out": p},
        lambda p: pd.DataFrame(np.log(p)).assign(label=p.argmax(axis=1)),
        lambda p: [{"label": each.argmax(), "all": dict(enumerate(each))} for each in p],
    ],
)
@pytest.mark.parametrize("budget", [3, 320])
def test_a_function_may_give_its_scores_beside_its_label(store, answer, budget):
    found = extractlab.check(lambda x: answer(scores(x)), (X, scores(X).argmax(axis=1)), budget=budget)
    assert (found.accuracy, found.outputs != "labels") == (1, True)
