"""Turns a table's values, as a client wrote them column by column, into rows."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractlab.errors import InputError
from extractlab.models.schema import Category, Column, ColumnType, Schema
from extractlab.tensor_coding import JSON_KINDS

LONGEST_TEXT = 1024  # characters of a category that the bundle does not list
_WANTED = {str: "a string", bool: "a boolean", int: "a number", float: "a number"}


def columns_of_records(schema: Schema, records: Sequence[Any]) -> list[list[Any]]:
    """The values of each column, from an object or a list for each row. Other fields are not read."""
    names, rows = schema.names, []
    for place, record in enumerate(records):
        if isinstance(record, dict):
            if missing := [name for name in names if name not in record]:
                raise InputError(
                    f"Row {place} lacks the field {', '.join(map(repr, missing[:20]))}. "
                    "For a missing value, send null."
                )
            rows.append([record[name] for name in names])
        elif isinstance(record, list) and len(record) == len(names):
            rows.append(record)
        else:
            raise InputError(f"Row {place} must be an object with the fields {reprlib.repr(names)}.")
    return [[row[k] for row in rows] for k in range(len(names))]


def rows_of_columns(
    schema: Schema, columns: Sequence[Sequence[Any]], largest: float
) -> tuple[NDArray[np.float64], Schema]:
    """The rows, (n, d), and the schema with any new categories in them, which the model may still take."""
    read = [_read(column, values, largest) for column, values in zip(schema.columns, columns, strict=True)]
    x = np.array([values for values, _ in read], np.float64).T.copy()
    return x, Schema(tuple(column for _, column in read))


def _read(column: Column, values: Sequence[Any], largest: float) -> tuple[list[float], Column]:
    kinds, numbers = _kinds(column), list[float]()
    codes: dict[Category, int] = {each: k for k, each in enumerate(column.categories)}
    for row, value in enumerate(values):
        if value is None or (type(value) is float and math.isnan(value)):
            numbers.append(math.nan)
            continue
        where = f"The field {column.name!r} of row {row}"
        is_truth = column.type is ColumnType.BOOLEAN and type(value) in (int, float) and value in (0, 1)
        if type(value) not in kinds and not is_truth:
            wanted = " or ".join(dict.fromkeys(_WANTED[kind] for kind in kinds))
            raise InputError(f"{where} must be {wanted}, not {JSON_KINDS.get(type(value), 'this number')}.")
        if len(value) > LONGEST_TEXT and value not in codes if type(value) is str else abs(value) > largest:
            limit = f"{LONGEST_TEXT} characters" if type(value) is str else f"±{largest:g}"
            raise InputError(f"{where} is too large, beyond {limit}.")
        numbers.append(codes.setdefault(value, len(codes)) if column.is_category else float(value))
    return numbers, replace(column, categories=tuple(codes))


def _kinds(column: Column) -> list[type]:
    """The types that a column's values may have. The data cannot show that a model wants whole numbers."""
    if not column.is_category:
        return [bool] if column.type is ColumnType.BOOLEAN else [int, float]
    kinds = {type(each) for each in column.categories} or {str}
    return [kind for kind in _WANTED if kind in kinds or (kind in (int, float) and kinds & {int, float})]
