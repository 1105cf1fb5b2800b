"""Giving up on workers that a cluster promises but never starts. Ray itself would wait for ever."""

import math
import os
import time

from extractlab.errors import InputError
from extractlab.runtime.capacity import Capacity, Resources

WAIT_VARIABLE = "EXTRACTLAB_WORKER_WAIT"
DEFAULT_MINUTES = 30.0  # a new cloud machine first installs PyTorch


class Patience:
    """Times how long no running node has had room for some work."""

    def __init__(self) -> None:
        text = os.environ.get(WAIT_VARIABLE) or str(DEFAULT_MINUTES)
        try:
            self._minutes = float(text)
        except ValueError:
            self._minutes = math.nan
        if not self._minutes >= 0:
            raise InputError(f"{WAIT_VARIABLE} must be a number of minutes, such as 45, not {text!r}.")
        self._since: float | None = None

    def overdue(self, capacity: Capacity, who: str, need: Resources) -> str | None:
        """A message that says why to stop waiting, or None while a node fits or may still come."""
        if any(node.holds(need) for node in capacity.nodes[: len(capacity.nodes) - capacity.coming]):
            self._since = None
            return None
        self._since = self._since or time.monotonic()
        if time.monotonic() - self._since < 60 * self._minutes:
            return None
        return (
            f"{who} needs {need} on one node. The cluster's file allows one, but none has started in "
            f"{self._minutes:g} minutes. `ray status` and logs/monitor.log in the head's Ray folder give the "
            f"cause, such as a quota, a permission or a failed setup. {WAIT_VARIABLE} sets the minutes."
        )
