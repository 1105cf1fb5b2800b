import io
import time

from rich.console import Console

from extractlab import progress


def test_a_log_gets_every_step_as_plain_text_but_only_occasional_updates(monkeypatch):
    log = io.StringIO()
    with progress.Progress(Console(file=log, force_terminal=False)) as shown:
        shown.step("Auditing [red]model[/red].pt")
        monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 3600)
        shown.update("too soon")
        monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
        shown.update("due")
    lines = [line.split(maxsplit=1)[1] for line in log.getvalue().splitlines()]
    assert lines == ["Auditing [red]model[/red].pt", "due"]


def test_a_log_hears_of_a_step_that_says_nothing_itself(monkeypatch):
    monkeypatch.setattr(progress, "SILENT_SECONDS", 0.01)
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.01)
    log, deadline = io.StringIO(), time.monotonic() + 30
    with progress.Progress(Console(file=log, force_terminal=False)) as shown:
        shown.step("Loading")
        while "still at: Loading" not in log.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "still at: Loading" in log.getvalue()
