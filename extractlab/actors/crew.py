"""A crew of Ray actors, with the same interface and the same results as the in-process one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray

from extractlab.actors.dispatch import Dispatcher
from extractlab.actors.pool import Pool
from extractlab.actors.tab import Tab
from extractlab.actors.workers import DualPointWorker, SignReplica
from extractlab.attacks.cryptanalysis.guide import Guide
from extractlab.attacks.cryptanalysis.signs import Annealed, Replica, SignProblem
from extractlab.attacks.cryptanalysis.walk import Terrain, Walked, WalkTask
from extractlab.errors import InputError
from extractlab.targets.meter import Meter
from extractlab.targets.oracle import Answer


class RayCrew:
    def __init__(self, dispatcher: Dispatcher, meter: Meter) -> None:
        self._dispatcher, self._meter = dispatcher, meter
        self._stored: dict[type, tuple[object, ray.ObjectRef]] = {}

    def walk(self, terrain: Terrain, tasks: Sequence[WalkTask]) -> list[Walked]:
        walks = [_Walk(task, self._shared(terrain), self._shared(task.guide), self._meter) for task in tasks]
        try:
            results = self._dispatcher.on_workers(walks)
            return [walk.finished(result) for walk, result in zip(walks, results, strict=True)]
        finally:
            for walk in walks:
                walk.lost()

    def anneal(self, problem: SignProblem, replicas: Sequence[Replica]) -> list[Annealed]:
        return self._dispatcher.on_replicas([_Epoch(self._shared(problem), one) for one in replicas])

    def _shared(self, value: Terrain | Guide | SignProblem) -> ray.ObjectRef:
        """Each goes to the object store once, and stays there until the next of its kind."""
        kind = type(value)
        if kind not in self._stored or self._stored[kind][0] is not value:
            self._stored[kind] = value, ray.put(value.to("cpu"))
        return self._stored[kind][1]


@dataclass
class _Walk:
    """The attempts at one task. Together they spend no more than its `max_queries` and its `spare`."""

    task: WalkTask
    terrain: ray.ObjectRef
    guide: ray.ObjectRef
    meter: Meter
    wasted: int = 0
    tab: Tab | None = None

    def start(self, actor: Any) -> ray.ObjectRef:
        task = self.task
        limit = task.max_queries + (0 if task.spare is None else min(0, task.spare - self.wasted))
        self.tab = Tab.open(limit)
        # If the driver dies now, nobody reads the tab, so the meter holds the most that it may come to.
        self.meter.add(limit)
        fields = vars(task) | {"guide": self.guide, "max_queries": limit}
        return actor.walk.remote(self.terrain, self.tab, **fields)

    def lost(self) -> None:
        if tab := self.tab:
            booked, self.tab = tab.close(), None
            self.wasted += booked
            self.meter.add(booked - tab.limit)

    def finished(self, walked: Walked) -> Walked:
        tab, self.tab = self.tab, None
        assert tab is not None
        tab.close()
        self.meter.add(walked.queries - tab.limit)
        return replace(walked, lost=self.wasted)


@dataclass(frozen=True)
class _Epoch:
    problem: ray.ObjectRef
    replica: Replica

    def start(self, actor: Any) -> ray.ObjectRef:
        return actor.anneal.remote(self.problem, self.replica)

    def lost(self) -> None:
        """It sent no queries."""


@contextmanager
def ray_crew(
    answer: Answer,
    meter: Meter,
    *,
    workers: int,
    replicas: int,
    progress: Callable[[str], None] = lambda _: None,
) -> Iterator[RayCrew]:
    """Start the actors on the connected Ray, and end them after the block."""
    try:
        shared_answer = ray.put(answer)
    except TypeError as error:
        raise InputError(
            f"`label` cannot be sent to the workers. Use workers=0. Ray says: {error}"
        ) from error
    pools = Pool("dual-point worker", DualPointWorker, shared_answer), Pool("sign replica", SignReplica)
    try:
        yield RayCrew(Dispatcher(*pools, (workers, replicas), progress), meter)
    finally:
        for pool in pools:
            pool.dismiss()
