"""Shows trials while they run: a table for the terminal, and event files for TensorBoard."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rich.table import Table
from rich.text import Text
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from extractlab.tune.trainable import TrialMetrics

SHOWN = ("epoch", "loss", "queries", "student_accuracy", "agreement")
RUNNING_LINES, ENDED_LINES = 12, 4


@dataclass
class _TrialLine:
    """One trial's line in the terminal's table."""

    name: str
    status: str = "running"
    metrics: TrialMetrics = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.started


class TrialMonitor:
    """Keeps the latest metrics of running trials, and writes their event files below `folder`.

    Only the driver writes there. In TensorBoard, a step is a second of the trial.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._running: dict[str, _TrialLine] = {}
        self._ended: deque[_TrialLine] = deque(maxlen=ENDED_LINES)
        self._writers: dict[str, EventsWriter] = {}

    def start(self, name: str) -> None:
        self._running[name] = _TrialLine(name)

    def show(self, name: str, metrics: TrialMetrics) -> None:
        line = self._running[name]
        line.metrics = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
        # Not a SummaryWriter: on a full disk its thread dies, and the next calls wait for ever.
        if name not in self._writers:
            (self._folder / name).mkdir(parents=True, exist_ok=True)
            self._writers[name] = EventsWriter(str(self._folder / name / "events"))
        for key, value in line.metrics.items():
            event = Event(wall_time=time.time(), step=round(line.seconds), summary=scalar(key, value))
            self._writers[name].write_event(event)
        self._writers[name].flush()

    def end(self, name: str, status: str) -> None:
        line = self._running.pop(name, None) or _TrialLine(name)
        line.status, line.ended = status, time.monotonic()
        self._ended.append(line)
        if writer := self._writers.pop(name, None):
            with suppress(OSError):  # all was flushed, or the error has been raised
                writer.close()

    def close(self) -> None:
        for name in list(self._running):
            self.end(name, "stopped")

    @property
    def longest_seconds(self) -> float:
        """The age of the oldest trial that is running."""
        return max((line.seconds for line in self._running.values()), default=0.0)

    def table(self) -> Table:
        """Return the table of the last trials that ended and the first that are running."""
        lines = [*self._ended, *list(self._running.values())[:RUNNING_LINES]]
        shown = [key for key in SHOWN if any(key in line.metrics for line in lines)]
        table = Table(
            "trial",
            "status",
            "seconds",
            *(key.removeprefix("student_") for key in shown),
            box=None,
            header_style="dim",
        )
        table.columns[0].overflow = "fold"
        for line in lines:
            numbers = (_number(line.metrics.get(key)) for key in shown)
            table.add_row(Text(line.name), line.status, f"{line.seconds:.0f}", *numbers)
        return table


def _number(value: float | None) -> str:
    # Rounding up would show an agreement of 0.99996 as perfect.
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.9f}"[:-5]
