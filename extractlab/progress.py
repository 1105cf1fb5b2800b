"""Shows what a long command is doing: a live line on a terminal, and occasional lines in a log."""

import threading
import time
from types import TracebackType
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.text import Text

LOG_INTERVAL_SECONDS, LOG_TABLE_SECONDS = 6, 30
SILENT_SECONDS, TICK_SECONDS = 7, 0.5  # a step that has said nothing for so long is shown again
LOG_COLUMNS = 160  # a log has no width, and at Rich's 80 a trial's name would be folded


class Progress:
    """A command's progress. It goes to standard error, which leaves standard output to the result."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        if not self._console.is_terminal:
            self._console.width = LOG_COLUMNS
        self._status = self._console.status("")
        self._started = self._last_line = self._last_table = time.monotonic()
        self._latest, self._ended = "", threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="progress", daemon=True)

    def __enter__(self) -> Self:
        self._status.start()
        self._heartbeat.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._ended.set()
        self._heartbeat.join()
        self._status.stop()

    def step(self, text: str) -> None:
        """Announce the next step, on a line that stays."""
        self._latest = text
        self._print(text)
        self._status.update("")

    def update(self, text: str, table: RenderableType | None = None) -> None:
        """Say how far the current step has come."""
        self._latest = text
        if self._console.is_interactive:
            self._status.update(Group(Text(text), table) if table else Text(text))
        elif time.monotonic() - self._last_line >= LOG_INTERVAL_SECONDS:
            self._print(f"  {text}")
            if table and self._last_line - self._last_table >= LOG_TABLE_SECONDS:
                self._last_table = self._last_line
                self._console.print(table)

    def _beat(self) -> None:
        """Keep a log alive through a step that cannot say how far it has come. A terminal has a spinner."""
        while not self._ended.wait(TICK_SECONDS):
            if not self._console.is_interactive and time.monotonic() - self._last_line >= SILENT_SECONDS:
                self._print(f"  still at: {self._latest or 'starting'}")

    def _print(self, text: str) -> None:
        self._last_line = time.monotonic()
        minutes, seconds = divmod(round(self._last_line - self._started), 60)
        self._console.print(Text.assemble((f"{minutes}:{seconds:02} ", "dim"), text), soft_wrap=True)
