"""The way in for whatever a user gives as data."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch

from extractlab.data.assembly import assemble
from extractlab.data.dataset import Data, Dataset
from extractlab.data.matching import match_features, match_labels
from extractlab.data.named import DATASETS, known_name, load_named, named_in
from extractlab.data.objects import NAME, read_object
from extractlab.data.reader import read_path
from extractlab.errors import InputError

__all__ = ["Data", "load_data", "match_features", "match_labels"]


def load_data(source: object, target: str | None = None, *, labelled: bool = True) -> Data:
    """Read a path, a public data set's name, (x, y), a DataFrame or a torch Dataset.

    `target` names a table's column of labels. If not `labelled`, that column is left out and y is zeros.
    """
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
    return assemble(read_path(path, target, labelled), path.name or path.resolve().name)


def _public(name: str, root: Path | None, labelled: bool) -> Data:
    def finish(part: Dataset) -> Dataset:
        if part.image and part.x.dtype == torch.uint8:
            part = replace(part, shape=(part.image.channels, part.image.height, part.image.width))
        return part if labelled else replace(part, y=torch.zeros_like(part.y), class_names=None)

    return Data(*load_named(name, root)).changed(finish)
