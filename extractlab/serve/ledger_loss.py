"""Tells a first start from the loss of a ledger, which would refill every budget and lift every suspension.

At its first charge, a server notes the ledger's id in a comment of the keys file, so that the note goes
wherever the keys go. For a keys file that cannot be written, the note is kept among the user's own files.
"""

import logging
import os
import re
import shlex
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

from extractlab.errors import InputError, RunError
from extractlab.private import private_path
from extractlab.serve.keys import editing, key_hash, listed_hashes, read_keys, read_lines
from extractlab.serve.ledger import UsageLedger
from extractlab.serve.settings import ledger_beside

_NOTE = re.compile(r"# Counted in the ledger ([0-9a-f]{32}) at ([^\s,;\"]+)")

logger = logging.getLogger("ray.serve")


def refuse_loss(keys: Path, ledger: Path) -> None:
    """Refuse a `ledger` that is missing or knows none of the `keys`, if they were counted before."""
    noted, own = _noted_ledgers(keys), ledger_beside(keys, None)
    if _is_their_ledger(keys, ledger):
        return
    earlier = list(noted.values())
    if _is_gone(ledger):
        earlier = [ledger]
    elif not earlier and (_is_gone(own) or _is_their_ledger(keys, own)):
        earlier = [own]
    if earlier:
        state = "is another one" if ledger.exists() else "is missing"
        place = "there" if ledger in earlier else f"in {earlier[-1]}"
        flags = shlex.join(["--keys", str(keys), "--ledger", str(ledger)])
        raise InputError(
            f"The ledger {ledger} {state}, and the keys in {keys} were counted {place}. Going on would "
            "refill every budget and lift every suspension. Restore their ledger, or give its path as "
            f"--ledger. To go on without it, run: extractlab keys confirm-ledger {flags}"
        )


def confirm_ledger(keys: Path, ledger: Path) -> None:
    """Count the `keys` in `ledger` from now on. It is made if it is missing, and keeps its counts if not."""
    hashes = read_keys(keys)
    with closing(_writable(ledger)) as opened:
        with opened.transaction():
            opened.enter(hashes)
        _note_ledger(keys, ledger, opened)


def forget_ledger(ledger: Path) -> None:
    """Remove what a deleted ledger has left. That is right only when its keys are gone too."""
    if not ledger.exists():
        for trace in _traces(ledger):
            trace.unlink(missing_ok=True)


class WatchedLedger:
    """A server's ledger. It is refused while its file is missing, is another one or is an older copy."""

    def __init__(self, keys: Path, path: Path) -> None:
        refuse_loss(keys, path)
        self._keys, self._path, self._ledger = keys, path, _writable(path)
        self._file: tuple[int, int] | None = self._file_id()
        self._identity, self._is_noted = self._ledger.identity(), False
        if self._ledger.knows_any(listed_hashes(keys)):
            self._note()

    @contextmanager
    def reading(self) -> Iterator[UsageLedger]:
        """Yield the ledger. Any fault of its file, then or in the block, is a RunError."""
        try:
            if (file := self._file_id()) != self._file:
                replaced, self._ledger, self._file = self._ledger, UsageLedger(self._path), file
                replaced.close()
            seen, found = self._identity, self._ledger.identity()
            if not (seen and found and found.id == seen.id and found.changes >= seen.changes):
                self._file = None
                raise RunError(
                    f"The ledger {self._path} was replaced by another one or by an older copy. Put it back, "
                    "or start the server again."
                )
            self._identity = found
            yield self._ledger
        except (OSError, sqlite3.Error) as error:
            self._file = None  # a connection may not recover when the file does
            raise RunError(f"The ledger {self._path} cannot be used: {error}.") from None
        except InputError as error:
            raise RunError(str(error)) from None

    @contextmanager
    def writing(self) -> Iterator[UsageLedger]:
        """The same, in a transaction."""
        with self.reading() as ledger, ledger.transaction():
            before = ledger.rows_changed
            yield ledger
            if changed := ledger.rows_changed != before:
                ledger.count_change()
            identity = ledger.identity()
        self._identity = identity
        if changed and not self._is_noted:
            self._note()

    def _file_id(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_dev, status.st_ino

    def _note(self) -> None:
        self._is_noted = True
        _note_ledger(self._keys, self._path, self._ledger)


def _writable(path: Path) -> UsageLedger:
    ledger = UsageLedger(path)
    try:
        ledger.try_writing()
    except sqlite3.Error as error:
        ledger.close()
        raise InputError(
            f"The ledger {path} cannot be written: {error}. The server's user must be able to write both the "
            "file and its folder."
        ) from None
    return ledger


def _is_their_ledger(keys: Path, ledger: Path) -> bool:
    if not ledger.exists():
        return False
    with closing(UsageLedger(ledger)) as opened:
        identity = opened.identity()
        return bool(identity and identity.id in _noted_ledgers(keys)) or opened.knows_any(listed_hashes(keys))


def _is_gone(ledger: Path) -> bool:
    return any(trace.exists() for trace in _traces(ledger)) and not ledger.exists()


def _traces(ledger: Path) -> tuple[Path, ...]:
    """What stays beside a ledger that was in use: SQLite's journal, and the lock of one that has no id."""
    real = ledger.resolve()
    return Path(f"{real}-journal"), real.with_name(f".{real.name}.lock")


def _note_files(keys: Path) -> tuple[Path, Path]:
    return keys, private_path("ledgers", key_hash(str(keys.absolute())))


def _noted_ledgers(keys: Path) -> dict[str, Path]:
    """Return the path that each ledger of the keys had when it was noted, by its id."""
    lines = (line for file in _note_files(keys) if os.access(file, os.R_OK) for line in read_lines(file))
    return {found[1]: Path(unquote(found[2])) for found in map(_NOTE.search, lines) if found}


def _note_ledger(keys: Path, path: Path, ledger: UsageLedger) -> None:
    identity = ledger.identity()
    assert identity is not None
    for file in _note_files(keys):
        with suppress(OSError, InputError):
            if identity.id in _noted_ledgers(keys):
                return
            if file != keys or os.access(file, os.W_OK):
                with editing(file) as lines:
                    lines.append(f"# Counted in the ledger {identity.id} at {quote(str(path.absolute()))}")
                return
    logger.warning("The ledger cannot be noted in %s or in %s.", *_note_files(keys))
