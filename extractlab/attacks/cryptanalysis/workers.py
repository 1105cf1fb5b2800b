"""How the stages of an extraction hand their tasks to the executor.

Each stage cuts its work by the size of the victim, never by the number of workers, so that the copy does not
depend on that number.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from extractlab.devices import to_device
from extractlab.executor import Executor, InProcessExecutor, Output, Role
from extractlab.targets.oracle import Oracle

# One kind of actor serves all stages but the sign search, since every further kind costs more processes.
WORKER = Role("dual-point worker")


@dataclass(frozen=True)
class Workers:
    """An executor whose results come back on the extraction's `device`."""

    executor: Executor
    device: torch.device

    @classmethod
    def here(cls, device: torch.device | str = "cpu") -> "Workers":
        return cls(InProcessExecutor(), torch.device(device))

    def only_if(self, heavy: bool) -> "Workers":
        """These workers for `heavy` tasks, and this process for those that take less time than their trip."""
        return self if heavy else replace(self, executor=InProcessExecutor())

    def compute(self, function: Callable[..., Output], shared: Any, tasks: Sequence[Any]) -> list[Output]:
        """Run tasks that send no query. A single one runs here."""
        executor = self.only_if(len(tasks) > 1).executor
        return to_device(executor.map(function, shared, tasks, role=WORKER), self.device)

    def ask(
        self,
        function: Callable[..., Output],
        shared: Any,
        tasks: Sequence[Any],
        oracle: Oracle,
        limits: Sequence[int],
    ) -> list[Output]:
        """Run tasks that each send up to their limit. BudgetSpent is raised unless all limits can be met."""
        results = self.executor.map(function, shared, tasks, role=WORKER, oracle=oracle, max_queries=limits)
        return to_device(results, self.device)

    def ask_within_budget(
        self,
        function: Callable[..., Output],
        shared: Any,
        tasks: Sequence[Any],
        oracle: Oracle,
        limits: Sequence[int],
    ) -> list[Output]:
        """Run the leading tasks that the budget allows. One may get less than its limit, and must then
        return what it has."""
        results: list[Output] = []
        while (done := len(results)) < len(tasks) and oracle.available != 0:
            room = sum(limits) if oracle.available is None else oracle.available
            count = sum(total <= room for total in accumulate(limits[done:]))
            own = limits[done:][:count] or [room]
            results += self.ask(function, shared, tasks[done:][: len(own)], oracle, own)
        return results
