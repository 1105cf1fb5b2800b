"""Loads whatever a user gives as data: a path, a public data set's name, or a Python object."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch

from extractlab.data.assembly import assemble
from extractlab.data.dataset import Data, Dataset
from extractlab.data.formats.contents import Contents
from extractlab.data.formats.objects import NAME, read_object
from extractlab.data.formats.paths import read_path
from extractlab.data.joining import joined
from extractlab.data.public.catalog import DATASETS, known_name, load_named, named_in
from extractlab.data.resizing import resized
from extractlab.data.table_matching import require_numbers
from extractlab.errors import InputError
from extractlab.models.photos import Resize


def load_data(
    source: object,
    target: str | None = None,
    *,
    test: object = None,
    labelled: bool = True,
    resize: Resize | None = None,
) -> Data:
    """Read a path, a public data set's name, (x, y), a DataFrame or a torch Dataset.

    `test` is a second source, which becomes the test part. `target` names a table's column of labels. If not
    `labelled`, that column is left out and y is zeros. Picture files always go through `resize`, and pictures
    in arrays if they have another size.
    """
    if test is None and (public := _public_set(source)):
        data = _public(*public, labelled)
    else:
        contents = _read(source, "--data", target, labelled, resize)
        if test is not None:
            contents = joined(contents, _read(test, "--test-data", target, labelled, resize))
        data = assemble(contents, _name(source))
    return data if resize is None else resized(data, resize)


def _path(source: object) -> Path | None:
    return Path(source).expanduser() if isinstance(source, str | PathLike) else None


def _name(source: object) -> str:
    return (path.name or path.resolve().name) if (path := _path(source)) else NAME


def _public_set(source: object) -> tuple[str, Path | None] | None:
    """Return the name and the folder of the public data set that `source` stands for, if there is one."""
    if (path := _path(source)) is None:
        return None
    if path.exists():
        return named_in(path) if path.is_dir() else None
    return (name, None) if (name := known_name(str(path))) else None


def _read(source: object, flag: str, target: str | None, labelled: bool, resize: Resize | None) -> Contents:
    if (path := _path(source)) is None:
        return read_object(source, target, labelled)
    if _public_set(source):
        raise InputError(f"{path} has a test part of its own. Give it as --data, without --test-data.")
    if not path.exists():
        names = f", or name one of {', '.join(DATASETS)}" if flag == "--data" and not path.suffix else ""
        what = "data file" if path.suffix else "data"
        raise InputError(f"There is no {what} at {path}. Check the path given to {flag}{names}.")
    return read_path(path, target, labelled, resize)


def _public(name: str, root: Path | None, labelled: bool) -> Data:
    """Load a public data set, with its pictures' shape, and without its labels if they are not wanted."""

    def finish(part: Dataset) -> Dataset:
        if part.image and part.x.dtype == torch.uint8:
            part = replace(part, shape=(part.image.channels, part.image.height, part.image.width))
        return part if labelled else replace(part, y=torch.zeros_like(part.y), class_names=None)

    return Data(*load_named(name, root)).changed(finish)


def load_dataset(path: Path) -> Dataset:
    """Read a sweep's file as flat float64 rows. The sweep says how to divide them, and any picture size."""
    data = assemble(read_path(path, None, labelled=True), path.name)
    require_numbers(data, "A sweep takes only numbers. Audit the model instead, or fill in and encode these.")
    if data.test is not None:
        raise InputError(f"{path} has training and test rows, and a sweep divides one set. Give x and y.")
    return replace(data.rows, x=data.rows.x.double(), image=None)
