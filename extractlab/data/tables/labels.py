"""Reads a table's column of labels."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from extractlab.data.tables.notation import COMMA, POINT, TRUTH, is_text
from extractlab.data.tables.sheet import Problems, Sheet, Text
from extractlab.rows.spellings import MISSING_MARKS, clean

_MAY_NAME_A_CLASS = {"na", "none", "-", "."}  # of the marks for a missing value


def read_labels(sheet: Sheet, place: int, problems: Problems) -> NDArray[Any]:
    """Return each row's label, (n,): numbers, booleans or text."""
    cells, title, places = sheet.column(place), sheet.title(place), sheet.origin.places
    y = _of_text(cells) if isinstance(cells, Text) else _of_series(cells)
    missing = np.flatnonzero(pd.isna(y))
    spelt = cells.cells.take(missing).to_pylist() if isinstance(cells, Text) else None
    problems.add(
        f"column {title} has a missing value", "Drop the rows without a label.", places(missing), spelt
    )
    if y.dtype.kind == "f":
        rows = np.flatnonzero(np.isfinite(y) & (y != np.round(y)))
        fix = "Check --target: labels are classes, so whole numbers or text."
        problems.add(f"column {title} has a fraction for a label", fix, places(rows), y[rows])
    return y


def _of_series(column: pd.Series) -> NDArray[Any]:
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype.kind == "O":
        return np.array([*column.cat.categories, None], object)[column.cat.codes]  # each text is held once
    return np.asarray(column.to_numpy())


def _of_text(text: Text) -> NDArray[Any]:
    coded = text.distinct()
    texts, rows = coded.dictionary.to_pylist(), coded.indices.fill_null(-1).to_numpy()
    if not text.untyped:
        return np.array([*texts, None], object)[rows]
    texts = list(map(clean, texts))
    if (rows >= 0).all() and all(each.lower() in TRUTH for each in texts):
        return np.array([each.lower() == "true" for each in texts])[rows]
    if any(map(is_text, texts)):
        gaps = MISSING_MARKS - _MAY_NAME_A_CLASS
        return np.array([*(None if each.lower() in gaps else each for each in texts), None], object)[rows]
    numbers = pa.array(
        [None if each.lower() in MISSING_MARKS else TRUTH.get(each.lower(), each) for each in texts],
        pa.string(),
    )
    notation = POINT if POINT.reads_all(numbers) else COMMA
    if not notation.reads_all(numbers):
        return np.array([*numbers.to_pylist(), None], object)[rows]
    return np.append(notation.plain(numbers).cast(pa.float64()).to_numpy(zero_copy_only=False), np.nan)[rows]
