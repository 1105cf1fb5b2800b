"""Process-wide settings: variables, signals and the garbage collector."""

import atexit
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object] | signal.Handlers
YOUNG_OBJECTS = 20_000  # between two collections


@contextmanager
def temporary_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`, and afterwards put back what they were."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def signal_handler(number: signal.Signals, handler: Handler) -> Iterator[None]:
    """Handle one signal with `handler`. Only the main thread can: elsewhere this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if before is None else before)


@contextmanager
def signal_blocked(number: signal.Signals) -> Iterator[None]:
    """Hold a signal back from this thread for the block, and for good from processes that it starts."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {number})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_on_signal(number: int, _frame: FrameType | None) -> None:
    """A handler that unwinds the stack, so that clean-up runs, and exits with the shell's usual status."""
    raise SystemExit(128 + number)


def collect_less_often() -> None:
    """Make garbage collection rarer in a process of ours, and skip it at the exit.

    It takes a quarter of PyTorch's import, and a second at the exit.
    """
    gc.set_threshold(YOUNG_OBJECTS)
    atexit.register(gc.freeze)
