"""A FastAPI application on loopback as the upstream, and a gateway in front of it without Ray."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from loopback_app import listening
from pydantic_core import from_json, to_json
from served_models import fitted, table
from starlette.testclient import TestClient
from typer.testing import CliRunner

from extractlab.cli import app as command
from extractlab.models.training import Recipe
from extractlab.serve.keys import key_hash
from extractlab.serve.plan import plan
from extractlab.serve.routes import application
from extractlab.serve.service import Service
from extractlab.serve.settings import EndpointSettings
from extractlab.serve.usage import UsageTracker

KEY, OPERATOR = "the-clients-key", "the-operators-key"


@dataclass
class Upstream:
    """`answer` takes a request's JSON, and gives JSON or a Response. A ValueError is a status 500."""

    answer: object
    url: str = ""
    seen: list = field(default_factory=list)  # each request's path, headers and JSON

    def __post_init__(self):
        self.app = FastAPI()

        @self.app.post("/{path:path}")
        async def respond(request: Request):
            body = await request.body()
            message = body if request.headers["content-type"].startswith("image/") else from_json(body)
            self.seen.append((request.url.path, request.headers, message))
            try:
                found = await run_in_threadpool(self.answer, message)
            except (ValueError, KeyError, TypeError) as error:
                return Response(f"The model knows only secret-category: {error}", 500)
            if isinstance(found, Response):
                return found
            return Response(
                to_json(found, fallback=lambda each: each.tolist()), media_type="application/json"
            )

        @self.app.get("/v2/models/m")
        @self.app.get("/v2/models/m/ready")
        @self.app.get("/v2")
        async def metadata():
            return {"name": "m", "platform": "", "inputs": [], "outputs": []}


class Site:
    """The owner's side, in the test's folder."""

    listening = staticmethod(listening)

    def __init__(self, stack):
        self.stack, self._numbers = stack, count()
        self.key, self.operator = ({"Authorization": f"Bearer {each}"} for each in (KEY, OPERATOR))

    def upstream(self, answer, port=0):
        upstream, own = Upstream(answer), self.stack.enter_context(ExitStack())
        upstream.url, upstream.stop = own.enter_context(listening(upstream.app, port)), own.close
        return upstream

    def defend(self, url, data, *flags):
        """The folder of a bundle, for a case of `served_models` or a file of rows."""
        if not Path(data).suffix:
            table(data).to_csv(path := f"{data}.csv", index=False)
            data, flags = path, ("--target", "label", *flags)
        out = Path(f"bundle-{next(self._numbers)}")
        arguments = ["defend", "--url", url, "--data", data, "--max-queries", "1200", "--out", out, *flags]
        self.result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
        assert self.result.exit_code == 0, self.result.output
        return out

    def keys(self, budget=10**6):

        path = Path(f"keys-{next(self._numbers)}.txt").absolute()
        path.write_text(f"{KEY} {budget}\nsha256:{key_hash(OPERATOR)} 0 name=operator operator\n")
        return path

    def gateway(self, bundle, budget=10**6, model=(), **settings):
        """A client that sends the key."""
        models = {"m": {"bundle": str(bundle), **dict(model)}}
        planned = plan(EndpointSettings(models=models, keys=self.keys(budget), **settings))
        tracker = UsageTracker(*planned.tracker_arguments)

        async def call_tracker(method, *arguments):
            return getattr(tracker, method)(*arguments)

        service = Service([planned.models[0].load("cpu")], call_tracker, True, planned.settings)
        client = self.stack.enter_context(TestClient(application(service), headers=self.key))
        self.stack.callback(client.portal.call, service.transport.close)
        return client


@pytest.fixture
def site(store, monkeypatch):
    monkeypatch.setattr(Recipe, "for_rows", partial(Recipe.for_rows, min_steps=100, min_epochs=2))
    with ExitStack() as stack:
        yield Site(stack)


@pytest.fixture(scope="session")
def spam():
    """A model of three classes on five numbers: `spam(rows)` gives its probabilities."""
    model = fitted("text-labels")
    scaler, linear = model

    def probabilities(rows):
        return linear.predict_proba((np.array(rows, float).reshape(-1, 5) - scaler.mean_) / scaler.scale_)

    probabilities.classes, probabilities.rows = (
        model.classes_,
        table("text-labels").to_numpy()[:60, :5].tolist(),
    )
    return probabilities
