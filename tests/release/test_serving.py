"""Stored bundles, keys, ledgers and Serve files on one real Ray Serve, and stored runs against it."""

import json
import re
import shutil
import socket
from contextlib import chdir
from pathlib import Path
from pkgutil import resolve_name

import httpx
import numpy as np
import pytest
import yaml
from ray import serve
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

import extractlab
from extractlab.cli import app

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


def add_key(keys, *arguments):
    line = ["keys", "add", *arguments, "--keys", str(keys)]
    return CliRunner().invoke(app, line, catch_exceptions=False).stdout.strip()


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


def test_the_inference_protocol_gives_the_same_answers(endpoint):
    route = "/v2/models/ads-c/versions/1/infer"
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
    operator = {"X-API-Key": add_key(endpoint.keys, "ops", "--operator")}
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
def test_a_serve_file_builds_and_names_the_deployment(name, endpoint, released):
    shutil.copytree(released / "bundles/ads-c", "runs/bundle")
    config = ServeDeploySchema.model_validate(yaml.safe_load(Path(f"serve/{name}.yaml").read_bytes()))
    deployed = serve.status().applications["released"].deployments

    for application in config.applications:
        assert isinstance(built(application.import_path, application.args), serve.Application)
        assert all(deployment.name in deployed for deployment in application.deployments)


def test_another_user_trusts_a_factory_by_the_same_hash(restore, monkeypatch, tmp_path):
    (trusted,) = Path("share/extractlab/trusted").iterdir()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another-user"))
    args = {"models": {"model": str(restore("bundles/factory"))}}

    with pytest.raises(extractlab.InputError, match=trusted.name):
        built(BUILD, args)
    monkeypatch.setenv("EXTRACTLAB_TRUST_FACTORY", trusted.name)
    assert isinstance(built(BUILD, args), serve.Application)


def test_a_bundle_is_registered_and_found_by_its_alias(restore, cli):
    restore("bundles/noise")

    cli(f"{MADE['bundles']['noise']} --register noisy@production")

    assert isinstance(built(BUILD, {"models": {"model": "models:/noisy@production"}}), serve.Application)


@pytest.mark.parametrize("name", ["ads-c", "relaxed", "labels", "preprocessed"])
def test_defend_finds_its_bundle_and_keeps_it(name, restore, cli, assert_files_kept):
    folder = restore(f"bundles/{name}")

    cli(MADE["bundles"][name])

    assert_files_kept(folder, "*")


def test_defend_makes_a_bundle_in_the_same_folder_with_the_same_fields(cli, released, assert_keeps):
    cli("defend --model model.safetensors --data rows.csv --target species --defense rounding")

    now, then = (read(root / MADE["default"] / "manifest.json") for root in (Path(), released))
    assert now.keys() >= then.keys()
    kept = ("defense", "labels_only", "bounds", "shape", "class_names", "feature_names")
    assert_keeps(now, {field: then[field] for field in kept})


@pytest.fixture
def against_endpoint(endpoint, stored_run, cli, monkeypatch):
    """`against_endpoint(name)` runs a recorded --url command again, and gives its folder and the rows sent.

    The server has another port than it had. A default folder is named after the URL, so --out is given, and a
    folder with no query left opens only at the URL that it names, so that is replaced.
    """
    monkeypatch.setenv("EXTRACTLAB_API_KEY", OPEN_KEY)

    def moved(text):
        return re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{endpoint.base_url.port}", text)

    def run(name):
        (command, folder), before = stored_run(name), endpoint.get("/usage").json()["spent"]
        (folder / "queries.json").write_text(moved((folder / "queries.json").read_text()))
        cli(f"{moved(command)} --out {folder} --rate-limit 100000")
        return folder, endpoint.get("/usage").json()["spent"] - before

    return run


def test_a_finished_audit_of_a_url_buys_no_answer_again(
    against_endpoint, released, assert_same_trials, assert_files_kept, brief_students
):
    folder, sent = against_endpoint("audit-url")

    assert sent == 0
    assert read(folder / "queries.json")["queries"] == read(released / folder / "queries.json")["queries"]
    assert_files_kept(folder, "answers/*.safetensors")
    assert_same_trials(folder)


def test_an_extraction_that_a_key_cut_short_goes_on_with_another(
    against_endpoint, released, assert_files_kept
):
    folder, sent = against_endpoint("extract-url-cut")

    now, then = (read(root / folder / "queries.json") for root in (Path(), released))
    assert now["queries"] == then["queries"] + sent <= now["max_queries"]
    bought = {purpose for purpose, rows in then["purposes"].items() if now["purposes"][purpose] != rows}
    assert bought == {"resuming", "label-only attack"}
    assert_files_kept(folder, "answers/*.safetensors")
    result = read(folder / "result.json")
    assert (result["cut_short"], result["queries"]) == (False, now["queries"])
    assert result["random_inputs"]["rate"] > 0.95  # against stored labels, so on the release's random rows


@pytest.fixture(scope="module")
def trees(endpoint, tmp_path_factory):
    """A client of a second application, with the bundles of trees, the keys and the ledger of b8b2644.

    Its tests are here because another file may run in another process, which would start Serve again.
    """
    folder = tmp_path_factory.mktemp("b8b2644")
    shutil.unpack_archive(Path(__file__).with_name("b8b2644.tar.xz"), folder, filter="data")
    key = add_key(folder / "keys.txt", "newcomer", "--budget", "1000")
    models = {name: str(folder / "bundles" / name) for name in ("lightgbm", "xgboost")}
    guard = {"guard": "suspend", "suspend_unlike": True}
    application = built(BUILD, {"models": models, "keys": str(folder / "keys.txt"), **guard})
    serve.run(application, name="trees", route_prefix="/trees")
    with httpx.Client(
        base_url=endpoint.base_url.join("/trees"), headers={"X-API-Key": key}, timeout=120, trust_env=False
    ) as client:
        client.then = read(folder / "recorded.json")
        yield client


@pytest.mark.parametrize("name", ["lightgbm", "xgboost"])
def test_a_bundle_of_trees_serves_the_recorded_answers(name, trees, assert_keeps):
    then = trees.then["served"][name]

    answer = trees.post(f"/predict?model={name}", json={"input": then["input"]}).json()

    assert_keeps(answer, then["answer"], TOLERANCE)
    assert ("probabilities" in answer) == ("probabilities" in then["answer"])


def test_named_keys_keep_their_budgets_and_states(trees):
    def status(name, rows):
        body = {"input": trees.then["served"]["xgboost"]["input"][:rows]}
        key = {"X-API-Key": trees.then["keys"][name]}
        return trees.post("/predict?model=lightgbm", json=body, headers=key).status_code

    assert [status("mallory", 1), status("gone", 1)] == [403, 401]
    assert [status("alice", 11), status("alice", 10), status("alice", 1)] == [429, 200, 429]


def test_no_route_shows_a_client_a_category_that_only_the_owners_data_has(trees):
    routes = (
        "/v2",
        "/v2/models/lightgbm",
        "/v2/models/lightgbm/versions/1",
        "/openapi.json",
        "/docs",
        "/usage",
    )
    pages = [trees.get(route).raise_for_status() for route in routes]
    rows = [{"spend": 0, "plan": plan, "calls": 1} for plan in ("unheard-of", 7, None, [])]
    answers = [trees.post("/predict?model=lightgbm", json={"input": [row]}) for row in (*rows, {"spend": 0})]

    assert "plan" in pages[1].text and answers[-1].status_code == 400
    assert [
        each.url for each in (*pages, *answers, trees.get("/metrics")) if "only-in-the-data" in each.text
    ] == []
