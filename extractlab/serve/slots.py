"""Limits how many requests a replica holds, in all and for each key."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from extractlab.serve.errors import RequestError


class Slots:
    """`total` places, of which one key may hold `share`. A key that holds none always gets one.

    Only the event loop's thread may use it.
    """

    def __init__(self, total: int, share: int) -> None:
        self._total, self._share = total, share
        self._held: Counter[str | None] = Counter()

    def check(self, key: str | None) -> None:
        if (own := self._held[key]) and (own >= self._share or self._held.total() >= self._total):
            raise RequestError(503, "The server is overloaded. Try again shortly.")

    @contextmanager
    def held(self, key: str | None) -> Iterator[None]:
        self.check(key)
        self._held[key] += 1
        try:
            yield
        finally:
            self._held[key] -= 1
            if not self._held[key]:
                del self._held[key]
