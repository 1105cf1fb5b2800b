"""Temporary folders that do not pile up: each new one clears away those of processes that were killed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX, LOCK_FILE = "extractlab-scratch-", "in-use.lock"


@contextmanager
def scratch_folder(purpose: str) -> Iterator[Path]:
    """An empty folder for the length of the block."""
    _remove_abandoned()
    # The system releases the lock however this process ends. Until there is a folder beside it, no other
    # process looks at it.
    with (
        tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True) as name,
        FileLock(Path(name, LOCK_FILE), thread_local=False),
    ):
        (folder := Path(name, purpose)).mkdir()
        yield folder


def _remove_abandoned() -> None:
    for parent in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError):  # it is in use, or another user's, or has just gone
            if not parent.is_symlink() and any(each.is_dir() for each in parent.iterdir()):
                with FileLock(parent / LOCK_FILE, blocking=False):
                    shutil.rmtree(parent)
