"""Files that belong to the user and to no output folder, so that they are never copied or logged with one."""

import os
from pathlib import Path

from extractlab.errors import InputError


def private_path(kind: str, name: str) -> Path:
    home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return home / "extractlab" / kind / name


def write_private(path: Path, data: bytes) -> None:
    """A new file that only its owner can read, at no moment anyone else."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Set XDG_DATA_HOME to a folder of your own."
        ) from error
