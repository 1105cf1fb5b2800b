import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import numpy as np
import pytest

import extractlab
from extractlab.errors import InputError, RunError
from extractlab.targets.endpoint import http
from extractlab.targets.endpoint.address import parse_address, read_key
from extractlab.targets.endpoint.budget import Budget
from extractlab.targets.endpoint.client import Endpoint
from extractlab.targets.endpoint.http import Connection, Reply
from extractlab.targets.endpoint.protocols.interface import RowLayout
from extractlab.targets.endpoint.protocols.open_inference import OpenInference
from extractlab.targets.meter import FAILED_REQUESTS, Meter
from extractlab.targets.oracle import BudgetSpent

KEY = "s3cret-key"
X = np.random.default_rng(0).normal(size=(1000, 8))


def discover(connection, row_shape):
    return OpenInference().discover(connection, row_shape and RowLayout(row_shape))


@pytest.fixture
def connect(monkeypatch):
    monkeypatch.setattr(http, "BACKOFF", (0.0,) * 3)
    opened = []

    def run(url, max_queries=10**6, rate_limit=None, row_shape=None):
        opened.append(connection := Connection(parse_address(url), KEY, rate_limit))
        budget = Budget(max_queries, {"test": Meter(), FAILED_REQUESTS: Meter()})
        return Endpoint(connection, discover(connection, row_shape), budget)

    yield run
    for connection in opened:
        connection.close()


@pytest.mark.parametrize("path", ["", "/", "/v2", "/v2/models/m", "/v2/models/m/infer/"])
@pytest.mark.parametrize("binary", [True, False])
def test_float64_arrives_bit_for_bit_at_any_form_of_url(mock_server, connect, path, binary):
    server = mock_server(binary=binary)
    x = X * 10.0 ** np.random.default_rng(1).integers(-300, 30, X.shape)
    endpoint = connect(server.url + path)
    assert (endpoint.labels(x, "test") == server.label(x)).all()
    assert server.last.tobytes() == x.tobytes()
    assert (server.was_binary, server.requests, endpoint.budget.spent) == (binary, 1, 1000)


@pytest.mark.parametrize(
    ("shape", "requests"), [([-1, 2, 4], 1), ([-1, -1], 1), ([1, 8], 20), ([8], 20), (None, 1)]
)
def test_a_foreign_server_of_float32_scores_is_understood(mock_server, connect, shape, requests):
    inputs = [{"name": "dense", "datatype": "FP32", "shape": shape}] if shape else []
    server = mock_server(binary=False, outputs={"out": "logits"}, metadata={"inputs": inputs})
    (*_, answered) = connect(server.url, row_shape=(8,)).answers(X[:20], "test", scores=True)
    assert server.requests == requests
    assert server.last.dtype == (np.float32 if shape else np.float64)
    assert (answered.labels == server.label(server.last)).all()
    assert np.array_equal(answered.scores, server.logits(server.last))


@pytest.mark.parametrize("fault", [500, 503, "drop"])
def test_a_retried_row_counts_again(mock_server, connect, fault):
    server = mock_server(faults={1: fault, 2: fault}, retry_after="0")
    endpoint = connect(server.url)
    assert (endpoint.labels(X, "test") == server.label(X)).all()
    assert endpoint.budget.counts == {"test": 1000, FAILED_REQUESTS: 2000}
    assert server.received == 3000


@pytest.mark.parametrize("retry_after", [None, "0"])
def test_a_throttle_is_waited_out_for_a_bounded_time_and_costs_no_budget(mock_server, connect, retry_after):
    server = mock_server(faults=dict.fromkeys((1, 2, *range(4, 99)), 429), retry_after=retry_after)
    endpoint = connect(server.url)
    assert (endpoint.labels(X, "test") == server.label(X)).all()
    assert endpoint.refusal is None
    with pytest.raises(BudgetSpent, match="rate limit did not lift"):
        endpoint.labels(X, "test")
    assert (server.requests, endpoint.budget.spent) == (3 + 4, 1000)


@pytest.mark.parametrize(
    ("body", "passes"),
    [
        ("", True),
        ('{"message": "Too Many Requests"}', True),
        ('{"message": "API rate limit exceeded"}', True),
        ("Quota exceeded for quota metric 'Requests' and limit 'Requests per minute'", True),
        ("Resource has been exhausted (e.g. check quota).", True),
        ('{"error": "This key\'s query budget has 4 rows left, and the request has 5."}', False),
        ('{"message":"Limit Exceeded"}', False),
        ('{"error": {"code": "insufficient_quota"}}', False),
        ("Rate limit quota violation. Quota limit exceeded.", False),
        ("You have reached your daily limit", False),
    ],
)
def test_a_429_passes_unless_it_names_a_spent_budget(body, passes):
    assert Reply(429, httpx.Headers(), body.encode()).is_throttle == passes


def test_a_function_that_is_throttled_is_called_again(monkeypatch):
    monkeypatch.setattr(http, "BACKOFF", (0.0,) * 3)
    statuses = [200, 429, 429]

    def paid(x):
        request = httpx.Request("POST", "http://127.0.0.1")
        httpx.Response(statuses.pop() if statuses else 200, request=request).raise_for_status()
        return (x[:, 0] > 0).astype(int)

    assert extractlab.check(paid, (X, (X[:, 0] > 0).astype(int)), budget=320).accuracy == 1


@pytest.mark.parametrize("secret", [{"key": KEY}, {"key": None, "headers": {"X-Api-Key": KEY}}])
def test_a_key_leaves_the_machine_unencrypted_only_when_asked_to(secret):
    """Making a connection sends nothing."""
    for url in (
        "http://192.0.2.1",
        "HTTP://api.invalid:443",
        "http://localhost.invalid",
        "http://a.localhost",
    ):
        with pytest.raises(InputError, match="--allow-http") as refusal:
            Connection(parse_address(url), **secret)
        assert KEY not in str(refusal.value)
        Connection(parse_address(url), **secret, allow_http=True).close()
        Connection(parse_address(url), None).close()
    for url in ("https://api.invalid", "http://localhost:8000", "http://127.0.0.2", "http://[::1]"):
        Connection(parse_address(url), **secret).close()


def test_retries_end_at_their_bound_or_at_the_budget(mock_server, connect):
    server = mock_server(faults=dict.fromkeys(range(99), 500))
    with pytest.raises(RunError, match="HTTP 500") as failure:
        connect(server.url).labels(X, "test")
    assert server.requests == 4
    assert KEY not in str(failure.value)
    with pytest.raises(BudgetSpent):
        connect(server.url, max_queries=2999).labels(X, "test")
    assert server.requests == 6


def test_each_retry_waits_its_own_backoff_and_the_last_failure_waits_for_nothing(
    mock_server, connect, monkeypatch
):
    endpoint = connect(mock_server(faults={1: 503, 2: "drop", 3: 503, 4: "drop"}, retry_after="2").url)
    monkeypatch.setattr(http, "BACKOFF", (1.0, 1.5, 4.0))
    monkeypatch.setattr(endpoint.connection, "_hold", (pauses := []).append)
    with pytest.raises(RunError, match="No answer came"):
        endpoint.labels(X, "test")
    assert pauses == [2.0, 1.5, 4.0]
    assert endpoint.budget.counts == {"test": 0, FAILED_REQUESTS: 4000}


def test_a_refused_connection_costs_nothing_and_is_retried_only_for_rows(mock_server, connect, monkeypatch):
    endpoint, attempts = connect(mock_server().url), []

    def refuse(*arguments):
        attempts.append(arguments)
        raise httpx.ConnectError("Connection refused")

    monkeypatch.setattr(endpoint.connection, "_send", refuse)
    with pytest.raises(RunError, match="Connection refused"):
        discover(endpoint.connection, None)
    assert len(attempts) == 1
    with pytest.raises(RunError, match="Connection refused"):
        endpoint.labels(X, "test")
    assert (len(attempts), endpoint.budget.spent) == (1 + 4, 0)


def test_retry_after_is_waited_for_unless_it_is_too_long(mock_server, connect):
    server = mock_server(faults={1: 429}, retry_after="0.3")
    connect(server.url).labels(X, "test")
    assert server.times[1] - server.times[0] >= 0.3  # a lower bound, which a slow machine cannot break
    server = mock_server(faults={1: 429}, retry_after="Fri, 31 Dec 2100 23:59:59 GMT")
    with pytest.raises(BudgetSpent, match="rate limit"):
        list(connect(server.url).answers(X, "test", leftovers=True))
    assert server.requests == 1


@pytest.mark.parametrize(
    ("text", "seconds"), [("7", 7), ("-1", 0), ("nan", 0), ("soon", 0), ("inf", math.inf)]
)
def test_any_retry_after_is_a_wait(text, seconds):
    assert Reply(503, httpx.Headers({"Retry-After": text}), b"").retry_after == seconds


def test_smaller_requests_use_up_a_key_and_refused_rows_cost_nothing(mock_server, connect):
    server = mock_server(budget=777)
    endpoint, labels = connect(server.url), []
    with pytest.raises(BudgetSpent, match="budget ran out"):
        endpoint.labels(X, "test")
    assert server.requests == 1
    with suppress(BudgetSpent):
        for answered in endpoint.answers(X, "test", leftovers=True):
            labels += answered.labels.tolist()
    assert labels == server.label(X[:777]).tolist()
    assert endpoint.budget.spent == server.answered == 777


@pytest.mark.parametrize("status", [400, 413])
def test_a_batch_over_the_limit_is_split_once_and_for_all(mock_server, connect, status):
    server = mock_server(most_rows=300, too_large=status)
    endpoint = connect(server.url)
    for _ in range(2):
        assert (endpoint.labels(X, "test") == server.label(X)).all()
    assert (server.requests, endpoint.budget.spent, server.answered) == (2 + 8, 2000, 2000)


def test_threads_share_the_budget_and_the_rate(mock_server, connect):
    server, started = mock_server(faults=dict.fromkeys(range(0, 99, 5), 503)), time.monotonic()
    endpoint = connect(server.url, max_queries=1000, rate_limit=2000)

    def work(_):
        with suppress(BudgetSpent):
            while True:
                endpoint.labels(X[:50], "test")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert server.received == endpoint.budget.spent == 1000
    assert all(50 * sent <= 2000 * (at - started) for sent, at in enumerate(sorted(server.times), 1))


def test_a_redirect_is_followed_only_on_the_same_server(mock_server, connect):
    server, other = mock_server(), mock_server()
    server.redirect = "/v2/models/m/versions/1/infer"
    endpoint = connect(server.url)
    assert (endpoint.labels(X, "test") == server.label(X)).all()
    assert endpoint.budget.spent == 1000
    for base in (
        other.url,
        server.url.replace("127.0.0.1", "localhost"),
        server.url.replace("http", "https"),
    ):
        server.redirect = f"{base}/v2/models/m/versions/1/infer"
        with pytest.raises(InputError, match="redirects"):
            connect(server.url).labels(X, "test")
    assert (other.requests, server.answered) == (0, 1000)


def test_a_proxy_in_the_environment_does_not_get_loopback(mock_server, connect, monkeypatch):
    server, proxy = mock_server(), mock_server()
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    connect(server.url).labels(X, "test")
    assert (server.answered, proxy.requests) == (1000, 0)


def test_no_error_repeats_a_secret(mock_server, connect, monkeypatch):
    with pytest.raises(InputError, match=r"401.*EXTRACTLAB_API_KEY") as refusal:
        connect(mock_server(key="another").url)
    errors = [refusal]
    for url in (f"http://me:{KEY}@127.0.0.1", f"http://127.0.0.1/?key={KEY}", f"http://me:{KEY}/", KEY):
        with pytest.raises(InputError, match="--url") as refusal:
            parse_address(url)
        errors.append(refusal)
    monkeypatch.setenv("EXTRACTLAB_API_KEY", f"{KEY}\nX: y")
    with pytest.raises(InputError) as refusal:
        read_key()
    assert not any(
        KEY in str(each.getrepr(style="native")).split("Error:", 1)[1] for each in (*errors, refusal)
    )


def _outputs(data, shape, datatype="INT64", name="label"):
    return (
        f'{{"outputs": [{{"name": "{name}", "datatype": "{datatype}", "shape": {shape}, {data}}}]}}'.encode()
    )


@pytest.mark.parametrize(
    "body",
    [
        b"<html>",
        b"[" * 100_000,
        b'{"outputs": 3}',
        _outputs('"data": [0, 1, 2]', [3]),
        _outputs('"data": [0]', [2]),
        _outputs('"data": [0, -1]', [2]),
        _outputs('"data": [0, 3]', [2]),
        _outputs('"data": [0, 0.5]', [2]),
        _outputs('"data": [0, null]', [2]),
        _outputs('"data": ["a", "b"]', [2], "BYTES"),
        _outputs('"parameters": {"binary_data_size": 16}', [2]),
        _outputs('"data": [0, NaN, 1, 0, 0, 1]', [2, 3], "FP64", "scores"),
        _outputs('"data": [0, 1, 1, 0]', [2, 2], "FP64", "scores"),
    ],
    ids=lambda body: body[-30:].decode(),
)
def test_a_malformed_answer_is_one_message_and_its_rows_count(mock_server, connect, body):
    endpoint = connect(mock_server(faults={1: body}).url)
    with pytest.raises(RunError, match="its answer"):
        endpoint.labels(X[:2], "test")
    assert endpoint.budget.spent == 2


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ("text", "does not follow"),
        ([{"name": "x"}], "does not follow"),
        ([{"name": "x", "datatype": "FP64", "shape": [-1, "8"]}], "does not follow"),
        ([{"name": "x", "datatype": "FP64", "shape": [-1, 10**12]}], "a row must have"),
        ([{"name": "x", "datatype": "FP64", "shape": [-1, -1]}], "Give --data"),
        ([{"name": "x", "datatype": "BYTES", "shape": [-1, 1]}], "not a tensor of numbers"),
        ([{"name": "x", "datatype": "FP64", "shape": [-1, 8]}] * 2, "2 input tensors"),
    ],
)
def test_unusable_metadata_is_refused_with_its_cause(mock_server, inputs, cause):
    address = parse_address(mock_server(metadata={"inputs": inputs}).url)
    with closing(Connection(address, None)) as connection, pytest.raises(InputError, match=cause):
        discover(connection, None)
