"""The rows that each key has spent, on disk."""

import sqlite3
from dataclasses import dataclass
from pathlib import Path

from extractlab.errors import InputError
from extractlab.storage import check_version

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"xlab")


@dataclass(frozen=True)
class Charge:
    paid: bool
    spent: int  # in all, with this charge if it was paid


class Ledger:
    """A SQLite file. A charge is one transaction, so it holds even if two servers share the file."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._prepare(path)
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"The ledger {path} cannot be used: {error}. Restore it, or name another file as the ledger, "
                "which starts every budget afresh."
            ) from None

    def spent(self, key: str) -> int:
        found = self._db.execute("SELECT rows FROM spent WHERE key_hash = ?", (key,)).fetchone()
        return found[0] if found else 0

    def charge(self, key: str, rows: int, budget: int) -> Charge:
        """All of `rows`, or none if `budget` cannot cover them. It is on disk when this returns."""
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if (spent := self.spent(key)) + rows > budget:
                return Charge(False, spent)
            self._db.execute("INSERT OR REPLACE INTO spent VALUES (?, ?)", (key, spent + rows))
        return Charge(True, spent + rows)

    def close(self) -> None:
        self._db.close()

    def _prepare(self, path: Path) -> None:
        db = self._db
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                db.execute("CREATE TABLE spent (key_hash TEXT PRIMARY KEY, rows INTEGER NOT NULL)")
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is not extractlab's")
        check_version(path, db.execute("PRAGMA user_version").fetchone()[0], FORMAT_VERSION)
        if db.execute("PRAGMA quick_check").fetchone()[0] != "ok":
            raise sqlite3.DatabaseError("it is damaged")
        # With a write-ahead log, a copy of this file alone would lack the latest charges.
        db.execute("PRAGMA journal_mode = TRUNCATE")
        db.execute("PRAGMA synchronous = FULL")
