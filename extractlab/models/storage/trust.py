"""Code in a bundle runs only for the user who bundled it, or who names its hash."""

import os

from extractlab.errors import InputError
from extractlab.private import private_path, write_private

TRUST_VARIABLE = "EXTRACTLAB_TRUST_FACTORY"


def note_trusted(digest: str, what: str) -> None:
    """Remember that this user gave the code of that hash, and that it has run here."""
    if not (note := private_path("trusted", digest)).exists():
        write_private(note, what.encode())


def check_trusted(digest: str, how: str) -> None:
    """Refuse code that is not trusted. `how` completes "The bundle's victim is"."""
    trusted = os.environ.get(TRUST_VARIABLE, "").split(",")
    if digest not in trusted and not private_path("trusted", digest).exists():
        raise InputError(
            f"The bundle's victim is {how}, and you did not bundle it on this machine. "
            f"If you trust the bundle, set {TRUST_VARIABLE}={digest}"
        )
