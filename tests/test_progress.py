import io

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
