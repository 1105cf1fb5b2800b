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
# After unpaid work, a key's next turn waits this many times as long. Parsing holds Python's lock, so turns
# that followed each other closely would keep the event loop from reading the requests of other keys.
UNPAID_REST = 3


@dataclass
class Turn:
    """One request's work."""

    key: str | None
    work: Callable[[], Any]
    result: Future[Any] = field(default_factory=Future)
    seconds: float = 0.0  # of processor time, once it is done
    is_counted: bool = False  # as unpaid


class Turns:
    """Runs one request of each waiting key in turn, and each key's in the order in which they came."""

    def __init__(self) -> None:
        # Not the event loop, which must stay free for health checks, and only one, as a model may keep state.
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
        self._changed = threading.Condition()
        self._waiting: dict[str | None, deque[Turn]] = {}  # the first key is next
        self._repaid_at: dict[str | None, float] = {}  # when each key will have its whole burst again
        self._rests_until: dict[str | None, float] = {}

    def submit(self, key: str | None, work: Callable[[], Any]) -> Turn:
        turn = Turn(key, work)
        with self._changed:
            self._waiting.setdefault(key, deque()).append(turn)
            self._changed.notify()
        self._thread.submit(self._run_next)
        return turn

    def count_unpaid(self, turn: Turn) -> None:
        """Hold a turn's time against its key. It may still be running, if its client has hung up."""
        turn.result.add_done_callback(lambda _: self._count(turn))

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

    def _count(self, turn: Turn) -> None:
        with self._changed:
            # Without keys, one client would lock out all the others.
            if turn.key is not None and turn.seconds and not turn.is_counted:
                now, turn.is_counted = time.monotonic(), True
                start = max(self._repaid_at.get(turn.key, now), now)
                self._repaid_at[turn.key] = start + turn.seconds / UNPAID_SHARE
                self._rests_until[turn.key] = now + UNPAID_REST * turn.seconds

    def _next_key(self) -> str | None:
        """Return the first waiting key that is not resting, once there is one."""
        while True:
            now = time.monotonic()
            rests = {key: self._rests_until.get(key, now) - now for key in self._waiting}
            for key, seconds in rests.items():
                if seconds <= 0:
                    return key
            self._changed.wait(min(rests.values()))

    def _run_next(self) -> None:
        with self._changed:
            turns = self._waiting[key := self._next_key()]
            turn = turns.popleft()
        if turn.result.set_running_or_notify_cancel():
            self._run(turn)
        with self._changed:  # only now, so that a key that came meanwhile goes first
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
            self._count(turn)  # at once, so that it holds for the key's next turn
            turn.result.set_exception(error)
        else:
            turn.result.set_result(outcome)
