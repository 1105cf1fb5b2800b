"""The one place where what any reader found is checked and becomes `Data`."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from extractlab.data.contents import Contents, Part, check_size, loaded_size
from extractlab.data.dataset import Data, Dataset
from extractlab.data.labels import number_labels
from extractlab.errors import InputError
from extractlab.models.image import Image

MAX_CHANNELS = 4  # an axis that is longer is taken for a side of the picture


def assemble(contents: Contents, name: str) -> Data:
    parts = contents.parts
    check_size(sum(loaded_size(p.x.size, p.x.ndim, p.x.dtype) for p in parts), f"The rows of {name}")
    shape = parts[0].x.shape[1:]
    image = _image(shape)
    rows = [_rows(part, image, name) for part in parts]
    if parts[-1].x.shape[1:] != shape or rows[-1].dtype != rows[0].dtype:
        kinds = " and ".join(f"{part.x_name} has {part.x.dtype} rows of {part.x.shape[1:]}" for part in parts)
        raise InputError(f"In {name}, {kinds}. Store both in the same way.")
    counts = [len(x) for x in rows]
    if parts[0].y is None:
        labels, class_names = np.zeros(sum(counts), np.int64), None
    else:
        labels, class_names = number_labels(parts, contents.class_names, name)
    stored = shape if len(shape) > 1 else ()
    first, *others = (
        Dataset(torch.from_numpy(x), y, name, image, class_names, stored, contents.feature_names)
        for x, y in zip(rows, torch.from_numpy(labels).split(counts), strict=True)
    )
    notes = contents.notes
    if image and len(shape) == 3 and 1 < shape[0] == shape[2]:
        notes += (f"Rows of {shape} can have their channels first or last. Last was assumed.",)
    return Data(first, others[0] if others else None, notes)


def _image(shape: tuple[int, ...]) -> Image | None:
    if 0 in shape:
        return None
    if len(shape) == 2 and min(shape) > 1:
        return Image(1, *shape)
    if len(shape) != 3 or min(shape[0], shape[2]) > MAX_CHANNELS:
        return None
    return Image(*shape) if shape[0] < shape[2] else Image(shape[2], shape[0], shape[1], "HWC")


def _rows(part: Part, image: Image | None, name: str) -> NDArray[Any]:
    """(n, d) float64, or uint8 for pictures that are stored so."""
    x, where = part.x, f"In {name}, {part.x_name}"
    if x.ndim and not len(x):
        raise InputError(f"{where} has no rows. Give one row of features for each example.")
    if x.ndim < 2 or x.size == 0:
        raise InputError(f"{where} has shape {x.shape}. Give one row of features for each example.")
    if x.dtype.kind not in "biuf":
        raise InputError(f"{where} holds {x.dtype} values. Convert them to real numbers.")
    dtype = np.uint8 if image and x.dtype == np.uint8 else np.float64
    rows = np.require(x, dtype, ["C", "W"]).reshape(len(x), -1)
    if x.dtype.kind == "f" and not (finite := np.isfinite(rows)).all():
        row, column = np.unravel_index(np.argmin(finite), rows.shape)
        raise InputError(
            f"{where} holds NaN or infinity, first at row {row}, column {column} (counted from 0; "
            f"{np.count_nonzero(~finite):,} in all). Fill in those values, or drop their rows."
        )
    return rows
