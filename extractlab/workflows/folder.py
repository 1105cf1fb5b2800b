"""A command's output folder: it belongs to one run, which may be resumed, by one process at a time."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import NonNegativeInt, TypeAdapter
from torch import Tensor

from extractlab.errors import InputError
from extractlab.storage import read_record, remove_partial_files, write_record

MANIFEST_FILE, RUN_FORMAT = "run.json", 1
TUNE_FOLDER, EXTRACTION_FOLDER = "tune", "extraction"
DEFAULT_PARENT = Path("runs")

Identity = dict[str, str | float | list[float] | None]


@dataclass(frozen=True)
class RunFolder:
    """An output folder that this process has claimed."""

    path: Path
    id: str  # ties the folder to its MLflow run, wherever the folder is moved


@dataclass(frozen=True)
class _RunManifest:
    id: str
    identity: Identity
    max_queries: int | None


def content_hash(tensors: Iterable[Tensor], extra: str = "") -> str:
    """The same for the same numbers, whichever file they came from."""
    digest = hashlib.sha256(extra.encode())
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def default_folder(identity: Identity) -> Path:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return DEFAULT_PARENT / f"{identity['command']}-{digest[:8]}"


def extraction_folder(run: Path, trial: str, main: bool) -> Path:
    """Where an audit keeps an extraction. The `main` one is the label-only attack against no defense."""
    return run / EXTRACTION_FOLDER if main else run / EXTRACTION_FOLDER / trial


@contextmanager
def run_folder(
    out: Path | None, identity: Identity, max_queries: int | None, outputs: Sequence[str]
) -> Iterator[RunFolder]:
    """Claim `out`, or a folder under runs/ named after `identity`, for a run that will write `outputs`."""
    out = out or default_folder(identity)
    with locked(out):
        earlier = _resumable(out, identity, max_queries, outputs)
        if earlier:
            remove_partial_files(out)
        claimed = _RunManifest(earlier.id if earlier else uuid.uuid4().hex, identity, max_queries)
        write_record(out / MANIFEST_FILE, RUN_FORMAT, asdict(claimed))
        grown = earlier is not None and earlier.max_queries != max_queries
        before = _stamps(out, outputs) if grown else None
        try:
            yield RunFolder(out, claimed.id)
        except BaseException:
            if earlier and grown and _stamps(out, outputs) == before:  # nothing ran under the larger budget
                with suppress(OSError):
                    write_record(out / MANIFEST_FILE, RUN_FORMAT, asdict(earlier))
            raise


@contextmanager
def locked(out: Path) -> Iterator[None]:
    lock = FileLock(out / ".lock")
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(
            f"Another command is writing to {out}. Wait for it, or use another --out."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot use {out} as a folder: {error.strerror}. Use another --out.") from error
    try:
        yield
    finally:
        lock.release()


def _resumable(
    out: Path, identity: Identity, max_queries: int | None, outputs: Sequence[str]
) -> _RunManifest | None:
    """The run that `out` holds, or None if it is free. Anything else is refused."""
    if (path := out / MANIFEST_FILE).exists():
        earlier = read_record(path, RUN_FORMAT, _parse)
        _check_resumable(out, earlier, identity, max_queries)
        return earlier
    if taken := [name for name in outputs if (out / name).exists()]:
        raise InputError(
            f"{out} already holds {taken[0]}, which this run would overwrite. Use another --out."
        )
    return None


def _stamps(out: Path, outputs: Sequence[str]) -> dict[Path, int]:
    paths = (path for name in outputs for path in (out / name, *(out / name).rglob("*")))
    return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}


def _parse(fields: dict[str, Any]) -> _RunManifest:
    identity = TypeAdapter(dict[str, Any]).validate_python(fields["identity"], strict=True)
    max_queries = TypeAdapter(NonNegativeInt | None).validate_python(fields["max_queries"], strict=True)
    return _RunManifest(uuid.UUID(fields["id"]).hex, identity, max_queries)


def _check_resumable(out: Path, earlier: _RunManifest, identity: Identity, max_queries: int | None) -> None:
    keys = identity | earlier.identity if identity["command"] == earlier.identity.get("command") else identity
    if differences := [key for key in keys if earlier.identity.get(key) != identity.get(key)]:
        raise InputError(
            f"{out} holds a different run (it differs in: {', '.join(differences)}). Use another --out."
        )
    if max_queries is not None and (earlier.max_queries is None or max_queries < earlier.max_queries):
        budget = (
            "no query budget"
            if earlier.max_queries is None
            else f"a budget of {earlier.max_queries:,} queries"
        )
        raise InputError(f"{out} holds a run with {budget}, and a budget can only grow. Use another --out.")
