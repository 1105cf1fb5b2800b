"""What a model file is and how large it will be, both found before it is loaded."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from extractlab.errors import InputError
from extractlab.models.core import first_line

# torchvision's largest classifier has 2.4 GiB of weights, and Adam's state triples a checkpoint.
MAX_MODEL_BYTES = 16 * 2**30
SAVE_HINT = "Save it with torch.save(model.state_dict(), 'model.pt')."

Kind = Literal["safetensors", "checkpoint", "export", "script", "onnx", "skops", "pickle"]
_BY_SUFFIX: dict[str, Kind] = {
    ".safetensors": "safetensors",
    ".onnx": "onnx",
    **dict.fromkeys((".pt", ".pth", ".th", ".ckpt", ".bin", ".tar"), "checkpoint"),
    **dict.fromkeys((".pkl", ".pickle", ".joblib", ".sav"), "pickle"),
}
_BY_MEMBER: dict[str, Kind] = {
    "archive_format": "export",
    "serialized_exported_program.json": "export",
    "constants.pkl": "script",
    "schema.json": "skops",
    "data.pkl": "checkpoint",
}
_ZIP_START = b"PK\x03\x04"
_OLD_TORCH_START = b"\x80\x02\x8a\x0al\xfc\x9c"
_LFS_START = b"version https://git-lfs"


def check_size(source: object, size: int, limit: int = MAX_MODEL_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{source} would take {size / 2**30:,.1f} GiB, and the limit is {limit / 2**30:.0f} GiB. "
            "Save the weights alone, or load the model yourself and give it to extractlab.audit in Python."
        )


@contextmanager
def reading(path: object, what: str) -> Iterator[None]:
    """Loaders have no error types of their own: damage surfaces as almost anything."""
    try:
        yield
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"{path} may not be read. Change its permissions.") from error
    except Exception as error:
        raise InputError(
            f"{path} is damaged or not {what} ({first_line(error)}). Copy or save it again."
        ) from error


def file_kind(path: Path) -> Kind:
    """By its contents where they show it: PyTorch's formats all go by .pt."""
    with reading(path, "a model"):
        if not path.is_file():
            found = f"{path} is a folder without an MLmodel file" if path.is_dir() else None
            raise InputError(
                f"{found or f'There is no model file at {path}'}. Check the path given to --model."
            )
        check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            start = file.read(32)
        if not start:
            raise InputError(f"{path} is empty. Copy or save it again.")
        if start.startswith(_LFS_START):
            raise InputError(f"{path} is a Git LFS pointer. Fetch the model with git lfs pull.")
        kind = _archive_kind(path) if start.startswith(_ZIP_START) else _BY_SUFFIX.get(path.suffix.lower())
    if start.startswith(_OLD_TORCH_START):
        return "checkpoint"
    if kind is None:
        raise InputError(
            f"{path} is not a model that extractlab reads. Give a state dict (.safetensors, .pt, .pth, .th), "
            "a torch.export, TorchScript, ONNX, skops or joblib file, or an MLflow model."
        )
    return kind


def _archive_kind(path: Path) -> Kind | None:
    if not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is damaged: it is truncated, and its end is missing. Copy or save it again."
        )
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    check_size(path, sum(member.file_size for member in members))
    names = {member.filename.rpartition("/")[2] for member in members}
    return next((kind for name, kind in _BY_MEMBER.items() if name in names), None)


def untrusted(path: object, what: str, instead: str) -> InputError:
    return InputError(
        f"{path} is {what}. Reading it can run code, so extractlab does not unpickle it. "
        f"If you trust the file, add --trust-pickle. {instead}"
    )
