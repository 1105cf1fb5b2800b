"""Where an attack's parallel work runs: in this process, on threads, or on Ray actors (see `actors/`).

A stage hands its tasks to `Executor.map`. A task carries its own seed, so every executor gives the same
results.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from extractlab.models.training import one_thread
from extractlab.targets.oracle import Oracle

Output = TypeVar("Output")


@dataclass(frozen=True)
class Role:
    """A kind of task. On Ray each role has actors of its own, which the dashboard lists under its name."""

    name: str
    max_actors: int | None = None  # None for as many as the executor has workers


WORKER = Role("worker")


class Executor(Protocol):
    """Runs one function on many tasks."""

    @property
    def has_gpus(self) -> bool:
        """Whether tasks run on the GPUs of other processes, where large ones are far more efficient."""
        ...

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
        """Return `function(shared, task)` for each task, in order. A task's error is raised here.

        `shared` is sent to other processes once, and not again while the same object is passed for the same
        role. A tuple is sent item by item, so an item that stays is not sent again with one that changes. A
        worker keeps it between tasks, so `function` must not change it. One with a GPU gets it and the task
        there, and its results come back on the CPU.

        Tasks that send queries need `oracle`, and one number each in `max_queries`. The call is then
        `function(shared, task, task_oracle)`. The task's oracle has that number as its budget, and its
        queries are counted by `oracle`. If the numbers add up to more than `oracle` allows, BudgetSpent is
        raised and nothing runs. A task whose worker dies runs again, and what it had sent is added to
        `oracle.lost`. It gets a smaller budget only if `oracle` has no room for that loss.
        """
        ...


class InProcessExecutor:
    """Runs the tasks one after another in the calling thread."""

    has_gpus = False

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
        return [call() for call in _calls(function, shared, tasks, oracle, max_queries)]


@dataclass(frozen=True)
class DeferredExecutor:
    """Runs the tasks in the calling thread for as long as other work fills the cores that `later` needs."""

    later: Executor  # it must have no GPUs, or else a result would depend on when its task came
    is_busy: Callable[[], bool]
    has_gpus = False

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
        executor = InProcessExecutor() if self.is_busy() else self.later
        return executor.map(function, shared, tasks, role=role, oracle=oracle, max_queries=max_queries)


@dataclass(frozen=True)
class ThreadExecutor:
    """Runs tasks that send queries on threads, for an endpoint, where they mostly wait for answers.

    Threads share one budget and one rate limit, and the API key never leaves this process. Tasks that only
    compute would contend for the interpreter's lock, so they run in the calling thread.
    """

    workers: int
    interrupt: Callable[[], None]  # makes the oracle's answer function raise from then on
    has_gpus = False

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
        calls = _calls(function, shared, tasks, oracle, max_queries)
        if oracle is None or min(self.workers, len(calls)) < 2:
            return [call() for call in calls]
        with one_thread(), ThreadPoolExecutor(self.workers) as pool:
            futures = [pool.submit(call) for call in calls]
            try:
                for future in as_completed(futures):
                    future.result()
            except BaseException:  # Ctrl-C too: the others would go on querying to the end of their tasks
                self.interrupt()
                raise
        return [future.result() for future in futures]


def _calls(
    function: Callable[..., Output],
    shared: Any,
    tasks: Sequence[Any],
    oracle: Oracle | None,
    max_queries: Sequence[int],
) -> list[Callable[[], Output]]:
    """Bind each task's arguments, for running it in this process."""
    if oracle is None:
        return [partial(function, shared, task) for task in tasks]
    oracle.check_budget(sum(max_queries))
    return [
        partial(function, shared, task, oracle.limited(limit))
        for task, limit in zip(tasks, max_queries, strict=True)
    ]
