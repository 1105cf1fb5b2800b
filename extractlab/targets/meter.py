"""A count of queries that is kept in a file, so that it outlives the process that sent them."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from extractlab.storage import check_version, reading_own, write_atomic

COUNT_FILE, FORMAT_VERSION = "queries.txt", 1
# Purposes of rows that are sent to an endpoint, and are no part of an attacker's cost.
FAILED_REQUESTS = "failed requests"  # the endpoint did not answer them
SCORING, RESUMING = "scoring", "resuming"  # asked for the owner's sake alone
PROBING, PADDING = "probing", "padding"  # to learn how to ask, and to fill a batch of a fixed size

_LOCK = threading.Lock()  # tasks on threads share a meter. One lock for all keeps meters picklable


class Meter:
    """A count of queries. They are added before they are sent, so that those of a killed run still count.

    Without a file `descriptor`, the count is kept in memory alone.
    """

    def __init__(self, descriptor: int | None = None, count: int = 0) -> None:
        self._descriptor, self.count = descriptor, count

    def add(self, rows: int) -> None:
        with _LOCK:
            self.count += rows
            if self._descriptor is not None:
                # One small write in place is atomic, and cheap enough for every batch.
                os.lseek(self._descriptor, 0, os.SEEK_SET)
                os.write(self._descriptor, b"%d %20d\n" % (FORMAT_VERSION, self.count))


@contextmanager
def metering(folder: Path | None) -> Iterator[Meter]:
    """A meter that goes on from the count in `folder`."""
    if folder is None:
        yield Meter()
        return
    path = folder / COUNT_FILE
    if not path.exists():
        write_atomic(path, b"%d %20d\n" % (FORMAT_VERSION, 0))
    with reading_own(path):
        version, count = map(int, path.read_bytes().split())
    check_version(path, version, FORMAT_VERSION)
    with path.open("r+b") as file:
        yield Meter(file.fileno(), count)
