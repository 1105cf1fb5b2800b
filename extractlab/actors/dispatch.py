"""Hands tasks to actors, and runs a task again if its actor or its node dies."""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import ray
from ray.exceptions import RayError, RayTaskError

from extractlab.actors.pool import Pool, cause
from extractlab.actors.staffing import Staffing, check_workers, staffing
from extractlab.errors import RunError
from extractlab.runtime.capacity import read_capacity

ATTEMPTS = 4  # at one task. If all are lost, it is the task that kills its actors
POLL_SECONDS = 2
PATIENCE_SECONDS = 20  # after this long without a worker, the replicas may be what is in its way


class Errand(Protocol):
    def start(self, actor: Any) -> ray.ObjectRef: ...

    def lost(self) -> None: ...


class Dispatcher:
    def __init__(
        self, workers: Pool, replicas: Pool, sizes: tuple[int, int], progress: Callable[[str], None]
    ) -> None:
        self._workers, self._replicas, self._sizes, self._progress = workers, replicas, sizes, progress
        capacity = read_capacity()
        check_workers(capacity, sizes[0])
        self._hire(staffing(capacity, *sizes))

    def on_workers(self, errands: Sequence[Errand]) -> list[Any]:
        return self._run(errands, lambda: self._workers)

    def on_replicas(self, errands: Sequence[Errand]) -> list[Any]:
        """Workers stand in while no replica is up, or two jobs could each wait for the other's room."""
        self._replicas.fill(self._staffing.replicas, self._staffing.need)
        return self._run(errands, lambda: self._replicas if self._replicas.is_ready() else self._workers)

    def _run(self, errands: Sequence[Errand], choose: Callable[[], Pool]) -> list[Any]:
        waiting, losses, busy_at = deque(range(len(errands))), Counter[int](), time.monotonic()
        running: dict[ray.ObjectRef, tuple[int, Pool, int]] = {}
        results: dict[int, Any] = {}
        while waiting or running:
            self._workers.is_ready()
            self._replicas.is_ready()
            pool = choose()
            while waiting and (seat := pool.take()) is not None:
                index = waiting.popleft()
                running[errands[index].start(pool.actors[seat])] = index, pool, seat
            ended, _ = ray.wait([*running, *self._workers.pings, *self._replicas.pings], timeout=POLL_SECONDS)
            if not ended and not running:
                self._make_room(time.monotonic() - busy_at)
            if not ended or ended[0] not in running:
                continue
            (index, pool, seat), busy_at = running.pop(ended[0]), time.monotonic()
            try:
                results[index] = ray.get(ended[0])
                pool.release(seat)
            except RayTaskError as error:
                raise error.cause from error
            except RayError as error:
                errands[index].lost()
                losses[index] += 1
                if losses[index] == ATTEMPTS:
                    raise RunError(
                        f"One task lost its actor {ATTEMPTS} times, so the model may crash or run out of "
                        f"memory there. Try --workers 0: the run resumes from the last round. {cause(error)}"
                    ) from error
                self._progress(f"A {pool.title} was lost. Its task runs again")
                pool.lose(seat)
                waiting.appendleft(index)
        return [results[index] for index in range(len(errands))]

    def _make_room(self, waited: float) -> None:
        """No task is running and none can start, so any actor may be ended at no cost in queries."""
        if not self._workers.actors:
            raise RunError(
                "No dual-point worker could start. Every node needs the packages of this process and of the "
                f"model. Or use --workers 0. {self._workers.last_failure}"
            )
        if (now := staffing(read_capacity(), *self._sizes)) != self._staffing:
            self._workers.dismiss()
            self._replicas.dismiss()
            self._hire(now)
        elif waited > PATIENCE_SECONDS and self._replicas.is_ready():
            self._replicas.dismiss()
        self._progress(f"Waiting for Ray to start a dual-point worker, which needs {now.need}")

    def _hire(self, plan: Staffing) -> None:
        self._staffing = plan
        self._workers.fill(plan.workers, plan.need)
        self._replicas.fill(plan.replicas, plan.need)
