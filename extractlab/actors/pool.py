"""The actors of one role, which are replaced when they die."""

import secrets
from collections import Counter, deque
from typing import Any

import ray
from ray.exceptions import RayError

from extractlab.runtime.capacity import Resources

FAILED_STARTS = 3  # in a row, after which a slot stays empty


class ActorPool:
    """Numbered slots that each hold an actor.

    Only an actor that has answered a ping gets work, so no task waits for a node while another is free.
    """

    def __init__(self, name: str, actor_class: type, arguments: tuple[object, ...]) -> None:
        self.name, self.arguments = name, arguments
        self._actor_class: Any = ray.remote(actor_class)
        self._need = Resources(0)
        self.actors: dict[int, Any] = {}  # by slot
        self.pings: dict[ray.ObjectRef, int] = {}
        self._idle: deque[int] = deque()
        self._failures = Counter[int]()
        self.last_failure = ""

    def fill(self, size: int, need: Resources) -> None:
        """Start an actor that reserves `need` in each of the first `size` slots that is empty."""
        self._need = need
        for slot in range(size):
            if slot not in self.actors:
                self._start(slot)

    def is_ready(self) -> bool:
        """Read the pings that have ended, and say whether any actor has answered. It may be busy."""
        for ping in ray.wait(list(self.pings), num_returns=len(self.pings), timeout=0)[0]:
            slot = self.pings.pop(ping)
            try:
                ray.get(ping)
            except RayError as error:
                self._failures[slot] += 1
                self.last_failure = last_line(error)
                self._replace(slot)
            else:
                self._failures[slot] = 0
                self._idle.appendleft(slot)
        return len(self.actors) > len(self.pings)

    def take(self) -> int | None:
        """The slot that has been idle longest, so that even one task at a time goes round all nodes."""
        return self._idle.popleft() if self._idle else None

    def release(self, slot: int) -> None:
        self._idle.append(slot)

    def lose(self, slot: int) -> None:
        """Replace a dead actor. The idle ones may have died with it, so they must answer a ping again."""
        self._replace(slot)
        while self._idle:
            self._ping(self._idle.pop())

    def stop(self) -> None:
        for actor in self.actors.values():
            ray.kill(actor)
        self.actors, self.pings, self._idle = {}, {}, deque()

    def _replace(self, slot: int) -> None:
        ray.kill(self.actors.pop(slot))
        self._start(slot)

    def _start(self, slot: int) -> None:
        if self._failures[slot] >= FAILED_STARTS:
            return
        self.actors[slot] = self._actor_class.options(
            # Ray refuses a name that is in use: by another extraction, or by this slot's last actor.
            name=f"{self.name} {slot + 1} ({secrets.token_hex(3)})",
            num_cpus=self._need.cpus,
            num_gpus=self._need.gpus,
            scheduling_strategy="SPREAD",
        ).remote(*self.arguments)
        self._ping(slot)

    def _ping(self, slot: int) -> None:
        self.pings[self.actors[slot].__ray_ready__.remote()] = slot


def last_line(error: RayError) -> str:
    """The last line of Ray's message, which is the one that names the cause."""
    return str(error).strip().splitlines()[-1].strip()
