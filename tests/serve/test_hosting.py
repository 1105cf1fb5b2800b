"""One real Serve with two replicas and keys, called by NVIDIA's client and by httpx."""

import ipaddress
import json
import selectors
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import grpc
import httpx
import numpy as np
import psutil
import pytest
import ray
import torch
import tritonclient.http as triton
from ray import serve
from ray.serve.context import _get_global_client
from tritonclient.utils import InferenceServerException

from extractlab.defenses.bundle import save_bundle
from extractlab.defenses.guard.buckets import BURST
from extractlab.defenses.registry import make_defense
from extractlab.errors import InputError
from extractlab.serve.hosting import ListenAddress, hosted
from extractlab.serve.keys import add_key
from extractlab.workflows.keys import resume_key

PLENTY, SCARCE, EARLIER = (f"{name}-hush-7f3a91c4" for name in ("plenty", "scarce", "earlier"))
SECRET = "secret-hush-7f3a91c4"
BATCH = 20_000


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def predict(url, rows, key):
    return httpx.post(f"{url}/predict?model=tiny", json={"input": rows}, headers=bearer(key), timeout=120)


def answered_rows(endpoint):
    lines = httpx.get(
        f"{endpoint.url}/metrics", headers=bearer(endpoint.operator), timeout=120
    ).text.splitlines()
    return sum(float(line.split()[1]) for line in lines if line.startswith("extractlab_rows_total"))


@pytest.fixture(scope="module")
def endpoint(host, bundle, bundle_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("endpoint")
    keys = folder / "keys.txt"
    keys.write_text(f"{PLENTY} unlimited\n{SCARCE} 500\n{EARLIER} 10\n")
    save_bundle(replace(bundle, defense=make_defense("noise", 0.2)), folder / "noisy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXTRACTLAB_SECRET", SECRET)  # after Ray started, so replicas do not inherit it
        with host({"tiny": bundle_folder, "noisy": folder / "noisy"}, replicas=2, keys=keys) as url:
            client, operator = triton.InferenceServerClient(url[7:]), add_key(keys, "ops", 0, operator=True)
            yield SimpleNamespace(url=url, keys=keys, client=client, operator=operator)


def infer(client, x, binary, model="tiny", **options):
    tensor = triton.InferInput("input", x.shape, "FP64").set_data_from_numpy(x, binary_data=binary)
    outputs = [triton.InferRequestedOutput(name, binary_data=binary) for name in ("label", "probabilities")]
    result = client.infer(model, [tensor], outputs=outputs, headers=bearer(PLENTY), **options)
    return result.as_numpy("label"), result.as_numpy("probabilities")


def test_tritonclient_reads_health_metadata_and_errors(endpoint):
    client, x = endpoint.client, np.ones((2, 8))
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("tiny", "1")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("tiny", headers=bearer(PLENTY))["inputs"][0]["shape"] == [-1, 8]
    tensor = triton.InferInput("input", x.shape, "FP32").set_data_from_numpy(x.astype(np.float32))
    unasked = client.infer("tiny", [tensor], headers=bearer(PLENTY), request_id="7")
    assert unasked.get_response()["id"] == "7"
    for algorithm in ("gzip", "deflate"):
        compressed = infer(client, x, True, request_compression_algorithm=algorithm)[1]
        np.testing.assert_allclose(compressed, unasked.as_numpy("probabilities"))
    with pytest.raises(InferenceServerException, match=r"\[400\].*NaN"):
        infer(client, x * np.nan, True)


@pytest.mark.parametrize("encoding", ["binary", "json", "predict"])
def test_labels_are_the_victims_on_100_000_inputs_with_near_ties(endpoint, bundle, near_ties, encoding):
    first, second = bundle.victim.logits(torch.from_numpy(near_ties)).topk(2).values.T
    assert (len(near_ties), int((first - second < 1e-8).sum())) == (100_000, 10_000)
    before = answered_rows(endpoint)
    for x in np.split(near_ties, len(near_ties) // BATCH):
        if encoding == "predict":
            answer = predict(endpoint.url, x.tolist(), PLENTY).json()
            labels, probabilities = np.array(answer["label"]), np.array(answer["probabilities"])
        else:
            labels, probabilities = infer(endpoint.client, x, encoding == "binary")
        np.testing.assert_array_equal(labels, bundle.victim.label(x))
        np.testing.assert_array_equal(probabilities.argmax(axis=1), labels)
    assert answered_rows(endpoint) - before == 100_000


def test_both_replicas_draw_the_same_secret_noise(endpoint, user_files):
    # Each request goes to either replica, so 30 miss one about once in 5e8 runs.
    answers = np.array([infer(endpoint.client, user_files.x[:5], True, "noisy")[1] for _ in range(30)])
    assert np.ptp(answers, axis=0).max() < 1e-12


def test_concurrent_clients_never_overspend_a_key(endpoint):
    with ThreadPoolExecutor(12) as pool, httpx.Client(headers=bearer(SCARCE), timeout=120) as client:
        url, body = f"{endpoint.url}/predict?model=tiny", {"input": [[1] * 8] * 7}
        statuses = list(pool.map(lambda _: client.post(url, json=body).status_code, range(120)))
        assert (statuses.count(200), statuses.count(429)) == (71, 49)
        assert client.get(f"{endpoint.url}/usage").json() == {"budget": 500, "spent": 497, "remaining": 3}


def test_no_replica_is_ready_or_answers_while_the_ledger_is_away(endpoint):
    ledger = Path(f"{endpoint.keys}.ledger")
    away = ledger.rename(ledger.with_name("away"))
    try:
        assert not endpoint.client.is_server_ready() and not endpoint.client.is_model_ready("tiny")
        assert endpoint.client.is_server_live()
        refused = predict(endpoint.url, [1] * 8, PLENTY)
        assert (refused.status_code, str(ledger) in refused.text) == (503, False)
    finally:
        away.rename(ledger)
    assert endpoint.client.is_server_ready() and predict(endpoint.url, [1] * 8, PLENTY).status_code == 200


def test_a_large_body_is_refused_before_it_is_sent(endpoint):
    with socket.create_connection(("127.0.0.1", httpx.URL(endpoint.url).port), timeout=120) as connection:
        head = f"POST /v2/models/tiny/infer HTTP/1.1\r\nHost: x\r\nX-API-Key: {PLENTY}\r\n"
        connection.sendall(f"{head}Content-Length: {2**30}\r\n\r\n{{".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert predict(endpoint.url, [1] * 8, PLENTY).status_code == 200


@pytest.mark.parametrize(("budget", "refusal"), [(0, b"429"), (10, b"503")])
def test_stalled_uploads_block_neither_other_keys_nor_health(endpoint, budget, refusal):
    key = add_key(endpoint.keys, f"stalling-{budget}", budget)
    head = f"POST /predict?model=tiny HTTP/1.1\r\nHost: x\r\nX-API-Key: {key}\r\nContent-Length: 99\r\n\r\n{{"
    address = ("127.0.0.1", httpx.URL(endpoint.url).port)
    with ExitStack() as stack:
        uploads = [stack.enter_context(socket.create_connection(address, timeout=20)) for _ in range(300)]
        for upload in uploads:
            upload.sendall(head.encode())
        # Each replica reads up to 32 of them. The others are refused at once.
        answered = set()
        with selectors.DefaultSelector() as waiting:
            for upload in uploads:
                waiting.register(upload, selectors.EVENT_READ)
            while len(waiting.get_map()) > (64 if budget else 0):
                ready = waiting.select(20)
                assert ready
                answered |= {waiting.unregister(each.fileobj).fileobj.recv(12)[9:] for each, _ in ready}
        assert refusal in answered and answered <= {refusal, b"503"}
        assert httpx.get(f"{endpoint.url}/v2/health/ready", timeout=20).status_code == 200
        assert predict(endpoint.url, [1] * 8, PLENTY).status_code == 200


def test_clients_that_hang_up_do_not_cut_a_replica_off_from_the_ledger(endpoint):
    head, port = b"GET /usage HTTP/1.1\r\nHost: x\r\nX-API-Key: unknown\r\n\r\n", httpx.URL(endpoint.url).port
    for pause in np.linspace(0, 0.2, 12):  # so that some hang up just as their key is looked up
        with ExitStack() as stack:
            for _ in range(40):
                stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(head)
            time.sleep(pause)
        assert {predict(endpoint.url, [1] * 8, PLENTY).status_code for _ in range(4)} == {200}


def test_a_replica_listens_on_loopback_only_and_wants_rays_token(endpoint):
    deployments = _get_global_client().get_serve_details()["applications"]["extractlab"]["deployments"]
    pids = [replica["pid"] for replica in deployments["Endpoint"]["replicas"]]
    assert len(pids) == 2
    for pid in pids:
        refusals = []
        for each in psutil.Process(pid).net_connections():
            if each.status == psutil.CONN_LISTEN:
                assert ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")).is_loopback
                address, options = f"127.0.0.1:{each.laddr.port}", [("grpc.enable_http_proxy", 0)]
                with (
                    grpc.insecure_channel(address, options) as channel,
                    pytest.raises(grpc.RpcError) as error,
                ):
                    channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=20)
                refusals.append(error.value.code())
        # The worker's own port has no such service.
        assert set(refusals) - {grpc.StatusCode.UNIMPLEMENTED} == {grpc.StatusCode.UNAUTHENTICATED}


def test_concurrent_clients_on_two_replicas_share_one_burst(endpoint, host, guarded, near_ties, tmp_path):
    save_bundle(guarded, tmp_path / "bundle")
    key = add_key(keys := tmp_path / "keys.txt", "thief", 1000)
    with (
        host({"tiny": tmp_path / "bundle"}, replicas=2, prefix="/guarded", keys=keys, guard="suspend") as url,
        ThreadPoolExecutor(8) as pool,
    ):
        statuses = list(pool.map(lambda row: predict(url, row, key).status_code, near_ties[:40].tolist()))
        assert (statuses.count(200), statuses.count(403)) == (BURST, 40 - BURST)
        resume_key(keys, None, "thief")
        assert predict(url, near_ties[40].tolist(), key).status_code == 200
    alerts = map(json.loads, Path(f"{keys}.ledger.alerts").read_text().splitlines())
    # Resuming a key does not refill the meter over all keys, so the last row tripped that.
    assert [each["signal"] for each in alerts] == ["boundary", "all_keys"]


def test_another_server_on_the_ledger_goes_on_counting_and_leaves_this_one(endpoint, host, bundle_folder):
    assert predict(endpoint.url, [[1] * 8] * 8, EARLIER).status_code == 200
    with host({"tiny": bundle_folder}, prefix="/again", keys=endpoint.keys) as url:
        assert predict(url, [[1] * 8] * 3, EARLIER).status_code == 429
        assert predict(url, [[1] * 8] * 2, EARLIER).status_code == 200
    assert list(serve.status().applications) == ["extractlab"]
    assert httpx.get(f"{endpoint.url}/usage", headers=bearer(EARLIER), timeout=120).json()["spent"] == 10


@pytest.mark.parametrize(
    ("address", "cause"),
    [(ListenAddress(), "--route-prefix"), (ListenAddress(port=1, prefix="/x"), "already runs")],
)
def test_a_running_application_is_not_replaced(endpoint, address, cause):
    with pytest.raises(InputError, match=cause), hosted(serve.deployment(lambda: 1).bind(), address):
        pass
    assert predict(endpoint.url, [1] * 8, PLENTY).status_code == 200


def test_no_key_or_secret_reaches_logs_the_dashboards_data_or_the_ledger(endpoint):
    assert predict(endpoint.url, [1] * 8, PLENTY + "x").status_code == 401
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    files = [*filter(Path.is_file, logs.rglob("*")), *endpoint.keys.parent.glob("*.ledger*")]
    assert any("replica" in file.name for file in files)
    shown = json.dumps(_get_global_client().get_serve_details())  # as the dashboard does
    written = b"".join(file.read_bytes() for file in files) + shown.encode()
    assert b"hush-7f3a91c4" not in written
