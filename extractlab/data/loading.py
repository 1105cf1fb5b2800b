"""Loads whatever a user gives as data: a path, a public data set's name, or a Python object."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch

from extractlab.data.assembly import assemble
from extractlab.data.dataset import Data, Dataset
from extractlab.data.formats.objects import NAME, read_object
from extractlab.data.formats.paths import read_path
from extractlab.data.public.catalog import DATASETS, known_name, load_named, named_in
from extractlab.data.resizing import resized
from extractlab.data.table_matching import require_numbers
from extractlab.errors import InputError
from extractlab.models.photos import Resize


def load_data(
    source: object, target: str | None = None, *, labelled: bool = True, resize: Resize | None = None
) -> Data:
    """Read a path, a public data set's name, (x, y), a DataFrame or a torch Dataset.

    `target` names a table's column of labels. If not `labelled`, that column is left out and y is zeros.
    Picture files always go through `resize`, and pictures in arrays if they have another size.
    """
    data = _load(source, target, labelled, resize)
    return data if resize is None else resized(data, resize)


def _load(source: object, target: str | None, labelled: bool, resize: Resize | None) -> Data:
    if not isinstance(source, str | PathLike):
        return assemble(read_object(source, target, labelled), NAME)
    path = Path(source).expanduser()
    if path.is_dir() and (found := named_in(path)):
        return _public(*found, labelled)
    if not path.exists() and (name := known_name(str(path))):
        return _public(name, None, labelled)
    if not path.exists() and not path.suffix:
        raise InputError(
            f"There is no data at {path}. Check the path given to --data, "
            f"or name one of {', '.join(DATASETS)}."
        )
    return assemble(read_path(path, target, labelled, resize), path.name or path.resolve().name)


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
