"""Hands jobs to actors, and runs a job again if its actor or its node dies."""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import ray
from ray.exceptions import RayError, RayTaskError

from extractlab.actors.allocation import WHO, allocate, check_workers
from extractlab.actors.pool import ActorPool, last_line
from extractlab.errors import RunError
from extractlab.executor import Role
from extractlab.runtime.capacity import read_capacity
from extractlab.runtime.patience import Patience

MAX_ATTEMPTS = 4  # at one job. If all are lost, it is the job that kills its actors
POLL_SECONDS = 2
PATIENCE_SECONDS = 20  # after this long without an actor, those of other roles may be what is in its way
# Room is planned for this many actors beside the workers, for a role with few tasks at a time.
EXTRA_ACTORS = 3


class ActorJob(Protocol):
    """One task as the dispatcher sees it. Every `start` is followed by `finish` or `abandon`."""

    def start(self, actor: Any) -> ray.ObjectRef: ...

    def finish(self, reply: Any) -> Any:
        """Turn the actor's reply into the job's result."""

    def abandon(self) -> None:
        """Account for an attempt that will never reply."""


class Dispatcher:
    """Keeps one pool of `actor_class` for each role, within what the cluster can hold."""

    def __init__(self, actor_class: type, workers: int, progress: Callable[[str], None]) -> None:
        self._actor_class, self._workers, self._progress = actor_class, workers, progress
        self._pools: dict[Role, ActorPool] = {}
        self._patience, capacity = Patience(), read_capacity()
        check_workers(capacity, workers)
        self._allocation = allocate(capacity, workers, EXTRA_ACTORS)

    def run(self, role: Role, jobs: Sequence[ActorJob], *arguments: object) -> list[Any]:
        """Return the jobs' results in order. `arguments` are those that their actors must be built with.

        Jobs without any run on the role's actors, whatever those were built with.
        """
        own, anywhere = self._pool(role, arguments), not arguments
        self._patience = Patience()
        waiting, losses, busy_at = deque(range(len(jobs))), Counter[int](), time.monotonic()
        running: dict[ray.ObjectRef, tuple[int, ActorPool, int]] = {}
        results: dict[int, Any] = {}
        while waiting or running:
            ready = [pool for pool in self._pools.values() if pool.is_ready()]
            # While none of a role's own actors is up, others stand in for jobs that any actor can run.
            # Otherwise two runs on one cluster could each wait for the room that the other holds.
            pool = ready[0] if anywhere and ready and own not in ready else own
            while waiting and (slot := pool.take()) is not None:
                index = waiting.popleft()
                running[jobs[index].start(pool.actors[slot])] = index, pool, slot
            pings = [ping for each in self._pools.values() for ping in each.pings]
            ended, _ = ray.wait([*running, *pings], timeout=POLL_SECONDS)
            if not ended and not running:
                self._make_room(role, anywhere, time.monotonic() - busy_at)
            if not ended or ended[0] not in running:
                continue
            (index, pool, slot), busy_at = running.pop(ended[0]), time.monotonic()
            try:
                reply = ray.get(ended[0])
            except RayTaskError as error:
                self.close()  # other actors are still busy with jobs whose results nobody will read
                raise error.cause from error
            except RayError as error:
                jobs[index].abandon()
                losses[index] += 1
                if losses[index] == MAX_ATTEMPTS:
                    self.close()
                    raise RunError(
                        f"One task lost its actor {MAX_ATTEMPTS} times, so the model may crash or run out of "
                        "memory there. Try --workers 0: the run resumes from the last round. "
                        f"{last_line(error)}"
                    ) from error
                self._progress(f"A {pool.name} was lost. Its task runs again")
                pool.lose(slot)
                waiting.appendleft(index)
            else:
                results[index] = jobs[index].finish(reply)
                pool.release(slot)
        return [results[index] for index in range(len(jobs))]

    @property
    def has_gpus(self) -> bool:
        return bool(self._allocation.need.gpus)

    def close(self) -> None:
        """End all actors. A later `run` starts new ones."""
        for pool in self._pools.values():
            pool.stop()

    def _pool(self, role: Role, arguments: tuple[object, ...]) -> ActorPool:
        if arguments and role in self._pools and self._pools[role].arguments != arguments:
            self._pools.pop(role).stop()
        if role not in self._pools:
            self._pools[role] = ActorPool(role.name, self._actor_class, arguments)
        self._fill(role)
        return self._pools[role]

    def _fill(self, role: Role) -> None:
        workers = self._allocation.workers
        self._pools[role].fill(min(workers, role.max_actors or workers), self._allocation.need)

    def _make_room(self, role: Role, anywhere: bool, waited: float) -> None:
        """No job is running and none can start, so any actor may be ended at no cost in queries."""
        own = self._pools[role]
        others = [pool for pool in self._pools.values() if pool is not own]
        if not own.actors and (not anywhere or not any(pool.actors for pool in others)):
            raise RunError(
                f"No {role.name} could start. Every node needs the packages of this process and of the "
                f"model. Or use --workers 0. {own.last_failure}"
            )
        capacity = read_capacity()
        now = allocate(capacity, self._workers, EXTRA_ACTORS)
        if reason := self._patience.overdue(capacity, WHO, now.need):
            raise RunError(f"{reason} The same command resumes from the last round.")
        if now != self._allocation:
            self.close()
            self._allocation = now
            self._fill(role)
        elif waited > PATIENCE_SECONDS and not anywhere:
            for pool in others:
                if pool.is_ready():
                    pool.stop()
        self._progress(f"Waiting for Ray to start a {role.name}, which needs {now.need}")
