"""Actors of one kind, which are replaced when they die."""

import secrets
from collections import Counter, deque
from typing import Any

import ray
from ray.exceptions import RayError

from extractlab.runtime.capacity import Resources

FAILED_STARTS = 3  # in a row, after which a seat stays empty


class Pool:
    """Only an actor that has answered gets work, so no task waits for a node while another actor is free."""

    def __init__(self, title: str, kind: type, *arguments: object) -> None:
        self.title, self._arguments = title, arguments
        self._kind: Any = ray.remote(kind)
        self._need = Resources(0)
        self.actors: dict[int, Any] = {}  # by seat
        self.pings: dict[ray.ObjectRef, int] = {}
        self._idle: deque[int] = deque()
        self._failures = Counter[int]()
        self.last_failure = ""

    def fill(self, size: int, need: Resources) -> None:
        self._need = need
        for seat in range(size):
            if seat not in self.actors:
                self._hire(seat)

    def is_ready(self) -> bool:
        """Whether any actor has answered. It may be busy."""
        for ping in ray.wait(list(self.pings), num_returns=len(self.pings), timeout=0)[0]:
            seat = self.pings.pop(ping)
            try:
                ray.get(ping)
            except RayError as error:
                self._failures[seat] += 1
                self.last_failure = cause(error)
                self._replace(seat)
            else:
                self._failures[seat] = 0
                self._idle.appendleft(seat)
        return len(self.actors) > len(self.pings)

    def take(self) -> int | None:
        """The seat that has been idle longest, so that even one task at a time goes round all nodes."""
        return self._idle.popleft() if self._idle else None

    def release(self, seat: int) -> None:
        self._idle.append(seat)

    def lose(self, seat: int) -> None:
        """The idle ones may have died with it, so they must answer again before they get a task."""
        self._replace(seat)
        while self._idle:
            self._ping(self._idle.pop())

    def dismiss(self) -> None:
        for actor in self.actors.values():
            ray.kill(actor)
        self.actors, self.pings, self._idle = {}, {}, deque()

    def _replace(self, seat: int) -> None:
        ray.kill(self.actors.pop(seat))
        self._hire(seat)

    def _hire(self, seat: int) -> None:
        if self._failures[seat] >= FAILED_STARTS:
            return
        self.actors[seat] = self._kind.options(
            # Ray refuses a name that is in use: by another extraction, or by this seat's last actor.
            name=f"{self.title} {seat + 1} ({secrets.token_hex(3)})",
            num_cpus=self._need.cpus,
            num_gpus=self._need.gpus,
            scheduling_strategy="SPREAD",
        ).remote(*self._arguments)
        self._ping(seat)

    def _ping(self, seat: int) -> None:
        self.pings[self.actors[seat].__ray_ready__.remote()] = seat


def cause(error: RayError) -> str:
    """Ray's last line is the one that tells."""
    return str(error).strip().splitlines()[-1].strip()
