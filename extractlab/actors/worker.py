"""The actor that runs tasks, whatever their function is."""

from collections.abc import Callable
from typing import Any

import ray

from extractlab.actors.counter import QueryAllowance
from extractlab.devices import to_device
from extractlab.models.training import best_device
from extractlab.targets.oracle import Answer, Oracle, relayed


class TaskWorker:
    """Runs one task at a time. Only an actor whose tasks send queries is given the answer function."""

    def __init__(self, answer: Answer | None = None) -> None:
        self._answer = answer
        # Ray shows an actor only the GPU that it was given, but shows all of them to one that has none.
        self._device = best_device() if ray.get_gpu_ids() else "cpu"
        self._kept: dict[ray.ObjectRef, Any] = {}  # what the last task shared, on the device

    def run(
        self,
        function: Callable[..., Any],
        task: Any,
        allowance: QueryAllowance | None,
        is_tuple: bool,
        references: list[ray.ObjectRef],
    ) -> tuple[Any, int]:
        """Return the task's result and the number of queries that it sent.

        The shared value comes as `references` to its items, each of which is fetched once.
        """
        self._kept = {each: self._kept[each] for each in references if each in self._kept}
        self._kept |= {
            each: to_device(ray.get(each), self._device) for each in references if each not in self._kept
        }
        items, task = tuple(self._kept[each] for each in references), to_device(task, self._device)
        shared = items if is_tuple else items[0]
        if allowance is None:
            return to_device(function(shared, task), "cpu"), 0
        assert self._answer is not None
        oracle = Oracle(relayed(self._answer, allowance.around(self._answer)), allowance.limit)
        return to_device(function(shared, task, oracle), "cpu"), oracle.queries
