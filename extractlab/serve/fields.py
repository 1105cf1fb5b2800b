"""Turns a table's values, as a client wrote them column by column, into rows."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractlab.data.formats.cells import clean, number_text
from extractlab.data.matching import category_codes, is_number_name, positions
from extractlab.errors import InputError
from extractlab.models.schema import Category, Column, ColumnType, Schema
from extractlab.tensor_coding import JSON_KINDS

LONGEST_TEXT = 1024  # characters of a category that the bundle does not list
_WANTED = {str: "a string", bool: "a boolean", int: "a number", float: "a number"}


@dataclass(frozen=True)
class Rows:
    """A request's checked rows."""

    x: NDArray[np.float64]  # (n, d)
    schema: Schema | None = None  # if they came as fields. It has their new categories too
    sent: Sequence[Sequence[Any]] = ()  # each column's values, as the client wrote them
    unknown: Mapping[str, int] = field(default_factory=dict)  # values that are no known category, by column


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


def rows_of_columns(schema: Schema, columns: Sequence[Sequence[Any]], largest: float) -> Rows:
    """Check and number the values of each column. A new category is kept, as the model may take it."""
    x, extended, unknown = np.empty((len(columns[0]), len(columns))), list[Column](), dict[str, int]()
    for place, (column, values) in enumerate(zip(schema.columns, columns, strict=True)):
        if not column.is_category:
            x[:, place] = _numbers(column, values, largest)
            extended.append(column)
            continue
        x[:, place], categories = _codes(column, values, largest)
        extended.append(column.with_categories(categories) if categories != column.categories else column)
        if column.categories and (count := int((x[:, place] >= len(column.categories)).sum())):
            unknown[column.name] = count
    return Rows(x, Schema(tuple(extended)), columns, unknown)


def _numbers(column: Column, values: Sequence[Any], largest: float) -> NDArray[np.float64]:
    """A column of numbers or booleans. The data cannot show that a model wants whole numbers."""
    is_boolean = column.type is ColumnType.BOOLEAN
    wanted: set[type] = {bool} if is_boolean else {int, float}
    _check_types(column, values, wanted | {int, float}, wanted)
    try:
        numbers = np.array(values, np.float64)
    except OverflowError:  # an integer beyond any float
        raise _too_large(column, [abs(each or 0) > largest for each in values].index(True), largest) from None
    if is_boolean and (wrong := (numbers != 0) & (numbers != 1) & ~np.isnan(numbers)).any():
        raise _wrong_type(column, values, int(wrong.argmax()), wanted)
    if (large := np.abs(numbers) > largest).any():
        raise _too_large(column, int(large.argmax()), largest)
    return numbers


def _codes(column: Column, values: Sequence[Any], largest: float) -> tuple[list[float], tuple[Category, ...]]:
    """Each value's place among the column's categories, which are returned with any new ones after them."""
    known, wanted = column.categories, column.kinds or {str}
    if wanted & {int, float}:
        wanted = wanted | {int, float}
    _check_types(column, values, set(_WANTED), wanted)
    codes: dict[Category | None, float] = {each: place for place, each in enumerate(known)}
    others = [
        each for each in dict.fromkeys(values) if each not in codes and each is not None and each == each
    ]
    if not others:
        return [codes.get(each, math.nan) for each in values], known
    # Whether a value is refused must not depend on the categories, or a client could list them for free.
    is_other_kind = not wanted.issuperset(map(type, others))
    takes_numbers = is_other_kind and (str not in wanted or any(is_number_name(str(each)) for each in known))
    own: list[Category] = []
    for value in others:
        if len(value) > LONGEST_TEXT if type(value) is str else abs(value) > largest:
            raise _too_large(column, values.index(value), largest)
        read = value if type(value) in wanted else _as_kind(value, wanted) if takes_numbers else None
        if read is None:
            raise _wrong_type(column, values, values.index(value), wanted)
        own.append(read)
    found = positions([clean(str(each)) for each in own], known)
    # A mark such as NA is a missing value only where the data had some, and the model lists no such name.
    own_codes, categories = category_codes(own, found, known, marks_gaps=column.gaps and bool(known))
    codes.update(zip(others, own_codes, strict=True))
    return [codes.get(each, math.nan) for each in values], categories


def _as_kind(value: Category, wanted: set[type]) -> Category | None:
    """A number as a value of the `wanted` types, as in a file: 1234 can be the postcode "01234"."""
    if str in wanted:
        return number_text(value) if type(value) is float else str(value)
    try:
        number = float(value)
    except ValueError:
        return None
    if int not in wanted:
        return bool(number) if number in (0, 1) else None
    return None if not math.isfinite(number) else int(number) if number.is_integer() else number


def _check_types(column: Column, values: Sequence[Any], allowed: set[type], wanted: set[type]) -> None:
    if wrong := set(map(type, values)) - allowed - {NoneType}:
        raise _wrong_type(column, values, [type(each) in wrong for each in values].index(True), wanted)


def _wrong_type(column: Column, values: Sequence[Any], row: int, wanted: set[type]) -> InputError:
    kinds = " or ".join(dict.fromkeys(name for kind, name in _WANTED.items() if kind in wanted))
    found = JSON_KINDS.get(type(values[row]), "this number")
    return InputError(f"The field {column.name!r} of row {row} must be {kinds}, not {found}.")


def _too_large(column: Column, row: int, largest: float) -> InputError:
    limit = f"{LONGEST_TEXT} characters" if column.is_text else f"±{largest:g}"
    return InputError(f"The field {column.name!r} of row {row} is too large, beyond {limit}.")
