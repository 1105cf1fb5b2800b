"""`Executor.map` on Ray actors: sending shared values once, and counting queries through any fault."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from extractlab.actors.counter import QueryAllowance, start_counter
from extractlab.actors.dispatch import Dispatcher
from extractlab.actors.worker import TaskWorker
from extractlab.devices import to_device
from extractlab.errors import InputError
from extractlab.executor import WORKER, Output, Role
from extractlab.targets.oracle import Answer, Oracle

# Starts a task on an actor, with its allowance if it sends queries.
Submit = Callable[[Any, QueryAllowance | None], ray.ObjectRef]


class RayExecutor:
    """Gives the same results as `InProcessExecutor`. A role's actors start when it first has tasks."""

    def __init__(self, workers: int, progress: Callable[[str], None]) -> None:
        self._dispatcher = Dispatcher(TaskWorker, workers, progress)
        self._stored: dict[tuple[Role, int], tuple[object, ray.ObjectRef]] = {}  # by role and position
        self._answer: tuple[Answer, ray.ObjectRef] | None = None
        self._counter: Any = None

    @property
    def has_gpus(self) -> bool:
        return self._dispatcher.has_gpus

    def map(
        self,
        function: Callable[..., Output],
        shared: Any,
        tasks: Sequence[Any],
        *,
        role: Role = WORKER,
        oracle: Oracle | None = None,
        max_queries: Sequence[int] = (),
    ) -> list[Output]:
        if not tasks:
            return []
        is_tuple = type(shared) is tuple
        items = [self._put(role, *each) for each in enumerate(shared if is_tuple else (shared,))]

        def submit(task: Any, actor: Any, allowance: QueryAllowance | None) -> ray.ObjectRef:
            return actor.run.remote(function, to_device(task, "cpu"), allowance, is_tuple, items)

        if oracle is None:
            return self._dispatcher.run(role, [_ComputeJob(partial(submit, task)) for task in tasks])
        oracle.check_budget(sum(max_queries))
        answer = self._put_answer(oracle.answer)
        self._counter = self._counter or start_counter()
        # Each task has its own share of the room for losses, so one's loss cannot change another's result.
        spare = None if oracle.available is None else (oracle.available - sum(max_queries)) // len(tasks)
        jobs = [
            _QueryJob(partial(submit, task), oracle, self._counter, limit, spare)
            for task, limit in zip(tasks, max_queries, strict=True)
        ]
        try:
            return self._dispatcher.run(role, jobs, answer)
        finally:
            for job in jobs:  # after an error, some are still running
                job.abandon()

    def close(self) -> None:
        """End all actors."""
        self._dispatcher.close()
        if self._counter is not None:
            ray.kill(self._counter)

    def _put(self, role: Role, position: int, value: object) -> ray.ObjectRef:
        """A shared value stays in the object store until its role passes another in its place."""
        key = role, position
        if key not in self._stored or self._stored[key][0] is not value:
            self._stored[key] = value, ray.put(to_device(value, "cpu"))
        return self._stored[key][1]

    def _put_answer(self, answer: Answer) -> ray.ObjectRef:
        if self._answer is None or self._answer[0] != answer:
            try:
                self._answer = answer, ray.put(answer)
            except TypeError as error:
                raise InputError(
                    f"`label` cannot be sent to the workers. Use workers=0. Ray says: {error}"
                ) from error
        return self._answer[1]


@dataclass(frozen=True)
class _ComputeJob:
    """A task that sends no queries, so an attempt that is lost costs nothing."""

    submit: Submit

    def start(self, actor: Any) -> ray.ObjectRef:
        return self.submit(actor, None)

    def finish(self, reply: tuple[Any, int]) -> Any:
        return reply[0]

    def abandon(self) -> None:
        pass


@dataclass
class _QueryJob:
    """The attempts at a task that sends queries. Together they send at most `max_queries` plus `spare`."""

    submit: Submit
    oracle: Oracle
    counter: Any
    max_queries: int
    spare: int | None  # what the budget allows on top, for attempts that are lost; None without a budget
    lost: int = 0
    running: QueryAllowance | None = None

    def start(self, actor: Any) -> ray.ObjectRef:
        limit = self.max_queries + (0 if self.spare is None else min(0, self.spare - self.lost))
        # If the driver dies now, nobody reads the counter, so the meter must hold the most it may come to.
        self.oracle.charge(limit)
        self.running = QueryAllowance(self.counter, limit)
        return self.submit(actor, self.running)

    def finish(self, reply: tuple[Any, int]) -> Any:
        assert self.running is not None
        (result, sent), limit, self.running = reply, self.running.limit, None
        self.oracle.refund(limit - sent)
        return result

    def abandon(self) -> None:
        if allowance := self.running:
            sent, self.running = allowance.close(), None
            self.lost += sent
            self.oracle.refund(allowance.limit - sent)
            self.oracle.write_off(sent)
