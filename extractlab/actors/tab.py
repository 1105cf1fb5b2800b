"""Counts a walk's queries where the count outlives the worker and its node: in the head's key-value store."""

import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray.experimental.internal_kv import (
    _internal_kv_del,
    _internal_kv_exists,
    _internal_kv_get,
    _internal_kv_put,
)

from extractlab.errors import RunError
from extractlab.targets.oracle import Answer

# Queries are booked before they are sent. A round trip for each batch would take as long as the walk, so they
# are booked this many ahead, and a lost walk is charged up to this many more than it sent.
AHEAD = 4096
NAMESPACE = "extractlab"


@dataclass(frozen=True)
class Tab:
    key: str
    limit: int  # the most that the walk may send

    @classmethod
    def open(cls, limit: int) -> "Tab":
        tab = cls(uuid.uuid4().hex, limit)
        _internal_kv_put(f"{tab.key}/open", "", namespace=NAMESPACE)
        return tab

    def around(self, answer: Answer) -> Answer:
        sent = booked = 0

        def booking(rows: NDArray[np.float64]) -> Any:
            nonlocal sent, booked
            sent += len(rows)
            if sent > booked:
                booked = min(sent + AHEAD, self.limit)
                _internal_kv_put(f"{self.key}/booked", str(booked), namespace=NAMESPACE)
                if not _internal_kv_exists(f"{self.key}/open", namespace=NAMESPACE):
                    raise RunError("The driver has given this walk up.")
            return answer(rows)

        return booking

    def close(self) -> int:
        """The most that the walk has sent or will send, even if it is only cut off from the driver.

        The worker writes and then looks whether the tab is open; this closes and then reads. So a booking is
        either seen here or never used.
        """
        _internal_kv_del(f"{self.key}/open", namespace=NAMESPACE)
        booked = _internal_kv_get(f"{self.key}/booked", namespace=NAMESPACE)
        _internal_kv_del(f"{self.key}/booked", namespace=NAMESPACE)
        return int(booked or 0)
