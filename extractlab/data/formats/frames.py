"""Tables whose columns have types: pandas DataFrames, and Parquet files and folders."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import dataset

from extractlab.data.formats.cells import CellParser
from extractlab.data.formats.columns import TableProblems, assign_roles
from extractlab.data.formats.contents import Contents, Part, Table, check_size
from extractlab.errors import InputError
from extractlab.models.schema import Column, ColumnType, Schema

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_GROUP = 8  # columns that are written into the rows together, which fill one line of the cache

_Cells: TypeAlias = pd.Series | pa.ChunkedArray


def is_parquet_folder(folder: Path) -> bool:
    """Whether it holds a table in parts, as Spark and Dask write one."""
    parts = (*folder.glob("*.parquet"), *folder.glob("*=*/**/*.parquet"))
    return folder.suffix.lower() in PARQUET_SUFFIXES or bool(parts)


def read_parquet(path: Path, target: str | None, labelled: bool) -> Contents:
    """Read a file or a folder of parts. Text stays a dictionary, since it can repeat to gigabytes."""
    try:
        stored = dataset.dataset(path, format="parquet", partitioning="hive").schema
        texts = [each.name for each in stored if _is_text(each.type)]
        form = dataset.ParquetFileFormat(dictionary_columns=texts)
        parts = dataset.dataset(path, format=form, partitioning="hive")
        groups = [
            each.metadata.row_group(k) for each in parts.get_fragments() for k in range(each.num_row_groups)
        ]
        values = sum(group.column(k).num_values for group in groups for k in range(group.num_columns))
        check_size(max(8 * values, sum(group.total_byte_size for group in groups)), f"The rows of {path}")
        index = _index_columns(stored)
        names = [each.name for each in stored if each.name not in index]
        nested = {each.name for each in stored if pa.types.is_nested(each.type)}
        rows = parts.count_rows()

        def column(place: int) -> pa.ChunkedArray:
            if names[place] in nested:  # no model takes lists or records, so they need not be expanded
                return pa.chunked_array(
                    [pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), ["a list or a record"])]
                )
            return parts.to_table([names[place]], batch_size=2**24, use_threads=False).column(0)

        return _read_columns(names, column, rows, target, labelled, str(path))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged or not a Parquet file. Copy or save it again.") from error


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _index_columns(schema: pa.Schema) -> list[object]:
    """The columns in which pandas stored a frame's index. The rows do not depend on that being readable."""
    with suppress(ValueError, KeyError, TypeError):
        return list(json.loads(schema.metadata[b"pandas"])["index_columns"])
    return []


def read_frame(frame: pd.DataFrame, target: str | None, labelled: bool, source: str) -> Contents:
    return _read_columns(
        list(frame.columns), lambda k: frame.iloc[:, k], len(frame), target, labelled, source
    )


def read_features(frame: pd.DataFrame, source: str) -> Contents:
    """Read a frame whose labels are elsewhere, so that every column is a feature, whatever its name."""
    return _read_features(
        list(frame.columns), lambda k: frame.iloc[:, k], range(frame.shape[1]), len(frame), source
    )


def _read_columns(
    titles: Sequence[object],
    column: Callable[[int], _Cells],
    rows: int,
    target: str | None,
    labelled: bool,
    source: str,
) -> Contents:
    if not rows:
        raise InputError(f"{source} has no rows. Give one row for each example.")
    names, problems = [str(name).strip() for name in titles], TableProblems("row")
    roles = assign_roles(names, target, labelled, source, lambda k: _could_be_index(_series(column(k))))
    y = None
    if labelled and roles.target is not None:
        y = _labels(_series(column(roles.target)), names[roles.target], problems)
    found = _read_features(titles, column, roles.features, rows, source, problems)
    return Contents((Part(found.parts[0].x, y),), None, found.feature_names, roles.notes, found.table)


def _read_features(
    titles: Sequence[object],
    column: Callable[[int], _Cells],
    features: Sequence[int],
    rows: int,
    source: str,
    problems: TableProblems | None = None,
) -> Contents:
    check_size(8 * rows * len(features), f"The rows of {source}")
    source, problems = f"{source}, with rows counted from 0", problems or TableProblems("row")
    x, names = np.empty((rows, len(features))), tuple(str(titles[k]).strip() for k in features)
    group, columns = np.empty((_GROUP, rows)), list[Column]()
    for start in range(0, len(features), _GROUP):
        places = range(start, min(start + _GROUP, len(features)))
        columns += (_feature(column(features[k]), names[k], problems, group[k - start]) for k in places)
        x[:, start : places.stop] = group[: len(places)].T
    problems.refuse(source)
    table = Table(Schema(tuple(columns)), source)
    # A frame made from a bare array has numbers for names, which say nothing of the features.
    named = all(isinstance(titles[k], str) for k in features)
    return Contents((Part(x, None),), None, names if named else None, table=table)


def _could_be_index(column: pd.Series) -> bool:
    return bool(column.dtype.kind != "f" and len(_as_text(column).dictionary) == len(column))


def _as_text(column: pd.Series) -> pa.DictionaryArray:
    """The column's distinct cells as text, and which one each row has."""
    try:
        codes, distinct = column.factorize()
    except TypeError:  # lists and dictionaries
        codes, distinct = column.astype(str).factorize()
    texts = [each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in distinct]
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), pa.array(texts, pa.large_string()))


def _series(cells: _Cells) -> pd.Series:
    return cells if isinstance(cells, pd.Series) else cells.to_pandas()


def _feature(cells: _Cells, name: str, problems: TableProblems, out: NDArray[np.float64]) -> Column:
    """Write a column's numbers to `out`, and return what it holds."""
    parser, rows = CellParser(name, problems, typed=True), np.arange(len(cells))
    if isinstance(cells, pa.ChunkedArray) and getattr(cells.type, "value_type", None) == pa.string():
        parser.add(cells.combine_chunks(), rows, out)
    elif (cells := _series(cells)).dtype.kind in "biuf":
        kind = {"b": ColumnType.BOOLEAN, "f": None}.get(cells.dtype.kind, ColumnType.INTEGER)
        plain = isinstance(cells.dtype, np.dtype)
        parser.add_numbers(
            cells.to_numpy() if plain else cells.to_numpy(float, na_value=np.nan), rows, out, kind
        )
    else:
        parser.add(_as_text(cells), rows, out)
    return parser.column(name, out)


def _labels(column: pd.Series, name: str, problems: TableProblems) -> NDArray[Any]:
    for row in np.flatnonzero(column.isna()).tolist():
        problems.missing_label(name, row)
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype.kind == "O":
        return np.array([*column.cat.categories, None], object)[column.cat.codes]  # each text is held once
    y = np.asarray(column.to_numpy())
    if y.dtype.kind == "f":
        for row in np.flatnonzero(np.isfinite(y) & (y != np.round(y))).tolist():
            problems.fraction(name, row, y[row])
    return y
