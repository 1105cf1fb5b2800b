"""Queries and seconds by stage."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from extractlab.attacks.cryptanalysis.result import INTERRUPTED, StageCost
from extractlab.targets.oracle import Oracle


class Ledger:
    """A stage that runs inside another is charged to the inner one alone."""

    def __init__(self, oracle: Oracle, earlier: Sequence[StageCost] = ()) -> None:
        """What the oracle has counted beyond the `earlier` costs was lost."""
        self._oracle = oracle
        self._costs = {cost.name: cost for cost in earlier}
        if lost := oracle.queries - sum(cost.queries for cost in earlier):
            before = sum(cost.queries for cost in earlier if cost.name == INTERRUPTED)
            self._costs[INTERRUPTED] = StageCost(INTERRUPTED, before + lost, 0.0)
        self._open: list[str] = []
        self._queries, self._time = oracle.queries, time.perf_counter()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._book()
        self._open.append(name)
        try:
            yield
        finally:
            self._book()
            self._open.pop()

    def costs(self) -> tuple[StageCost, ...]:
        self._book()
        return tuple(self._costs.values())

    def _book(self) -> None:
        queries, now = self._oracle.queries, time.perf_counter()
        if self._open:
            cost = self._costs.get(self._open[-1], StageCost(self._open[-1], 0, 0.0))
            self._costs[cost.name] = StageCost(
                cost.name, cost.queries + queries - self._queries, cost.seconds + now - self._time
            )
        self._queries, self._time = queries, now
