"""Shares a replica's one model thread between keys, and bounds the work that a key gets without paying."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from extractlab.serve.errors import RequestError

# A key's unpaid requests may take this many seconds of computing at once, and then this share of the time.
UNPAID_BURST_SECONDS, UNPAID_SHARE = 5.0, 0.05


@dataclass
class Turn:
    """One request's work."""

    key: str | None
    work: Callable[[], Any]
    result: Future[Any] = field(default_factory=Future)
    seconds: float = 0.0  # of processor time, once it is done


class Turns:
    """Runs one request of each waiting key in turn, and each key's in the order in which they came."""

    def __init__(self) -> None:
        # Not the event loop, which must stay free for health checks, and only one, as a model may keep state.
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
        self._lock = threading.Lock()
        self._waiting: dict[str | None, deque[Turn]] = {}  # the first key is next
        self._repaid_at: dict[str | None, float] = {}  # when each key will have its whole burst again

    def submit(self, key: str | None, work: Callable[[], Any]) -> Turn:
        turn = Turn(key, work)
        with self._lock:
            self._waiting.setdefault(key, deque()).append(turn)
        self._thread.submit(self._run_next)
        return turn

    def count_unpaid(self, turn: Turn) -> None:
        """Hold a turn's time against its key. It may still be running, if its client has hung up."""

        def add(_result: Future[Any]) -> None:
            with self._lock:
                start = max(self._repaid_at.get(turn.key, -math.inf), time.monotonic())
                self._repaid_at[turn.key] = start + turn.seconds / UNPAID_SHARE

        if turn.key is not None:  # without keys, one client would lock out all the others
            turn.result.add_done_callback(add)

    def check(self, key: str | None) -> None:
        """Refuse a key that has had more unpaid work than its share."""
        wait = self._repaid_at.get(key, -math.inf) - time.monotonic() - UNPAID_BURST_SECONDS / UNPAID_SHARE
        if wait > 0:
            raise RequestError(
                503,
                "Too many of this key's requests were refused, empty or abandoned. Try again in "
                f"{math.ceil(wait)} seconds.",
                math.ceil(wait),
            )

    def _run_next(self) -> None:
        with self._lock:
            key, turns = next(iter(self._waiting.items()))
            turn = turns.popleft()
        if turn.result.set_running_or_notify_cancel():
            self._run(turn)
        with self._lock:  # only now, so that a key that came meanwhile goes first
            del self._waiting[key]
            if turns:
                self._waiting[key] = turns

    def _run(self, turn: Turn) -> None:
        started = time.thread_time()
        try:
            self.check(turn.key)
            try:
                outcome = turn.work()
            finally:
                turn.seconds = time.thread_time() - started
        except BaseException as error:
            turn.result.set_exception(error)
        else:
            turn.result.set_result(outcome)
