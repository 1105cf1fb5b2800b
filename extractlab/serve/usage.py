"""What all replicas of an endpoint share: the ledger of each key's spent rows, and the metrics.

It runs in an actor of its own, so it imports no PyTorch.
"""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from extractlab.errors import InputError
from extractlab.storage import check_version

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"xlab")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


@dataclass(frozen=True)
class Charge:
    """The outcome of charging a request's rows to a key."""

    paid: bool
    spent: int  # in all, with this charge if it was paid


class UsageLedger:
    """The rows that each key has spent, in a SQLite file.

    A charge is one transaction, so it holds even if two servers share the file.
    """

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._prepare(path)
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"The ledger {path} cannot be used: {error}. Restore it, or name another file as the ledger, "
                "which starts every budget afresh."
            ) from None

    def spent(self, key: str) -> int:
        found = self._db.execute("SELECT rows FROM spent WHERE key_hash = ?", (key,)).fetchone()
        return found[0] if found else 0

    def charge(self, key: str, rows: int, budget: int) -> Charge:
        """Charge all of `rows`, or none if `budget` cannot cover them. It is on disk on return."""
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if (spent := self.spent(key)) + rows > budget:
                return Charge(False, spent)
            self._db.execute("INSERT OR REPLACE INTO spent VALUES (?, ?)", (key, spent + rows))
        return Charge(True, spent + rows)

    def close(self) -> None:
        self._db.close()

    def _prepare(self, path: Path) -> None:
        """Create the table in a new file, and refuse a file that is foreign, newer or damaged."""
        db = self._db
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                db.execute("CREATE TABLE spent (key_hash TEXT PRIMARY KEY, rows INTEGER NOT NULL)")
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is not extractlab's")
        check_version(path, db.execute("PRAGMA user_version").fetchone()[0], FORMAT_VERSION)
        if db.execute("PRAGMA quick_check").fetchone()[0] != "ok":
            raise sqlite3.DatabaseError("it is damaged")
        # With a write-ahead log, a copy of this file alone would lack the latest charges.
        db.execute("PRAGMA journal_mode = TRUNCATE")
        db.execute("PRAGMA synchronous = FULL")


@dataclass(frozen=True)
class Account:
    """An API key and its budget in rows."""

    key: str  # its hash
    budget: int


class UsageTracker:
    """The ledger and the Prometheus metrics. Its methods must run one at a time, as an actor's do."""

    def __init__(self, models: Iterable[str], ledger: str | None) -> None:
        self._ledger = None if ledger is None else UsageLedger(Path(ledger))
        self._registry = registry = CollectorRegistry()
        self._rows = Counter("extractlab_rows", "Rows answered", ["model"], registry=registry)
        self._requests = Counter(
            "extractlab_requests",
            "Inference requests, by HTTP status",
            ["model", "status"],
            registry=registry,
        )
        self._seconds = Histogram(
            "extractlab_request_seconds",
            "From a request's arrival at a replica until its answer is ready",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        for model in models:
            self._rows.labels(model)

    def record_answer(self, model: str, rows: int, seconds: float, account: Account | None) -> Charge:
        """Charge for an answer that is ready, and count it if it is paid for."""
        charge = Charge(True, 0)
        if account is not None:
            assert self._ledger is not None
            charge = self._ledger.charge(account.key, rows, account.budget)
        if charge.paid:
            self._rows.labels(model).inc(rows)
            self._seconds.labels(model).observe(seconds)
            self.record_status(model, 200)
        return charge

    def record_status(self, model: str, status: int) -> None:
        self._requests.labels(model, status).inc()

    def spent(self, key: str) -> int:
        assert self._ledger is not None
        return self._ledger.spent(key)

    def metrics(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        return generate_latest(self._registry)
