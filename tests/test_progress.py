import io
import time

from rich.console import Console
from rich.table import Table

from extractlab.progress import Progress


def wait_for(text, output):
    deadline = time.monotonic() + 30
    while text not in output.getvalue() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert text in output.getvalue()


def test_a_log_gets_each_step_and_note_as_plain_text_and_no_updates():
    log = io.StringIO()
    with Progress(Console(file=log, force_terminal=False)) as progress:
        progress.step("Auditing [red]model[/red].pt")
        for done in range(100):
            progress.update(f"{done} done", Table("trial"))
        progress.note("Warning: mind this")
    lines = [line.split(maxsplit=1)[1] for line in log.getvalue().splitlines()]
    assert lines == ["Auditing [red]model[/red].pt", "Warning: mind this"]


def test_a_quiet_log_is_told_how_far_the_step_has_come():
    log = io.StringIO()
    with Progress(Console(file=log, force_terminal=False), quiet_seconds=0.01) as progress:
        progress.step("Training")
        progress.update("Epoch 3", Table("trial"))
        wait_for("Training: Epoch 3", log)
    assert "trial" not in log.getvalue()


def test_a_step_that_goes_on_aside_is_shown_with_the_next_one():
    log = io.StringIO()
    with Progress(Console(file=log, force_terminal=False), quiet_seconds=0.01) as progress:
        progress.step("Pricing")
        with progress.aside() as aside:
            progress.step("Copying")
            progress.update("Round 2")
            aside.update("3 runs done")
            wait_for(" Copying: Round 2; Pricing: 3 runs done\n", log)
            progress.end_step()
            aside.update("4 runs done")
            wait_for(" Pricing: 4 runs done\n", log)
    assert "Round 2; Pricing: 4" not in log.getvalue()


def test_a_terminal_has_one_display_and_keeps_only_the_notes(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    with Progress(Console(file=screen, force_terminal=True, color_system=None)) as progress:
        progress.step("Loading")
        progress.note("Warning: mind this")
        progress.step("Training")
        progress.update("Epoch 3", Table("trial", box=None))
        wait_for("trial", screen)
    assert "Training: Epoch 3" in screen.getvalue()
    # Each line but the note is erased again, after the cursor has moved up to it.
    assert screen.getvalue().count("\n") - screen.getvalue().count("\x1b[1A") == 1
    assert "Warning: mind this\n" in screen.getvalue()
