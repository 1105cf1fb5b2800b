"""A count of each task's queries that outlives the task's actor and its node.

A worker reserves queries with a small actor on the driver's node before it sends them. If the worker is lost,
the driver reads there how many it may have sent.
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from extractlab.errors import RunError

# A round trip for each batch would take as long as the task, so queries are reserved this many ahead. A lost
# task is therefore charged up to this many more than it sent.
RESERVED_AHEAD = 4096


class QueryCounter:
    """The actor. It serves one call at a time, so a reservation is either seen by `close` or refused."""

    def __init__(self) -> None:
        self._reserved: dict[str, int] = {}
        self._closed: set[str] = set()

    def reserve(self, key: str, total: int) -> bool:
        """Raise the attempt's count to `total`. Returns False if the attempt has been closed."""
        if key in self._closed:
            return False
        self._reserved[key] = total
        return True

    def close(self, key: str) -> int:
        self._closed.add(key)
        return self._reserved.pop(key, 0)


def start_counter() -> Any:
    """Start a `QueryCounter`. It takes no CPU, and on the driver's node no lost worker node can take it."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(QueryCounter).options(num_cpus=0, scheduling_strategy=here).remote()


@dataclass(frozen=True)
class QueryAllowance:
    """The queries that one attempt at a task may send. The driver makes it, and the worker gets a copy."""

    counter: Any  # the handle of a `QueryCounter`
    limit: int
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def around(self, answer: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap the worker's answer function, so that every row is reserved before it is sent."""
        sent = reserved = 0

        def reserving(rows: Any) -> Any:
            nonlocal sent, reserved
            sent += len(rows)
            if sent > reserved:
                total = min(sent + RESERVED_AHEAD, self.limit)
                self._reserve(total)
                reserved = total
            return answer(rows)

        return reserving

    def close(self) -> int:
        """Return the most that the attempt has sent or will send, even if it lives on, cut off from here."""
        try:
            return ray.get(self.counter.close.remote(self.key))
        except RayError:  # the count died with the counter, so only the limit is a sure bound
            return self.limit

    def _reserve(self, total: int) -> None:
        try:
            is_open = ray.get(self.counter.reserve.remote(self.key, total))
        except RayError:
            raise RunError(
                "The actor that counts the workers' queries died. The same command resumes from the last "
                "round."
            ) from None
        if not is_open:
            raise RunError("The driver has given this task up.")
