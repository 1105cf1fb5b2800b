"""What each stage of an extraction has spent."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from extractlab.attacks.recovery import INTERRUPTED, StageCost
from extractlab.targets.oracle import Oracle


class CostCounter:
    """Counts queries and seconds by stage. A stage that runs inside another is charged to the inner alone."""

    def __init__(self, oracle: Oracle, earlier: Sequence[StageCost] = ()) -> None:
        """Go on from the `earlier` costs. What the oracle has counted beyond them was lost."""
        self._oracle = oracle
        self._costs = {cost.name: cost for cost in earlier}
        if lost := oracle.queries - sum(cost.queries for cost in earlier):
            before = sum(cost.queries for cost in earlier if cost.name == INTERRUPTED)
            self._costs[INTERRUPTED] = StageCost(INTERRUPTED, before + lost, 0.0)
        self._open: list[str] = []
        self._queries, self._lost, self._time = oracle.queries, oracle.lost, time.perf_counter()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._charge_open_stage()
        self._open.append(name)
        try:
            yield
        finally:
            self._charge_open_stage()
            self._open.pop()

    def totals(self) -> tuple[StageCost, ...]:
        self._charge_open_stage()
        return tuple(self._costs.values())

    def _charge_open_stage(self) -> None:
        oracle, now = self._oracle, time.perf_counter()
        queries, lost = oracle.queries, oracle.lost - self._lost
        if self._open:
            self._add(self._open[-1], queries - self._queries - lost, now - self._time)
        if lost:
            self._add(INTERRUPTED, lost, 0.0)
        self._queries, self._lost, self._time = queries, oracle.lost, now

    def _add(self, name: str, queries: int, seconds: float) -> None:
        cost = self._costs.get(name, StageCost(name, 0, 0.0))
        self._costs[name] = StageCost(name, cost.queries + queries, cost.seconds + seconds)
