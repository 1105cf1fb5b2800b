"""API keys and the file that lists them. Only hashes leave this module, and no message quotes a line."""

import hashlib
import logging
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from filelock import FileLock

from extractlab.errors import InputError
from extractlab.serve.errors import RequestError
from extractlab.storage import write_atomic
from extractlab.text import decode

UNLIMITED = 2**63 - 1  # the most that the ledger can count
_FORMAT = (
    "Use extractlab keys add, or write a key, then its budget in rows or 'unlimited': 3f9c0a71d2b8 100000"
)
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,99}"  # safe as it is in a terminal, a log and a metric's label
_BUDGET = r"\d{1,18} | \d{1,3}(?:[,_]\d{3}){1,5} | unlimited"
_FLAGS = re.ASCII | re.VERBOSE | re.IGNORECASE
# A line written by hand holds the key itself.
_PLAIN_LINE = re.compile(
    rf"""(["']?)(?P<key>[\w.~+/=-]+)\1 [\s,;:]+ (["']?)(?P<budget>{_BUDGET} | budget)\3 [\s,;]*""", _FLAGS
)
_HASHED_LINE = re.compile(
    rf"""sha256:(?P<hash>[0-9a-f]{{64}}) \s+ (?P<budget>{_BUDGET}) (?:/(?P<period>life|day|month))?
    \s+ name=(?P<name>{_NAME}) (?P<operator>\s+operator)? (?P<revoked>\s+revoked)?""",
    _FLAGS,
)

logger = logging.getLogger("ray.serve")


class Period(StrEnum):
    """How long a budget lasts. Days and months are the calendar's, in UTC."""

    LIFE = "life"
    DAY = "day"
    MONTH = "month"


@dataclass(frozen=True)
class ApiKey:
    """All that a server knows of a key."""

    hash: str = field(repr=False)
    name: str
    budget: int  # rows in each period
    period: Period = Period.LIFE
    operator: bool = False  # may read every key's metrics
    revoked: bool = False

    def line(self) -> str:
        budget = "unlimited" if self.budget == UNLIMITED else self.budget
        flags = " operator" * self.operator + " revoked" * self.revoked
        return f"sha256:{self.hash} {budget}/{self.period} name={self.name}{flags}"


KeyTable = Mapping[str, ApiKey]  # by hash


def key_hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def sent_key(headers: Mapping[str, str]) -> str:
    """Return the hash of the request's key. As hashes are compared, the time says nothing of any key."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    key = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
    if not key:
        raise RequestError(
            401, "This endpoint needs an API key. Send the header 'Authorization: Bearer KEY'."
        )
    return key_hash(key)


def parse_budget(text: str) -> int:
    if not re.fullmatch(_BUDGET, text, _FLAGS):
        raise InputError("--budget must be a whole number of rows, such as 100000, or 'unlimited'.")
    return UNLIMITED if text.lower() == "unlimited" else int(text.replace(",", ""))


def read_keys(path: Path) -> dict[str, ApiKey]:
    """Return the keys in a keys file, by hash.

    It has a line for each key, as `add_key`, an editor or a spreadsheet saves it. `#` starts a comment.
    """
    if not (keys := _parse(_read_lines(path), path)):
        raise InputError(f"{path} holds no key. {_FORMAT}")
    return {key.hash: key for key in keys.values()}


def key_named(keys: KeyTable, name: str) -> ApiKey:
    for key in keys.values():
        if key.name == name:
            return key
    # The name is not repeated, as someone may have given the key itself.
    raise InputError("No key has that name. extractlab keys list shows the names.")


def add_key(path: Path, name: str, budget: int, period: Period = Period.LIFE, operator: bool = False) -> str:
    """Add a new key's hash to the file, which is made if need be, and return the key."""
    if not re.fullmatch(_NAME, name):
        raise InputError(
            "A key's name must start with a letter or digit, and hold up to 100 of those and _.@-"
        )
    key = secrets.token_hex(24)
    with _editing(path) as lines:
        if any(each.name == name for each in _parse(lines, path).values()):
            raise InputError(f"{path} already has a key named {name}. Give another name.")
        lines.append(ApiKey(key_hash(key), name, budget, period, operator).line())
    return key


def revoke_key(path: Path, name: str) -> None:
    """Mark a key as revoked. Its line stays, so that its name and its rows can still be listed."""
    hashed = key_named(read_keys(path), name).hash
    with _editing(path) as lines:
        for place, key in _parse(lines, path).items():
            if key.hash == hashed:
                _, sign, comment = lines[place].partition("#")
                lines[place] = f"{replace(key, revoked=True).line()}  {sign}{comment}".rstrip()


class WatchedKeys:
    """A keys file that is read again whenever it has changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp: tuple[int, ...] | None = None
        self._keys: KeyTable | None = None
        self.is_sound = False  # the file as it is now is what holds

    def current(self) -> KeyTable | None:
        """Return the last keys that could be read, or None if the file has never been on this machine."""
        try:
            status = self._path.stat()
        except OSError:
            self._stamp, self.is_sound = None, False
            return self._keys
        if (stamp := (status.st_ino, status.st_ctime_ns, status.st_size)) != self._stamp:
            self._stamp = stamp
            try:
                keys = _parse(_read_lines(self._path), self._path).values()
                self._keys, self.is_sound = {key.hash: key for key in keys}, True
            except InputError as error:
                logger.error("The change to the keys file is ignored. %s", error)
                # With nothing read before, no key holds: those from start-up may have been revoked since.
                self._keys, self.is_sound = self._keys or {}, False
        return self._keys


@contextmanager
def _editing(path: Path) -> Iterator[list[str]]:
    """Yield the file's lines, and write them back in one step. Other commands wait meanwhile."""
    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(real.with_name(f".{real.name}.lock")):
        lines, mode = (_read_lines(path), real.stat().st_mode & 0o777) if real.exists() else ([], 0o600)
        yield lines
        write_atomic(real, "".join(f"{line}\n" for line in lines).encode(), mode)


def _read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"The keys file {path} cannot be read: {error.strerror}.") from None
    return decode(data, path)[0].lstrip("\ufeff").splitlines()


def _parse(lines: list[str], path: Path) -> dict[int, ApiKey]:
    """Return the keys, by the index of their lines."""
    keys: dict[int, ApiKey] = {}
    hashes, names = set(), set()
    for place, line in enumerate(lines):
        if not (entry := re.sub(r"(^|[\s,;])#.*", "", line).strip(" \t,;")):
            continue
        if match := _HASHED_LINE.fullmatch(entry):
            period = Period((match["period"] or Period.LIFE).lower())
            flags = bool(match["operator"]), bool(match["revoked"])
            key = ApiKey(match["hash"].lower(), match["name"], parse_budget(match["budget"]), period, *flags)
        elif not (match := _PLAIN_LINE.fullmatch(entry)):
            raise InputError(f"Line {place + 1} of {path} is not a key and a budget. {_FORMAT}")
        elif match["budget"].lower() == "budget":  # a heading
            continue
        else:
            hashed = key_hash(match["key"])
            key = ApiKey(hashed, f"key-{hashed[:12]}", parse_budget(match["budget"]))
        if key.hash in hashes:
            raise InputError(f"Line {place + 1} of {path} repeats a key. Give each key one budget.")
        if key.name in names:
            raise InputError(f"Line {place + 1} of {path} repeats a name. Give each key its own.")
        hashes.add(key.hash)
        names.add(key.name)
        keys[place] = key
    return keys
