"""Turns labels of any kind into class numbers."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from extractlab.data.contents import Part, listed
from extractlab.errors import InputError

Names = tuple[str, ...] | None
_LARGEST = np.iinfo(np.int32).max  # a larger label is a name, and no output's number
_WHOLE = re.compile(r"0|[1-9][0-9]{0,8}")


def number_labels(parts: Sequence[Part], names: Names, source: str) -> tuple[NDArray[np.int64], Names]:
    """The labels of all parts, end to end, and the text of each. `names` are those that the source gave.

    Whole numbers from 0 stay as they are, even as text. Others are numbered in sorted order, as in sklearn.
    """
    columns = [_column(part, source) for part in parts]
    if len({column.dtype.kind == "O" for column in columns}) > 1:
        raise InputError(f"In {source}, one part has text for labels and the other numbers. Use one kind.")
    codes, values = pd.factorize(np.concatenate(columns), sort=True)
    if names is None and values.dtype.kind == "O" and all(map(_WHOLE.fullmatch, values)):
        return values.astype(np.int64)[codes], None  # as a CSV file of them is read
    if values.dtype.kind in "iuf" and values[0] >= 0 and values[-1] <= _LARGEST:
        if names is None or values[-1] < len(names):
            return values.astype(np.int64)[codes], names
        if len(names) != len(values):
            raise InputError(
                f"{source} names {len(names)} classes, but has the labels {listed(map(int, values))}. "
                "Give one name for each label."
            )
    texts = tuple(str(int(value) if values.dtype.kind == "f" else value) for value in values)
    if names is None:
        return codes.astype(np.int64), texts
    if set(texts) <= set(names):
        return np.array([names.index(text) for text in texts], np.int64)[codes], names
    if values.dtype.kind == "O" or len(names) != len(values):
        raise InputError(
            f"{source} names the classes {listed(names)}, but has the labels {listed(texts)}. "
            "Give one name for each label."
        )
    return codes.astype(np.int64), names


def _column(part: Part, source: str) -> NDArray[Any]:
    """(n,) whole numbers, truth values, or str objects."""
    y, where = part.y, f"In {source}, {part.y_name}"
    assert y is not None
    rows = len(part.x)
    if y.shape in ((rows, 1), (1, rows)):
        y = y.reshape(rows)
    if y.ndim not in (1, 2) or len(y) != rows:
        raise InputError(
            f"In {source}, {part.x_name} has {rows:,} rows but {part.y_name} has shape {y.shape}. "
            "Give one label for each row."
        )
    if y.ndim == 2:
        if not (one_hot := ((y == 1).sum(1) == 1) & ((y == 0).sum(1) == y.shape[1] - 1)).all():
            raise InputError(
                f"{where}[{np.argmin(one_hot)}] is not one-hot: one 1 among zeros. "
                "Give one label for each row, such as y.argmax(1)."
            )
        return np.asarray((y == 1).argmax(1))
    if y.dtype.kind == "S":
        y = np.char.decode(y, errors="backslashreplace")
    if y.dtype.kind == "O":
        y = pd.Series(y).infer_objects().to_numpy()
    if (missing := pd.isna(y) | (y == "" if y.dtype.kind == "U" else False)).any():
        raise InputError(
            f"{where}[{np.argmax(missing)}] is missing ({missing.sum():,} in all). Drop rows without a label."
        )
    if y.dtype.kind not in "biuf":
        return np.array([str(label) for label in y], object)
    if y.dtype.kind == "f" and len(fractions := np.flatnonzero(np.isinf(y) | (y != y.round()))):
        row = fractions[0]
        raise InputError(f"{where}[{row}] is {y[row]:g}. Labels are classes: give whole numbers or text.")
    return y.astype(np.float64) if y.dtype.kind == "f" else y
