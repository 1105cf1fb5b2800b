"""Finds the model file behind an MLflow URI. MLflow's own loaders are not used: they unpickle by default."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from extractlab.errors import InputError
from extractlab.models.files import check_size, first_line, reading
from extractlab.models.formats.registry import MODEL_FORMATS
from extractlab.rows.columns import ColumnType
from extractlab.rows.descriptions import ColumnInput, TableInput
from extractlab.runtime import temporary_environment
from extractlab.scratch import scratch_folder
from extractlab.tracking.store import database_file, quiet_mlflow, tracking_uri

MANIFEST = "MLmodel"
_URI = re.compile(r"(runs|models|mlflow-artifacts|file):/")
_COLUMNS = {  # by the name of their type in a signature
    "string": ColumnInput(ColumnType.CATEGORY, is_text=True),
    "boolean": ColumnInput(ColumnType.BOOLEAN),
    "integer": ColumnInput(ColumnType.INTEGER, dtype="int32"),
    "long": ColumnInput(ColumnType.INTEGER, dtype="int64"),
    "float": ColumnInput(ColumnType.NUMBER, dtype="float32"),
    "double": ColumnInput(ColumnType.NUMBER, dtype="float64"),
    "datetime": ColumnInput(ColumnType.DATE),
}


@dataclass(frozen=True)
class LoggedModel:
    """A model that MLflow logged, as it lies on this machine."""

    file: Path
    code: Path | None = None  # the folder of modules that were logged with it
    signature: TableInput | None = None  # of its inputs, if they are named columns


def is_mlflow_model(source: str) -> bool:
    """Whether `source` is an MLflow URI, an MLflow model's folder, or the MLmodel file in one."""
    path = Path(source)
    return bool(_URI.match(source)) or path.name == MANIFEST or os.path.isfile(path / MANIFEST)  # noqa: PTH113 (never raises)


@contextmanager
def logged_model(source: str) -> Iterator[LoggedModel]:
    """The model at an MLflow URI or in an MLflow folder. What was downloaded lasts as long as the block."""
    if not _URI.match(source):
        path = Path(source)
        yield _in_folder(path.parent if path.name == MANIFEST else path, source)
        return
    with scratch_folder("model") as folder:
        path = download(source, str(folder))
        yield LoggedModel(path) if path.is_file() else _in_folder(path, source)


def download(uri: str, folder: str) -> Path:
    """Fetch the artifacts at `uri` into `folder`, after checking their size, and give their path."""
    store = tracking_uri()
    with quiet_mlflow():
        import mlflow
        from mlflow.artifacts import download_artifacts

        if mlflow.is_tracking_uri_set():  # in Python, by the user's own script
            store = mlflow.get_tracking_uri()
        fix = "Check the URI, and set MLFLOW_TRACKING_URI to where the model was logged."
        if (database := database_file(store)) and not uri.startswith("file:") and not database.is_file():
            raise InputError(f"{uri} cannot be found, as there is no MLflow database at {database}. {fix}")
        try:
            with temporary_environment({"MLFLOW_TRACKING_URI": store}):
                check_size(uri, _listed_size(uri))
                return Path(download_artifacts(uri, dst_path=folder))
        except InputError:
            raise
        except Exception as error:  # each store and each artifact repository has errors of its own
            raise InputError(f"MLflow could not fetch {uri}: {first_line(error)}. {fix}") from error


def _listed_size(uri: str) -> int:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    repository = get_artifact_repository(uri)

    def size(path: str | None, depth: int) -> int:
        items = repository.list_artifacts(path) if depth else []
        return sum(size(item.path, depth - 1) if item.is_dir else item.file_size or 0 for item in items)

    return size(None, depth=4)


def _in_folder(folder: Path, source: str) -> LoggedModel:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{source} has no {MANIFEST} file. Give the URI that log_model returned.")
    with reading(f"The {MANIFEST} file of {source}", "MLflow's"):
        check_size(source, (folder / MANIFEST).stat().st_size)
        manifest = yaml.safe_load((folder / MANIFEST).read_bytes())
        flavours: dict[str, Any] = manifest["flavors"]
        formats = {each.mlflow_flavour: each for each in MODEL_FORMATS.values() if each.mlflow_flavour}
        name = next((name for name in formats if name in flavours), None)
        if name is None:
            *others, last = (f"mlflow.{name}" for name in formats)
            raise InputError(
                f"{source} has the flavours {', '.join(flavours)}. Log it with {', '.join(others)} or "
                f"{last}, or load it and give extractlab.audit a function for scores."
            )
        file, code = formats[name].mlflow_path(folder, flavours[name]), flavours[name].get("code")
        logged = LoggedModel(file, folder / code if code else None, _signature(manifest))
    if ".." in file.parts[len(folder.parts) :] or not file.is_relative_to(folder) or not file.exists():
        raise InputError(f"{source} is damaged: its model file, {file.name}, is not in it. Log it again.")
    return logged


def _signature(manifest: dict[str, Any]) -> TableInput | None:
    """The columns in the signature of an MLmodel file. That of a tensor, or of nameless columns, has none."""
    inputs = json.loads((manifest.get("signature") or {}).get("inputs") or "[]")
    if not inputs or not all(
        isinstance(each.get("name"), str) and each["type"] != "tensor" for each in inputs
    ):
        return None
    columns = {place: _COLUMNS.get(each["type"], ColumnInput()) for place, each in enumerate(inputs)}
    return TableInput(columns, names=tuple(each["name"] for each in inputs))
