"""The actor that runs tasks, whatever their function is."""

from collections.abc import Callable
from typing import Any

import ray
import torch

from extractlab.actors.counter import QueryAllowance
from extractlab.targets.oracle import Answer, Oracle


class TaskWorker:
    """Runs one task at a time. Only an actor whose tasks send queries is given the answer function."""

    def __init__(self, answer: Answer | None = None) -> None:
        self._answer = answer
        # Ray shows an actor only the GPU that it was given, but shows all of them to one that has none.
        self._device = "cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu"

    def run(
        self,
        function: Callable[..., Any],
        task: Any,
        allowance: QueryAllowance | None,
        is_tuple: bool,
        *items: Any,
    ) -> tuple[Any, int]:
        """Return the task's result and the number of queries that it sent.

        The shared value comes as separate `items`, since Ray fetches only arguments from the object store.
        """
        items = tuple(to_device(item, self._device) for item in items)
        shared = items if is_tuple else items[0]
        if allowance is None:
            return function(shared, task), 0
        assert self._answer is not None
        oracle = Oracle(allowance.around(self._answer), allowance.limit)
        return function(shared, task, oracle), oracle.queries


def to_device(value: Any, device: str) -> Any:
    """Move a value that has a `to` method, as tensors do. Any other is returned as it is."""
    return value.to(device) if hasattr(value, "to") else value
