"""Servers on loopback that share no code with ours: one that fails to order, and one for any API."""

import json
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from scipy.special import softmax

from extractlab.models.training import Recipe
from extractlab.targets.endpoint import http

HEADER = "Inference-Header-Content-Length"
TYPES = {"FP64": "<f8", "FP32": "<f4"}


@dataclass
class Server:
    weights: list  # of an MLP: weight, bias, weight, ...
    binary: bool = True
    outputs: dict = field(default_factory=lambda: {"label": "label", "probabilities": "probabilities"})
    metadata: dict = field(default_factory=dict)  # replaces fields of the usual
    key: str | None = None
    budget: float = np.inf
    most_rows: float = np.inf
    too_large: int = 413
    largest_value: float = np.inf
    faults: dict = field(default_factory=dict)  # by the request's number: a status, "drop", or a body
    retry_after: str | None = None
    redirect: str | None = None
    url: str = ""
    received: int = 0
    answered: int = 0
    times: list = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def requests(self):
        return len(self.times)

    def logits(self, x):
        x = x.reshape(-1, 8).astype(np.float64)
        for weight, bias in zip(self.weights[:-2:2], self.weights[1:-2:2], strict=True):
            x = np.maximum(x @ weight.T + bias, 0)
        return x @ self.weights[-2].T + self.weights[-1]

    def label(self, x):
        return self.logits(x).argmax(axis=1)

    def probabilities(self, x):
        return softmax(self.logits(x), axis=1)

    def describe(self, path):
        if path == "/v2":
            return {"extensions": ["binary_tensor_data"] if self.binary else [], "models": ["m"]}
        return {
            "inputs": [{"name": "input", "datatype": "FP64", "shape": [-1, 8]}],
            "outputs": [
                {"name": name, "datatype": "INT64" if name == "label" else "FP64"} for name in self.outputs
            ],
            "parameters": {"class_names": ["=ant", "<script>bee", "cat"]},
        } | self.metadata

    def infer(self, path, body, headers):
        """The status, the body and the headers of the reply."""
        end = int(headers.get(HEADER, len(body)))
        request = json.loads(body[:end])
        (tensor,) = request["inputs"]
        dtype, self.was_binary = TYPES[tensor["datatype"]], HEADER in headers
        x = np.frombuffer(body[end:], dtype) if self.was_binary else np.array(tensor["data"], dtype)
        self.last = x = x.reshape(tensor["shape"]).reshape(-1, 8)
        self.times.append(time.monotonic())
        self.received += len(x)
        error = {"error": f"No, {headers.get('Authorization')}\x1b[2J"}
        if self.redirect and "versions" not in path:
            return 307, b"", {"Location": self.redirect}
        if fault := self.faults.get(self.requests):
            wait = {} if self.retry_after is None else {"Retry-After": self.retry_after}
            return (200, fault, {}) if isinstance(fault, bytes) else (fault, error, wait)
        if len(x) > self.most_rows or np.abs(x).max() > self.largest_value:
            return self.too_large if len(x) > self.most_rows else 400, error, {}
        if self.answered + len(x) > self.budget:
            return 429, {"error": f"The budget is spent. {error['error']}"}, {}
        self.answered += len(x)
        outputs, raw = [], b""
        for name in [output["name"] for output in request.get("outputs", ())] or self.outputs:
            values = getattr(self, self.outputs[name])(x)
            datatype = "INT64" if values.ndim == 1 else "FP64"
            outputs.append({"name": name, "datatype": datatype, "shape": values.shape})
            if self.was_binary:
                outputs[-1]["parameters"], raw = {"binary_data_size": values.nbytes}, raw + values.tobytes()
            else:
                outputs[-1]["data"] = values.ravel().tolist()
        text = json.dumps({"outputs": outputs}).encode()
        return 200, text + raw, {HEADER: len(text)} if raw else {}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        mock, given = self.server.mock, self.headers.get("Authorization")
        if mock.key and given != f"Bearer {mock.key}":
            self.reply(401, {"error": f"{given} is not known"}, {})
        else:
            self.reply(200, mock.describe(self.path), {})

    def do_POST(self):
        mock, body = self.server.mock, self.rfile.read(int(self.headers["Content-Length"]))
        with mock.lock:
            reply = mock.infer(self.path, body, self.headers)
        if reply[0] == "drop":
            self.close_connection = True
        else:
            self.reply(*reply)

    def reply(self, status, body, headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_server(user_files):
    """`mock_server(**fields)` serves the `user_files` network."""
    listeners = []

    def start(**fields):
        listeners.append(listener := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        weights = [tensor.numpy().copy() for tensor in user_files.network.state_dict().values()]
        listener.mock = Server(weights, url=f"http://127.0.0.1:{listener.server_port}", **fields)
        threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
        return listener.mock

    yield start
    for listener in listeners:
        listener.shutdown()
        listener.server_close()


class AnyHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        metadata = self.server.metadata
        metadata = metadata(self.path) if callable(metadata) else metadata
        self.reply(200 if metadata else 404, metadata)

    def do_POST(self):
        request = body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.headers["Content-Type"].startswith("image/"):
            request = json.loads(body[: (end := int(self.headers.get(HEADER, len(body))))])
            for tensor in request["inputs"] if HEADER in self.headers else ():
                tensor["bytes"] = body[end : (end := end + tensor["parameters"]["binary_data_size"])]
        self.server.seen.append((request, self.headers))
        try:
            self.reply(200, self.server.answer(request))
        except (KeyError, TypeError, ValueError) as error:
            self.reply(500, {"error": repr(error), "headers": dict(self.headers)})

    def reply(self, status, answer):
        is_raw = isinstance(answer, bytes)
        body = answer if is_raw else json.dumps(answer, default=lambda each: each.tolist()).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def api(store, monkeypatch):
    """`api(answer)` serves a function from JSON to JSON. Whatever that raises is a status 500.

    A binary tensor gets the field `bytes`. The `metadata` may be a function of the path.
    """
    monkeypatch.setattr(http, "BACKOFF", (0.0,) * 3)
    monkeypatch.setattr(Recipe, "for_rows", partial(Recipe.for_rows, min_steps=200, min_epochs=4))
    with ExitStack() as stack:

        def start(answer, metadata=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), AnyHandler))
            server.answer, server.metadata, server.seen = answer, metadata, []
            server.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start
