"""What all replicas of an endpoint share: the keys, the ledger, the guard's verdicts and the metrics.

It runs in an actor of its own, so it imports no PyTorch.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from extractlab.defenses.guard.buckets import AnsweredRows, GuardMode, GuardReading, GuardSignal
from extractlab.serve.keys import ApiKey, KeyTable, WatchedKeys
from extractlab.serve.ledger import ALL_KEYS, Account, UsageLedger
from extractlab.serve.metrics import RequestMetrics, operator_metrics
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

    A replica passes what it knows of a key, from start-up. That counts only if the keys file is not here.
    """

    def __init__(
        self,
        models: Iterable[str],
        ledger: str | None,
        keys: str | None = None,
        guard: str = GuardMode.OFF,
        suspend_unlike: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._open_ledger = None if ledger is None else UsageLedger(Path(ledger))
        self._alerts_file = None if ledger is None else alerts_path(Path(ledger))
        self._keys = None if keys is None else WatchedKeys(Path(keys))
        suspending = {GuardSignal.BOUNDARY, GuardSignal.UNLIKE} if suspend_unlike else {GuardSignal.BOUNDARY}
        self._suspending = suspending if GuardMode(guard) == GuardMode.SUSPEND else set()
        self._clock = clock
        self._answered = AnsweredRows()
        self._metrics = RequestMetrics(models)

    def account(self, hashed: str, known: ApiKey | None) -> Account | None:
        """Return where a key stands, or None if it is unknown or revoked."""
        keys = self._current_keys()
        key = known if keys is None else keys.get(hashed)
        return None if key is None or key.revoked else self._ledger.account(key, self._clock())

    def charge(
        self, model: str, rows: int, seconds: float, key: ApiKey, reading: GuardReading | None = None
    ) -> Charge:
        """Charge all the rows of an answer that is ready, or none. The outcome is on disk on return."""
        ledger, now, client = self._ledger, self._clock(), f"{key.hash} {model}"
        with ledger.transaction():
            account = self.account(key.hash, key)
            if account is None or account.suspended or rows > account.remaining:
                return Charge(False, account)
            suspended, alerts = False, list[GuardSignal]()
            if reading is not None:
                new = self._answered.without_repeats(client, reading)
                suspended, alerts = self._judge(key.hash, model, new, now)
            if not suspended:
                ledger.add_rows(key.hash, rows, now)
        for signal in alerts:
            self._log_alert(account.key, model, signal, now)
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

    def metrics(self, known: KeyTable | None = None) -> bytes:
        """Return the metrics in Prometheus's text format. With `known`, for operators, each key's too."""
        if known is None:
            return self._metrics.text()
        keys = self._current_keys()
        is_sound = self._keys is not None and self._keys.is_sound
        listed = (known if keys is None else keys).values()
        return self._metrics.text() + operator_metrics(self._ledger, listed, is_sound, self._clock())

    @property
    def _ledger(self) -> UsageLedger:
        assert self._open_ledger is not None
        return self._open_ledger

    def _current_keys(self) -> KeyTable | None:
        return None if self._keys is None else self._keys.current()

    def _judge(
        self, key: str, model: str, reading: GuardReading, now: float
    ) -> tuple[bool, list[GuardSignal]]:
        """Take a request's tokens. Return whether that suspends the key, and the alerts that are due."""
        ledger = self._ledger
        own, shared = (ledger.buckets(owner, model).after(reading) for owner in (key, ALL_KEYS))
        ledger.set_buckets(key, model, own)
        tripped = [(key, signal) for signal in own.tripped]
        # The whole key, and not only these rows: refusing those would make a band's edge a new boundary.
        if suspended := not self._suspending.isdisjoint(own.tripped):
            ledger.suspend(key)
        else:
            ledger.set_buckets(ALL_KEYS, model, shared)
            tripped += [(ALL_KEYS, GuardSignal.ALL_KEYS)] * (GuardSignal.BOUNDARY in shared.tripped)
        due = []
        for owner, signal in tripped:
            last = ledger.alerts(owner).get(signal)
            if suspended or last is None or now - last >= ALERT_PAUSE_SECONDS:
                ledger.add_alert(owner, signal, now)
                due.append(signal)
        return suspended, due

    def _log_alert(self, key: ApiKey, model: str, signal: GuardSignal, now: float) -> None:
        """Write one line of JSON to Ray's log and, as a private Ray's log is short-lived, to a file."""
        when = datetime.fromtimestamp(now, UTC).isoformat(timespec="seconds")
        about = {"event": "guard_alert", "time": when, "signal": signal, "model": model}
        line = json.dumps(about | asdict(self._ledger.report(key, now)))
        logger.warning("%s", line)
        assert self._alerts_file is not None
        try:
            with open(self._alerts_file, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(f"{line}\n")
        except OSError as error:  # the alert is in the ledger, and the request's outcome stands
            logger.error("The alert cannot be added to %s: %s", self._alerts_file, error.strerror)
