"""The release's bundles, ledger and Serve files on real Ray Serve, and its runs against that endpoint."""

import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import chdir, closing
from pathlib import Path
from pkgutil import resolve_name

import httpx
import numpy as np
import pytest
import ray
import yaml
from ray import serve
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve.schema import ServeDeploySchema

import extractlab
from extractlab.serve.keys import add_key

BUILD = "extractlab.serve.deployment:build"
RECORDED = Path(__file__).parent / "fixtures/recorded"
SERVED = json.loads((RECORDED / "served.json").read_bytes())
MADE = json.loads((RECORDED / "defend.json").read_bytes())
OPEN_KEY, METERED_KEY = "open-0123456789abcdef", "metered-0123456789abcdef"
TOLERANCE = 1e-4  # some victims compute in float32


def built(import_path, args):
    """An application of a Serve file, built as Serve builds it."""
    return call_user_app_builder_with_args_if_necessary(resolve_name(import_path), args)


def read(path):
    return json.loads(Path(path).read_bytes())


@pytest.fixture(scope="module")
def endpoint(ray_cluster, released, tmp_path_factory):
    """A client of one application that serves every bundle, with the release's keys file and ledger."""
    folder = shutil.copytree(released, tmp_path_factory.mktemp("served"), dirs_exist_ok=True)
    models = {}
    for name, model in SERVED["models"].items():  # a replica's working folder is not this one
        is_path = isinstance(model, str)
        models[name] = str(folder / model) if is_path else model | {"bundle": str(folder / model["bundle"])}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with chdir(folder):
        application = built(BUILD, {"models": models, "keys": str(folder / "keys.txt")})
    serve.start(
        "HeadOnly",
        {"host": "127.0.0.1", "port": port},
        logging_config={"enable_access_log": False},
        controller_options={"runtime_env": {"env_vars": {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}}},
    )
    try:
        serve.run(application, name="released")
        headers = {"X-API-Key": OPEN_KEY}
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120, trust_env=False
        ) as client:
            client.keys = folder / "keys.txt"
            yield client
    finally:
        serve.shutdown()


@pytest.mark.parametrize("name", SERVED["served"])
def test_a_bundle_serves_the_recorded_answers(name, endpoint, assert_keeps):
    then = SERVED["served"][name]

    answer = endpoint.post(f"/predict?model={name}", json={"input": SERVED["rows"][str(then["width"])]})

    assert_keeps(answer.json(), then["answer"], TOLERANCE)
    assert ("probabilities" in answer.json()) == ("probabilities" in then["answer"])
    assert_keeps(endpoint.get(f"/v2/models/{name}").json(), then["metadata"])


@pytest.mark.parametrize("route", ["/v2/models/ads-c/infer", "/v2/models/ads-c/versions/1/infer"])
def test_the_inference_protocol_gives_the_same_answers(route, endpoint):
    rows, then = np.array(SERVED["rows"]["8"]), SERVED["served"]["ads-c"]["answer"]
    tensor = {"name": "input", "datatype": "FP64", "shape": rows.shape, "data": rows.ravel().tolist()}

    outputs = {
        each["name"]: each for each in endpoint.post(route, json={"inputs": [tensor]}).json()["outputs"]
    }

    assert {name: (each["datatype"], each["shape"]) for name, each in outputs.items()} == {
        "label": ("INT64", [24]),
        "probabilities": ("FP64", [24, 3]),
    }
    assert outputs["label"]["data"] == then["label"]
    assert outputs["probabilities"]["data"] == pytest.approx(np.ravel(then["probabilities"]), abs=TOLERANCE)


def test_the_routes_without_a_key_answer_and_the_metrics_need_an_operators(endpoint):
    def get(route, **options):
        return httpx.get(endpoint.base_url.join(route), timeout=60, trust_env=False, **options)

    for route in ("/v2/health/live", "/v2/health/ready", "/v2/models/ads-c/ready", "/docs", "/openapi.json"):
        assert get(route).status_code == 200, route
    server = get("/v2").json()
    assert (server["name"], server["models"]) == ("extractlab", SERVED["server"]["models"])
    assert "binary_tensor_data" in server["extensions"]
    operator = {"X-API-Key": add_key(endpoint.keys, "ops", 0, operator=True)}
    for metric in ("extractlab_rows_total", "extractlab_requests_total", "extractlab_request_seconds"):
        assert metric in get("/metrics", headers=operator).text
    assert [get(route).status_code for route in ("/usage", "/v2/models/ads-c", "/metrics")] == [401] * 3


def test_a_refusal_keeps_its_status_and_form(endpoint):
    wrong_width = endpoint.post("/predict?model=ads-c", json={"input": [[0.0] * 7]})
    no_such_model = endpoint.get("/v2/models/absent")

    assert (wrong_width.status_code, no_such_model.status_code) == (400, 404)
    assert wrong_width.json()["error"] and no_such_model.json()["error"]


def test_the_ledger_holds_a_key_to_what_is_left_of_its_budget(endpoint, assert_keeps):
    key = {"X-API-Key": METERED_KEY}

    def status(rows):
        return endpoint.post(
            "/predict?model=ads-c", json={"input": [[0] * 8] * rows}, headers=key
        ).status_code

    assert_keeps(endpoint.get("/usage", headers=key).json(), {"budget": 100, "spent": 60, "remaining": 40})
    assert [status(41), status(40), status(1)] == [429, 200, 429]


@pytest.mark.parametrize("name", ["endpoint", "autoscaling", "gpu"])
def test_a_serve_file_builds_and_names_the_deployment(name, endpoint):
    shutil.copytree("bundles/ads-c", "runs/bundle")
    config = ServeDeploySchema.model_validate(yaml.safe_load(Path(f"serve/{name}.yaml").read_bytes()))
    deployed = serve.status().applications["released"].deployments

    for application in config.applications:
        assert isinstance(built(application.import_path, application.args), serve.Application)
        assert all(deployment.name in deployed for deployment in application.deployments)


def test_the_serve_command_takes_its_flags_and_another_users_secret(endpoint, assert_keeps, tmp_path):
    """The bundle, its secret and the ledger have moved to a user who did not make them."""
    Path("keys.txt.ledger").rename("spent.db")
    secret = Path("share/extractlab/secrets", read("bundles/noise/manifest.json")["id"]).read_text()
    environment = {
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
        "XDG_DATA_HOME": str(tmp_path / "another-user"),
        "EXTRACTLAB_SECRET": secret,
    }
    flags = (
        f"bundles/noise --name moved --host 127.0.0.1 --port {endpoint.base_url.port} --route-prefix /team "
        "--keys keys.txt --ledger spent.db --replicas 1 --gpus 0 --bounds -100 100 --max-body-mib 1 "
        "--max-pending 4"
    )
    command = [sys.executable, "-m", "extractlab", "serve", *flags.split()]
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"http://127.0.0.1:{endpoint.base_url.port}/team"
            assert server.stdout.readline() == f"Serving moved at {url}\n"
            key = {"Authorization": f"Bearer {METERED_KEY}"}
            with httpx.Client(base_url=url, headers=key, timeout=120, trust_env=False) as client:
                answer = client.post("/predict", json={"input": SERVED["rows"]["8"]})
                assert_keeps(answer.json(), SERVED["served"]["noise"]["answer"], TOLERANCE)
                assert client.get("/usage").json()["spent"] == 60 + 24
                assert client.get("/v2/models/moved").json()["parameters"]["max_body_bytes"] == 2**20
        finally:
            server.send_signal(signal.SIGTERM)
            server.communicate(timeout=120)
    assert server.returncode == 143
    with closing(sqlite3.connect("spent.db")) as ledger:
        assert ledger.execute("PRAGMA user_version").fetchone() == (1,)


def test_another_user_trusts_a_factory_by_the_same_hash(monkeypatch, tmp_path):
    (trusted,) = Path("share/extractlab/trusted").iterdir()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another-user"))
    args = {"models": {"model": "bundles/factory"}}

    with pytest.raises(extractlab.InputError, match=trusted.name):
        built(BUILD, args)
    monkeypatch.setenv("EXTRACTLAB_TRUST_FACTORY", trusted.name)
    assert isinstance(built(BUILD, args), serve.Application)


def test_a_bundle_is_registered_and_found_by_its_alias(cli):
    cli(f"{MADE['bundles']['noise']['command']} --register noisy@production")

    assert isinstance(built(BUILD, {"models": {"model": "models:/noisy@production"}}), serve.Application)


def without_tracking(printed):
    return re.sub(r"(MLflow|Secret): .*\n", "", printed)


# The pickles that two bundles were made from are not kept.
@pytest.mark.parametrize(
    "name", [name for name, made in MADE["bundles"].items() if "pickle" not in made["command"]]
)
def test_defend_keeps_its_bundle_and_predicts_the_same_cost(name, cli, assert_files_kept):
    made = MADE["bundles"][name]

    assert without_tracking(cli(made["command"])) == made["printed"]

    assert_files_kept(f"bundles/{name}", "*")


def test_defend_makes_a_bundle_in_the_same_folder_with_the_same_fields(cli, released, assert_keeps):
    folder = Path(MADE["default"])
    shutil.rmtree(folder)

    cli("defend --model model.safetensors --data rows.csv --target species --defense rounding")

    now, then = (read(root / folder / "manifest.json") for root in (Path(), released))
    assert now.keys() >= then.keys()
    kept = ("origin", "defense", "labels_only", "bounds", "shape", "class_names", "feature_names")
    assert_keeps(now, {field: then[field] for field in kept})
    assert (folder / "victim.safetensors").exists()


@pytest.fixture
def against_endpoint(endpoint, recorded, cli, monkeypatch):
    """`against_endpoint(name, flags)` runs a recorded --url command again: its record, output and rows sent.

    The server has another port than it had, and a default folder is named after the URL, so --out is given.
    """
    monkeypatch.setenv("EXTRACTLAB_API_KEY", OPEN_KEY)

    def run(name, flags=""):
        run, before = recorded(f"runs/{name}"), endpoint.get("/usage").json()["spent"]
        url = endpoint.base_url.join(httpx.URL(run["url"]).path)
        printed = cli(f"{run['command'].replace(run['url'], str(url))} --out {run['folder']} {flags}")
        return run, printed, endpoint.get("/usage").json()["spent"] - before

    return run


def move_to(endpoint, folder):
    """A folder with no query left opens only at the URL that it names, so name this server's."""
    path = Path(folder, "queries.json")
    path.write_text(re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{endpoint.base_url.port}", path.read_text()))


UNCHECKED = "Warning: No query was left to check that the endpoint still answers as it did before.\n\n"


@pytest.mark.parametrize("name", ["audit-url", "audit-url-labels", "extract-url"])
def test_a_finished_run_against_a_url_sends_nothing(
    name, against_endpoint, endpoint, recorded, results, assert_keeps, assert_files_kept, assert_prints
):
    folder = Path(recorded(f"runs/{name}")["folder"])
    move_to(endpoint, folder)
    counts = read(folder / "queries.json")

    run, printed, sent = against_endpoint(name, "--rate-limit 100000")

    assert sent == 0
    assert_prints(printed.replace(UNCHECKED, ""), run["printed"], run["command"])
    assert_keeps(read(folder / "queries.json"), counts)
    assert_files_kept(folder, "answers/*.safetensors", "**/model.safetensors")
    if name.startswith("audit"):
        now, then = results(folder)
        assert now == then


def test_a_half_finished_audit_of_a_url_trains_on_the_answers_that_it_has(
    against_endpoint, endpoint, recorded, results
):
    folder = Path(recorded("runs/audit-url")["folder"])
    move_to(endpoint, folder)
    for name in ("trials/soft_seed1.json", "findings.json", "results.csv", "report.html"):
        (folder / name).unlink()

    _, _, sent = against_endpoint("audit-url")

    assert sent == 0
    ((now, then),) = (pair for pair in zip(*results(folder), strict=True) if pair[0] != pair[1])
    for column in then.keys() - {"seconds", "worst_class", "worst_class_agreement"}:
        assert now[column] == pytest.approx(then[column], abs=0.1), column


def test_an_extraction_that_a_key_cut_short_goes_on_with_another(
    against_endpoint, released, assert_files_kept
):
    run, _, sent = against_endpoint("extract-url-cut")

    now, then = (read(root / run["folder"] / "queries.json") for root in (Path(), released))
    assert now["queries"] == then["queries"] + sent <= now["max_queries"]
    bought = {purpose: now["purposes"][purpose] - rows for purpose, rows in then["purposes"].items()}
    assert {purpose: rows for purpose, rows in bought.items() if rows} == {
        "resuming": 128,
        "label-only attack": sent - 128,
    }
    assert_files_kept(run["folder"], "answers/*.safetensors")
    result = read(f"{run['folder']}/result.json")
    assert (result["cut_short"], result["queries"]) == (False, now["queries"])
    assert result["random_inputs"]["rate"] > 0.95  # against stored labels, so on the release's random rows
