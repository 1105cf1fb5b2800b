"""What all replicas of an endpoint share: the keys, the ledger, the guard's verdicts and the metrics.

It runs in an actor of its own, so it imports no PyTorch.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from extractlab.defenses.guard.buckets import AnsweredRows, GuardReading, GuardSignal
from extractlab.errors import RunError
from extractlab.serve.keys import ApiKey, WatchedKeys
from extractlab.serve.ledger import ALL_KEYS, Account, KeyReport, UsageLedger
from extractlab.serve.ledger_loss import WatchedLedger
from extractlab.serve.metrics import RequestMetrics, key_metrics
from extractlab.serve.settings import alerts_path

ALERT_PAUSE_SECONDS = 600  # a signal that keeps tripping for a key alerts only this often

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Charge:
    """The outcome of charging a request's rows to a key."""

    paid: bool
    account: Account | None  # afterwards. None if the key is no longer known


class UsageTracker:
    """Decides whether an answer may be sent. Its methods must run one at a time, as an actor's do.

    Those that need the keys file and the ledger raise RunError while either cannot be used.
    """

    def __init__(
        self,
        models: Iterable[str],
        ledger: str | None,
        keys: str | None = None,
        suspending: Iterable[str] = (),
        suspend_unlike: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """The guards of the `suspending` models suspend a key. Those of the others only alert."""
        self._files = None
        if keys and ledger:
            self._files = WatchedKeys(Path(keys)), WatchedLedger(Path(keys), Path(ledger))
        self._alerts_file = None if ledger is None else alerts_path(Path(ledger))
        signals = {GuardSignal.BOUNDARY, GuardSignal.UNLIKE} if suspend_unlike else {GuardSignal.BOUNDARY}
        self._suspending = dict.fromkeys(suspending, signals)
        self._clock = clock
        self._answered = AnsweredRows()
        self._metrics = RequestMetrics(models)
        self._fault = ""  # the last one that was logged

    def check(self) -> None:
        """Raise RunError unless a charge could be made now."""
        with self._opened() as (keys, ledger):
            keys.current()
            ledger.try_writing()
        self._fault = ""

    def account(self, hashed: str, now: float | None = None) -> Account | None:
        """Return where a key stands at the time `now`, or None if it is unknown or revoked."""
        with self._opened() as (keys, ledger):
            return _account(keys, ledger, hashed, self._clock() if now is None else now)

    def charge(
        self, model: str, rows: int, seconds: float, key: ApiKey, reading: GuardReading | None = None
    ) -> Charge:
        """Charge all the rows of an answer that is ready, or none. The outcome is on disk on return."""
        now, client = self._clock(), f"{key.hash} {model}"
        with self._opened(to_write=True) as (keys, ledger):
            account = _account(keys, ledger, key.hash, now)
            if account is None or account.suspended or rows > account.remaining:
                return Charge(False, account)
            suspended, due = False, list[GuardSignal]()
            if reading is not None:
                new = self._answered.in_context(client, reading)
                suspended, due = self._judge(ledger, key.hash, model, new, now)
            if not suspended:
                ledger.add_rows(key.hash, rows, now)
            alerts = {signal: ledger.report(account.key, now) for signal in due}
        self._fault = ""
        for signal, report in alerts.items():
            self._log_alert(report, model, signal, now)
        if suspended:
            return Charge(False, replace(account, suspended=True))
        if reading is not None:
            self._answered.remember(client, reading)
        self.record_answer(model, rows, seconds)
        return Charge(True, replace(account, spent=account.spent + rows))

    def record_answer(self, model: str, rows: int, seconds: float) -> None:
        self._metrics.record_answer(model, rows, seconds)

    def record_status(self, model: str, status: int) -> None:
        self._metrics.record_status(model, status)

    def record_unknown(self, model: str, counts: Mapping[str, int]) -> None:
        self._metrics.record_unknown(model, counts)

    def metrics(self) -> bytes:
        """Return the metrics in Prometheus's text format, with those of any keys."""
        if self._files is None:
            return self._metrics.text()
        with self._opened() as (keys, ledger):
            listed = keys.current().values()
            return self._metrics.text() + key_metrics(ledger, listed, keys.is_sound, self._clock())

    @contextmanager
    def _opened(self, to_write: bool = False) -> Iterator[tuple[WatchedKeys, UsageLedger]]:
        """Yield the keys and the ledger. A fault is logged once, and not for every request."""
        assert self._files is not None
        keys, watched = self._files
        try:
            with watched.writing() if to_write else watched.reading() as ledger:
                yield keys, ledger
        except RunError as error:
            if str(error) != self._fault:
                logger.error("No request with a key is answered. %s", error)
            self._fault = str(error)
            raise

    def _judge(
        self, ledger: UsageLedger, key: str, model: str, reading: GuardReading, now: float
    ) -> tuple[bool, list[GuardSignal]]:
        """Take a request's tokens. Return whether that suspends the key, and the alerts that are due."""
        own, shared = (ledger.buckets(owner, model).after(reading) for owner in (key, ALL_KEYS))
        ledger.set_buckets(key, model, own)
        tripped = [(key, signal) for signal in own.tripped]
        # The whole key, and not only these rows: refusing those would make a band's edge a new boundary.
        if suspended := not self._suspending.get(model, set()).isdisjoint(own.tripped):
            ledger.suspend(key)
        else:
            ledger.set_buckets(ALL_KEYS, model, shared)
            tripped += [(ALL_KEYS, GuardSignal.ALL_KEYS)] * (GuardSignal.BOUNDARY in shared.tripped)
        due = []
        for owner, signal in tripped:
            last = ledger.alerts(owner).get(signal)
            if suspended or last is None or abs(now - last) >= ALERT_PAUSE_SECONDS:
                ledger.add_alert(owner, signal, now)
                due.append(signal)
        return suspended, due

    def _log_alert(self, report: KeyReport, model: str, signal: GuardSignal, now: float) -> None:
        """Write one line of JSON to Ray's log and, as a private Ray's log is short-lived, to a file."""
        when = datetime.fromtimestamp(now, UTC).isoformat(timespec="seconds")
        about = {"event": "guard_alert", "time": when, "signal": signal, "model": model}
        line = json.dumps(about | asdict(report))
        logger.warning("%s", line)
        assert self._alerts_file is not None
        try:
            with open(self._alerts_file, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(f"{line}\n")
        except OSError as error:  # the alert is in the ledger, and the request's outcome stands
            logger.error("The alert cannot be added to %s: %s", self._alerts_file, error.strerror)


def _account(keys: WatchedKeys, ledger: UsageLedger, hashed: str, now: float) -> Account | None:
    if (key := keys.current().get(hashed)) is None or key.revoked:
        return None
    ledger.follow_clock(hashed, now)
    return ledger.account(key, now)
