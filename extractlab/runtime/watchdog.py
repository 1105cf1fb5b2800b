"""Ends a block on SIGTERM, or when a Ray daemon that this process needs dies. Ray itself would wait."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from types import FrameType

import psutil

from extractlab.errors import RunError
from extractlab.runtime.environment import signal_handler

POLL_SECONDS = 0.25
_lost = threading.Event()


def while_ray_lives(clean_up: Callable[[], None]) -> None:
    """Run `clean_up`, inside a `watched` block, unless Ray has died.

    It gets its own thread, because a call to a dead control store ignores signals. A further SIGTERM does
    not cut it short: a supervisor may send one to the command and another to its process group.
    """
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            clean_up()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    with signal_handler(signal.SIGTERM, signal.SIG_IGN):
        if not _lost.is_set():
            threading.Thread(target=run, name="extractlab-clean-up", daemon=True).start()
        while not _lost.is_set():
            if wait([outcome], POLL_SECONDS).done:
                return outcome.result()


@contextmanager
def watched(vital: Mapping[str, psutil.Process], logs: str) -> Iterator[None]:
    """End the block with SystemExit on SIGTERM, and with RunError if a `vital` process dies.

    A death after SIGTERM, as when a whole process group gets it, cuts short a clean-up that waits for Ray.
    Outside the main thread this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    causes: list[BaseException] = []
    main, over = threading.get_ident(), threading.Event()

    def unwind(number: int, _frame: FrameType | None) -> None:
        causes.append(SystemExit(128 + number))
        if not over.is_set():
            raise SystemExit(128 + number)

    def watch() -> None:
        while not over.wait(POLL_SECONDS):
            if name := next((name for name, process in vital.items() if not _alive(process)), None):
                cause = f"Ray's {name} has died, as it does when memory runs out or it is killed"
                causes.append(RunError(f"{cause}. Its logs are in {logs}. Run the same command again."))
                _lost.set()
                signal.pthread_kill(main, signal.SIGTERM)
                return

    watcher = threading.Thread(target=watch, name="extractlab-watchdog", daemon=True)
    with signal_handler(signal.SIGTERM, unwind):
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()
            _lost.clear()
            if causes:  # Ray's waits turn a handler's exception into one of their own
                raise causes[0] from None


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
