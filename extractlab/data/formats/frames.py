"""Tables whose columns have types: pandas DataFrames and Parquet files."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import parquet

from extractlab.data.formats.columns import TableProblems, assign_roles
from extractlab.data.formats.contents import Contents, Part, check_size
from extractlab.errors import InputError


def read_parquet(path: Path, target: str | None, labelled: bool) -> Contents:
    try:
        with parquet.ParquetFile(path) as file:
            about = file.metadata
            groups = [about.row_group(k) for k in range(about.num_row_groups)]
            values = sum(group.column(k).num_values for group in groups for k in range(group.num_columns))
            check_size(max(8 * values, sum(group.total_byte_size for group in groups)), f"The rows of {path}")
            frame = file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged or not a Parquet file. Copy or save it again.") from error
    return read_frame(frame, target, labelled, str(path))


def read_frame(frame: pd.DataFrame, target: str | None, labelled: bool, source: str) -> Contents:
    if not len(frame):
        raise InputError(f"{source} has no rows. Give one row for each example.")
    check_size(8 * frame.size, f"The rows of {source}")
    names = [str(name).strip() for name in frame.columns]
    roles = assign_roles(names, target, labelled, source, lambda k: _could_be_index(frame.iloc[:, k]))
    problems = TableProblems("row")
    x = np.empty((len(frame), len(roles.features)))
    for position, k in enumerate(roles.features):
        x[:, position] = _numbers(frame.iloc[:, k], names[k], problems)
    y = None
    if labelled and roles.target is not None:
        y = _labels(frame.iloc[:, roles.target], names[roles.target], problems)
    problems.refuse(f"{source}, with rows counted from 0")
    # A frame made from a bare array has numbers for names, which say nothing of the features.
    named = all(isinstance(frame.columns[k], str) for k in roles.features)
    return Contents(
        (Part(x, y),), None, tuple(names[k] for k in roles.features) if named else None, roles.notes
    )


def _could_be_index(column: pd.Series) -> bool:
    return bool(column.dtype.kind != "f" and column.astype(str).is_unique)


def _numbers(column: pd.Series, name: str, problems: TableProblems) -> NDArray[np.float64]:
    if column.dtype.kind in "biuf":
        values = np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    else:
        values = np.full(len(column), np.nan)
        for row, (cell, missing) in enumerate(zip(column, column.isna(), strict=True)):
            try:
                if isinstance(cell, str) and "_" in cell:  # float() would read 2024_01 as a number
                    raise ValueError(cell)
                values[row] = np.nan if missing else float(cell)
            except (TypeError, ValueError):
                values[row] = 0
                problems.text(name, row, str(cell))
    for row in np.flatnonzero(np.isnan(values)).tolist():
        problems.missing(name, row)
    for row in np.flatnonzero(np.isinf(values)).tolist():
        problems.infinite(name, row)
    return values


def _labels(column: pd.Series, name: str, problems: TableProblems) -> NDArray[Any]:
    for row in np.flatnonzero(column.isna()).tolist():
        problems.missing(name, row)
    y = np.asarray(column.to_numpy())
    if y.dtype.kind == "f":
        for row in np.flatnonzero(np.isfinite(y) & (y != np.round(y))).tolist():
            problems.fraction(name, row, y[row])
    return y
