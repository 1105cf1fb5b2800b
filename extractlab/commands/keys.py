"""`extractlab keys`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

keys = typer.Typer(
    help="Add, list, revoke and resume API keys, also while a server runs.", no_args_is_help=True
)

KeyName = Annotated[str, typer.Argument(metavar="NAME", help="The key's name, and never the key.")]
KeysFile = Annotated[Path, typer.Option("--keys", help="The keys file.")]
LedgerFile = Annotated[Path | None, typer.Option(help="The server's ledger.", show_default="KEYS.ledger")]
_DEFAULT_FILE = Path("keys.txt")


@keys.command()
def add(
    name: KeyName,
    budget: Annotated[str | None, typer.Option(metavar="N", help="Rows, or 'unlimited'.")] = None,
    per: Annotated[Literal["life", "day", "month"], typer.Option(help="What the budget is for.")] = "life",
    operator: Annotated[bool, typer.Option("--operator", help="It may read every key's metrics.")] = False,
    file: KeysFile = _DEFAULT_FILE,
) -> None:
    """Make a key and print it, once. Only its hash is stored."""
    from extractlab.workflows.keys import new_key

    key = new_key(file, name, budget, per, operator)
    typer.echo(f"Added {name} to {file}. Its key cannot be shown again:", err=True)
    typer.echo(key)


@keys.command("list")
def list_keys(file: KeysFile = _DEFAULT_FILE, ledger: LedgerFile = None) -> None:
    """Show each key's rows, budget, boundary tokens and state."""
    from extractlab.workflows.keys import key_table

    typer.echo("\n".join(key_table(file, ledger)))


@keys.command()
def revoke(name: KeyName, file: KeysFile = _DEFAULT_FILE) -> None:
    """Refuse a key from now on."""
    from extractlab.serve.keys import revoke_key

    revoke_key(file.expanduser(), name)
    typer.echo(f"Revoked {name}.")


@keys.command()
def resume(name: KeyName, file: KeysFile = _DEFAULT_FILE, ledger: LedgerFile = None) -> None:
    """Lift a key's suspension and clear its alerts. Its spent rows stay."""
    from extractlab.workflows.keys import resume_key

    typer.echo(resume_key(file, ledger, name))


@keys.command("confirm-ledger")
def confirm_ledger(file: KeysFile = _DEFAULT_FILE, ledger: LedgerFile = None) -> None:
    """Go on after a ledger is lost, or with another one. A new ledger starts every budget afresh."""
    from extractlab.workflows.keys import confirm

    typer.echo(confirm(file, ledger))
