"""API keys and their budgets. Only hashes leave this file, and no message quotes a line."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from extractlab.errors import InputError
from extractlab.serve.errors import RequestError
from extractlab.text import decode

KeyBudgets = Mapping[str, int]  # a key's hash -> the rows that it may ever have answered

UNLIMITED = 2**63 - 1  # the most that the ledger can count
_FORMAT = "Write a key, then its budget in rows or 'unlimited', as in: 3f9c0a71d2b84e65 100000"
_LINE = re.compile(
    r"""(["']?)(?P<key>[\w.~+/=-]+)\1 [\s,;:]+
    (["']?)(?P<budget>\d{1,18} | \d{1,3}([,_]\d{3}){1,5} | unlimited | budget)\3 [\s,;]*""",
    re.ASCII | re.VERBOSE | re.IGNORECASE,
)


def read_keys(path: Path) -> dict[str, int]:
    """Return the budgets in a keys file, by each key's hash.

    It has a line for each key, as an editor or a spreadsheet saves it. `#` starts a comment.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"The keys file {path} cannot be read: {error.strerror}.") from None
    budgets: dict[str, int] = {}
    for number, line in enumerate(decode(data, path)[0].lstrip("\ufeff").splitlines(), start=1):
        if not (entry := re.sub(r"(^|[\s,;])#.*", "", line).strip(" \t,;")):
            continue
        if not (match := _LINE.fullmatch(entry)):
            raise InputError(f"Line {number} of {path} is not a key and a budget. {_FORMAT}")
        if (budget := match["budget"].lower()) == "budget":  # a heading
            continue
        if (hashed := key_hash(match["key"])) in budgets:
            raise InputError(f"Line {number} of {path} repeats a key. Give each key one budget.")
        budgets[hashed] = UNLIMITED if budget == "unlimited" else int(budget.replace(",", ""))
    if not budgets:
        raise InputError(f"{path} holds no key. {_FORMAT}")
    return budgets


def key_hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def identify(headers: Mapping[str, str], budgets: KeyBudgets) -> str:
    """Return the hash of the request's key. As hashes are compared, the time says nothing of any key."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    key = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
    if not key:
        raise RequestError(
            401, "This endpoint needs an API key. Send the header 'Authorization: Bearer KEY'."
        )
    if (hashed := key_hash(key)) not in budgets:
        raise RequestError(401, "The API key is not known here.")
    return hashed
