"""`extractlab keys`: works on the keys file and the ledger, where a running server sees each change."""

import time
from contextlib import closing
from pathlib import Path

from extractlab.defenses.guard.buckets import BURST
from extractlab.errors import InputError
from extractlab.serve.keys import UNLIMITED, ApiKey, Period, add_key, key_named, parse_budget, read_keys
from extractlab.serve.ledger import KeyReport, KeyState, UsageLedger
from extractlab.serve.ledger_loss import confirm_ledger, forget_ledger, refuse_loss
from extractlab.serve.settings import ledger_beside


def new_key(file: Path, name: str, budget: str | None, period: str, operator: bool) -> str:
    if budget is None and not operator:
        raise InputError("Give --budget: the rows that the key may have answered, or 'unlimited'.")
    rows = 0 if budget is None else parse_budget(budget)
    if not file.expanduser().exists():
        forget_ledger(ledger_beside(file, None))
    return add_key(file.expanduser(), name, rows, Period(period), operator)


def key_table(file: Path, ledger: Path | None) -> list[str]:
    """The lines of `keys list`."""
    keys, path, notes = read_keys(file.expanduser()).values(), ledger_beside(file, ledger), []
    refuse_loss(file.expanduser(), path)
    if path.exists():
        with closing(UsageLedger(path)) as opened:
            reports = [opened.report(key, time.time()) for key in keys]
    else:
        reports = [_unused(key) for key in keys]
        notes.append(f"There is no ledger at {path} yet. If a server has another, give it as --ledger.")
    rows = [("Name", "Rows", "Budget", "Left", "Boundary tokens", "State")]
    for key, report in zip(keys, reports, strict=True):
        limit = ("unlimited", "-")
        if report.remaining is not None:
            limit = (f"{key.budget:,}/{key.period}", f"{report.remaining:,}")
        state = f"{report.state}, operator" if key.operator else report.state
        rows.append((key.name, f"{report.rows:,}", *limit, f"{report.boundary_tokens:.1f}", state))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + notes


def resume_key(file: Path, ledger: Path | None, name: str) -> str:
    """Resume a key, and return what to tell the operator."""
    key, path = key_named(read_keys(file.expanduser()), name), ledger_beside(file, ledger)
    if key.revoked:
        raise InputError(f"{name} is revoked, not suspended. Make a new key with extractlab keys add.")
    refuse_loss(file.expanduser(), path)
    if not path.exists():
        raise InputError(f"There is no ledger at {path}. Give the server's as --ledger.")
    with closing(UsageLedger(path)) as opened, opened.transaction():
        if opened.report(key, time.time()).state not in (KeyState.SUSPENDED, KeyState.ALERTED):
            return f"{name} is not suspended and has no alert. Nothing was changed."
        opened.resume(key.hash)
    return f"Resumed {name}, with full buckets and no alerts."


def confirm(file: Path, ledger: Path | None) -> str:
    """Accept a ledger as the keys' own, and return what to tell the operator."""
    path = ledger_beside(file, ledger)
    existed = path.exists()
    confirm_ledger(file.expanduser(), path)
    outcome = (
        "Its counts were kept" if existed else "It is new: every budget is full, and no key is suspended"
    )
    return f"The keys in {file} are counted in {path}. {outcome}. Start the server again, if it is running."


def _unused(key: ApiKey) -> KeyReport:
    state = KeyState.REVOKED if key.revoked else KeyState.ACTIVE
    return KeyReport(key.name, 0, None if key.budget == UNLIMITED else key.budget, BURST, state)
