"""`extractlab keys` beside a running endpoint, and what a key may hold of a replica. No Ray is started."""

import asyncio
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
from starlette.requests import Request
from typer.testing import CliRunner

from extractlab.cli import app
from extractlab.errors import InputError
from extractlab.serve import bodies
from extractlab.serve.errors import RequestError
from extractlab.serve.keys import ApiKey, add_key, key_hash, read_keys
from extractlab.serve.ledger import UsageLedger
from extractlab.serve.model import ServedModel
from extractlab.serve.protocol import read_predict
from extractlab.serve.service import Service
from extractlab.serve.settings import Limits
from extractlab.serve.usage import UsageTracker

KEYS = Path("keys.txt")
RELEASED = Path(__file__).parents[1] / "release/fixtures"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def keys(line):
    return CliRunner().invoke(app, ["keys", *line.split()], catch_exceptions=False).stdout.strip()


def listed():
    return {line.split()[0]: line.split()[1:] for line in keys("list").splitlines()[1:]}


def status(client, key, rows=1):
    return client.post("/predict", json={"input": [[1] * 8] * rows}, headers={"X-API-Key": key}).status_code


def test_keys_are_added_changed_and_revoked_while_the_endpoint_runs(local_endpoint, bundle):
    alice = keys("add alice --budget 5")
    client = local_endpoint(bundle, KEYS)
    bob = keys("add bob@example.org --budget unlimited")
    assert [status(client, alice, 5), status(client, alice), status(client, bob, 7)] == [200, 429, 200]
    assert listed()["alice"] == ["5", "5/life", "0", "12.0", "spent"]
    KEYS.write_text(KEYS.read_text().replace(" 5/life", " 6/life"))
    keys("revoke bob@example.org")
    assert [status(client, alice), status(client, bob)] == [200, 401]
    assert client.get("/usage", headers={"X-API-Key": bob}).status_code == 401
    assert listed()["bob@example.org"] == ["7", "unlimited", "-", "12.0", "revoked"]
    stored = b"".join(path.read_bytes() for path in Path().iterdir()).decode("latin-1")
    assert key_hash(alice) in stored and alice not in stored and bob not in stored


def test_new_files_are_private():
    keys("add alice --budget 5")
    UsageLedger(Path("ledger")).close()
    assert {Path(name).stat().st_mode & 0o777 for name in (KEYS, "ledger")} == {0o600}


def test_a_wrong_edit_changes_nothing_and_an_emptied_file_admits_nobody(local_endpoint, bundle):
    alice, operator = keys("add alice --budget 9"), {"X-API-Key": keys("add ops --operator")}
    client = local_endpoint(bundle, KEYS)
    assert "extractlab_keys_file_ok 1.0" in client.get("/metrics", headers=operator).text
    KEYS.write_text(KEYS.read_text() + "half a line\n")
    assert status(client, alice) == 200
    assert "extractlab_keys_file_ok 0.0" in client.get("/metrics", headers=operator).text
    KEYS.write_text("")
    assert status(client, alice) == 401


def test_the_keys_from_start_up_hold_only_where_the_file_is_absent():
    key = ApiKey("hash", "alice", 5)
    assert UsageTracker(["m"], "ledger", "elsewhere.txt").account("hash", key).remaining == 5
    KEYS.write_text("half a line\n")
    assert UsageTracker(["m"], "ledger", str(KEYS)).account("hash", key) is None


@pytest.mark.parametrize(
    ("per", "statuses"),
    [("day", [200, 200, 429, 200]), ("month", [200, 429, 429, 200]), ("life", [200, 429, 429, 429])],
)
def test_a_budget_renews_with_the_calendar_and_not_with_a_restart(local_endpoint, bundle, per, statuses):
    key, found = keys(f"add alice --budget 3 --per {per}"), []
    for day in ((1, 30, 23), (1, 31, 0), (1, 30, 12), (2, 1, 0)):  # the third sets the clock back
        client = local_endpoint(bundle, KEYS, clock=datetime(2030, *day, tzinfo=UTC).timestamp)
        found.append(status(client, key, 3))
        assert status(client, key) == 429
    assert found == statuses
    assert listed()["alice"][0] == str(3 * statuses.count(200))


def test_only_an_operator_sees_names_and_tokens(local_endpoint, bundle):
    alice, operator = keys("add alice --budget 9"), keys("add ops --operator")
    client = local_endpoint(bundle, KEYS)
    assert [status(client, alice, 4), status(client, operator)] == [200, 429]
    for headers in ({}, {"X-API-Key": alice}, {"X-API-Key": "unknown"}):
        text = client.get("/metrics", headers=headers).text
        assert "extractlab_rows_total" in text and "alice" not in text and "tokens" not in text
    text = client.get("/metrics", headers={"X-API-Key": operator}).text
    assert 'extractlab_key_rows_total{name="alice"} 4.0' in text
    assert 'extractlab_key_remaining_rows{name="alice"} 5.0' in text
    assert alice not in text and key_hash(alice) not in text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("add alice --budget 1", "already has a key named alice"),
        ("add bob", "Give --budget"),
        ("add bob --budget 1.5", "whole number"),
        ('add a"}\x1b[2J --budget 1', "name must start"),
        ("revoke hush", "No key has that name"),
        ("resume alice", "no ledger"),
        ("list --keys absent.txt", "absent.txt cannot be read"),
    ],
)
def test_a_wrong_command_names_its_cause_and_changes_nothing(line, cause):
    keys("add alice --budget 5")
    before = KEYS.read_bytes()
    with pytest.raises(InputError, match=cause) as refused:
        keys(line)
    assert KEYS.read_bytes() == before
    assert "hush" not in str(refused.value) and "\x1b" not in str(refused.value)


def test_commands_at_the_same_time_lose_no_key():
    with ThreadPoolExecutor(6) as pool:
        made = list(pool.map(lambda number: add_key(KEYS, f"client-{number}", 1), range(12)))
    assert read_keys(KEYS).keys() == set(map(key_hash, made))


def test_the_releases_keys_file_and_ledger_take_the_new_commands(local_endpoint, bundle):
    for name in ("keys.txt", "keys.txt.ledger"):
        shutil.copyfile(RELEASED / name, name)
    metered = "metered-0123456789abcdef"
    name, new = read_keys(KEYS)[key_hash(metered)].name, keys("add new --budget 2 --per day")
    assert listed()[name] == ["60", "100/life", "40", "12.0", "active"]
    client = local_endpoint(bundle, KEYS)
    assert [status(client, metered, 41), status(client, metered, 39), status(client, new)] == [429, 200, 200]
    keys(f"revoke {name}")
    assert status(client, metered) == 401 and metered not in KEYS.read_text()
    with closing(sqlite3.connect("keys.txt.ledger")) as ledger:  # as the release reads it
        assert ledger.execute("PRAGMA user_version").fetchone() == (1,)
        assert (key_hash(metered), 99) in ledger.execute("SELECT * FROM spent").fetchall()


def upload(key, receive):
    return Request({"type": "http", "headers": [(b"x-api-key", key.encode())]}, receive)


async def whole_body():
    return {"type": "http.request", "body": b'{"input": [1, 1, 1, 1, 1, 1, 1, 1]}'}


@pytest.fixture
def outcome(bundle):
    """`await outcome(key, receive)`: the status of a request whose body comes from `receive`."""
    KEYS.write_text("spent 0\nsuspended 9\nslow 99\nother 9\n")
    with closing(UsageLedger(Path("ledger"))) as ledger:
        ledger.suspend(key_hash("suspended"))
    tracker, model = UsageTracker(["m"], "ledger", str(KEYS)), ServedModel("m", bundle)

    async def call_tracker(method, *arguments):
        return getattr(tracker, method)(*arguments)

    service = Service([model], call_tracker, read_keys(KEYS), Limits())

    async def answer(key, receive):
        try:
            await service.answer(upload(key, receive), model, read_predict)
        except RequestError as error:
            return error.status
        return 200

    return answer


@pytest.mark.parametrize(("key", "expected"), [("spent", 429), ("suspended", 403), ("unknown", 401)])
def test_a_key_that_can_get_no_row_is_refused_before_its_body_is_read(outcome, key, expected):
    assert asyncio.run(outcome(key, lambda: pytest.fail("the body was read"))) == expected


def test_one_keys_stalled_uploads_leave_room_for_another_key(outcome):
    async def run():
        resumed = asyncio.Event()

        async def stalled():
            await resumed.wait()
            return await whole_body()

        uploads = [asyncio.create_task(outcome("slow", stalled)) for _ in range(200)]
        other = await asyncio.create_task(outcome("other", whole_body))
        refused = [each.result() for each in uploads if each.done()]
        resumed.set()
        await asyncio.gather(*uploads)
        return other, refused, await outcome("slow", whole_body)

    assert asyncio.run(run()) == (200, [503] * (200 - Limits().max_key_uploads), 200)


def test_a_body_that_trickles_meets_a_deadline(monkeypatch):
    async def trickle():
        await asyncio.sleep(0.01)
        return {"type": "http.request", "body": b" ", "more_body": True}

    monkeypatch.setattr(bodies, "UPLOAD_SECONDS", 0.1)
    with pytest.raises(RequestError, match=r"not whole after 0\.1 seconds") as refused:
        asyncio.run(bodies.read_body(upload("key", trickle), 1000))
    assert refused.value.status == 408
