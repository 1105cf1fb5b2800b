"""The client against the real endpoint."""

import json
import os
import signal
from itertools import count

import httpx
import numpy as np
import torch
from ray.serve.context import _get_global_client

from extractlab.progress import Progress
from extractlab.targets.endpoint.http import Connection
from extractlab.workflows.arguments import AttackOptions
from extractlab.workflows.extract.command import extract_endpoint
from extractlab.workflows.opening import Sources
from extractlab.workflows.remote import Remote

KEY = "a-key-of-the-client"


def replica_pid():
    (application,) = _get_global_client().get_serve_details()["applications"].values()
    (deployment,) = application["deployments"].values()
    return deployment["replicas"][0]["pid"]


def test_both_sides_count_alike_and_a_killed_replica_loses_nothing(
    host, bundle, bundle_folder, store, tmp_path, monkeypatch
):
    monkeypatch.setenv("EXTRACTLAB_API_KEY", KEY)
    (keys := tmp_path / "keys").write_text(f"{KEY} unlimited\n")
    post, requests = Connection.post, count()

    def post_after_a_kill(*arguments):
        if next(requests) == 100:
            os.kill(replica_pid(), signal.SIGKILL)
        return post(*arguments)

    with host({"tiny": bundle_folder}, keys=keys) as url:

        def extract(budget):
            copy = extract_endpoint(
                Remote(url), Sources(), tmp_path / "copy", AttackOptions(0, budget, 0), Progress()
            )
            usage = httpx.get(f"{url}/usage", headers={"X-API-Key": KEY}, trust_env=False).json()
            return copy, usage["spent"]

        copy, spent = extract(300)
        assert copy.record.queries == spent > 0
        monkeypatch.setattr(Connection, "post", post_after_a_kill)
        copy, spent = extract(1_000_000)
    assert next(requests) > 100
    failed = json.loads((tmp_path / "copy/queries.json").read_text())["purposes"]["failed requests"]
    assert copy.record.queries - failed == spent
    x = np.random.default_rng(1).normal(size=(20_000, 8))
    assert (copy.model(torch.from_numpy(x)).argmax(dim=1).numpy() == bundle.victim.label(x)).mean() >= 0.999
