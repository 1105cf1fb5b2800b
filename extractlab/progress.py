"""Shows what a long command is doing: one updating display on a terminal, and a few lines in a log."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

QUIET_SECONDS = 60.0  # a log that has had no line for this long is told how far the current step has come


class Progress:
    """A command's progress. It goes to standard error, which leaves standard output to the result."""

    def __init__(self, console: Console | None = None, quiet_seconds: float = QUIET_SECONDS) -> None:
        self._console, self._quiet_seconds = console or Console(stderr=True), quiet_seconds
        self._started = self._last_line = time.monotonic()
        self._step = self._detail = ""
        self._table: RenderableType | None = None
        self._aside: Progress | None = None
        self._spinner = Spinner("dots", style="status.spinner")
        self._live = Live(console=self._console, get_renderable=self._display, transient=True)
        self._ended = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_log_alive, name="progress", daemon=True)

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start()
        else:
            self._heartbeat.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._ended.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join()
        self._live.stop()

    def step(self, text: str) -> None:
        """Begin the next step. It replaces the last one on a terminal, and is one line in a log."""
        self._step, self._detail, self._table = text, "", None
        if not self._console.is_interactive:
            self.note(text)

    def update(self, text: str, table: RenderableType | None = None) -> None:
        """Say how far the current step has come. Only a terminal shows the table."""
        self._detail, self._table = text, table

    def end_step(self) -> None:
        """Take the current step off the display."""
        self._step, self._detail, self._table = "", "", None

    def note(self, text: str) -> None:
        """Print a line that stays on a terminal too, such as a warning."""
        self._last_line = time.monotonic()
        self._console.print(self._timed(text), soft_wrap=True)

    @contextmanager
    def aside(self) -> Iterator["Progress"]:
        """Keep the current step on display while others begin. Its updates go to what this yields."""
        self._aside = Progress(self._console)
        self._aside._step = self._step
        self.end_step()
        try:
            yield self._aside
        finally:
            self._step, self._aside = self._aside._step, None

    def _status(self) -> str:
        steps = (self, aside) if (aside := self._aside) else (self,)
        lines = (": ".join(filter(None, (each._step, each._detail))) for each in steps)
        return "; ".join(filter(None, lines)) or "Starting"

    def _display(self) -> RenderableType:
        self._spinner.update(text=self._timed(self._status()))
        table = (self._aside or self)._table
        return self._spinner if table is None else Group(self._spinner, table)

    def _keep_log_alive(self) -> None:
        while not self._ended.wait(self._last_line + self._quiet_seconds - time.monotonic()):
            if time.monotonic() - self._last_line >= self._quiet_seconds:
                self.note(self._status())

    def _timed(self, text: str) -> Text:
        minutes, seconds = divmod(round(time.monotonic() - self._started), 60)
        return Text.assemble((f"{minutes}:{seconds:02} ", "dim"), text)
