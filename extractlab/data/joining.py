"""Joins the rows of --data and of --test-data, so that both have the same columns, categories and classes."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractlab.data.formats.cells import number_text
from extractlab.data.formats.contents import Contents, Part, Table, listed
from extractlab.errors import InputError
from extractlab.models.schema import Column, ColumnType, Schema


def joined(rows: Contents, test: Contents) -> Contents:
    """Return the contents whose training part is `rows` and whose test part is `test`."""
    if len(rows.parts) > 1:
        raise InputError("--data has a test part of its own. Leave out --test-data.")
    if len(test.parts) > 1:
        raise InputError("--test-data has training and test rows. Give it as --data, or give only test rows.")
    if (rows.table is None) != (test.table is None):
        raise InputError("Only one of --data and --test-data is a table. Give both in the same form.")
    test = _in_columns_of(rows, test)
    first, second = rows.parts[0], replace(test.parts[0], y=_labels_in_classes_of(rows, test))
    table = None
    if rows.table and test.table:
        first, second = replace(first, x=first.x.copy()), replace(second, x=second.x.copy())
        table = _joined_table(rows.table, test.table, first.x, second.x)
    second = Part(second.x, second.y, f"{second.x_name} of --test-data", f"{second.y_name} of --test-data")
    return Contents(
        (first, second),
        rows.class_names or test.class_names,
        rows.feature_names,
        tuple(dict.fromkeys((*rows.notes, *test.notes))),
        table,
    )


def _in_columns_of(rows: Contents, test: Contents) -> Contents:
    """Return `test` with the columns of `rows`, in their order. Columns without names go by their place."""
    wanted, names, part = rows.feature_names, test.feature_names, test.parts[0]
    if wanted and names and wanted != names:
        if missing := [name for name in wanted if name not in names]:
            raise InputError(f"--test-data lacks these columns of --data: {listed(missing)}.")
        places = [names.index(name) for name in wanted]
        table = test.table and replace(test.table, schema=test.table.schema.take(places))
        return replace(test, parts=(replace(part, x=part.x[:, places]),), table=table)
    if part.x.shape[1:] != (shape := rows.parts[0].x.shape[1:]):
        raise InputError(
            f"A row of --data has the shape {shape}, and a row of --test-data has {part.x.shape[1:]}. "
            "Store both in the same way."
        )
    return test


def _labels_in_classes_of(rows: Contents, test: Contents) -> NDArray[Any] | None:
    """Return the test labels. Numbers that refer to another list of class names are renumbered."""
    y, wanted, names = test.parts[0].y, rows.class_names, test.class_names
    if y is None or not wanted or not names or wanted == names:
        return y
    if not set(names) <= set(wanted) or y.ndim > 1 or not np.isin(y, range(len(names))).all():
        raise InputError(
            f"--data names the classes {listed(wanted)}, and --test-data names {listed(names)}. "
            "Give both the same list."
        )
    return np.array([wanted.index(name) for name in names])[y.astype(np.int64)]


def _joined_table(rows: Table, test: Table, x: NDArray[np.float64], test_x: NDArray[np.float64]) -> Table:
    """Return the table that describes both parts. Categories are renumbered in `x` and `test_x`, in place."""
    pairs = enumerate(zip(rows.schema.columns, test.schema.columns, strict=True))
    columns = tuple(_joined_column((own, x[:, k]), (other, test_x[:, k])) for k, (own, other) in pairs)
    lines = None if rows.lines is None or test.lines is None else np.concatenate([rows.lines, test.lines])
    return Table(Schema(columns), f"{rows.source} followed by {test.source}", lines)


def _joined_column(*parts: tuple[Column, NDArray[np.float64]]) -> Column:
    name, gaps = parts[0][0].name, any(column.gaps for column, _ in parts)
    if not any(column.is_category for column, _ in parts):
        # A part without any value says nothing about the type. The most general type comes first.
        types = [column.type for column, values in parts if not np.isnan(values).all()]
        return Column(name, min(types, key=list(ColumnType).index, default=ColumnType.NUMBER), gaps=gaps)
    texts = [_texts(column, values) for column, values in parts]
    categories = sorted({text for each in texts for text in each.values()})
    codes = {text: code for code, text in enumerate(categories)}
    for (_, values), own in zip(parts, texts, strict=True):
        present = ~np.isnan(values)
        values[present] = [codes[own[value]] for value in values[present].tolist()]
    return Column(name, ColumnType.CATEGORY, tuple(categories), gaps)


def _texts(column: Column, values: NDArray[np.float64]) -> dict[float, str]:
    """Return the text that each of a column's values stands for."""
    distinct = np.unique(values[~np.isnan(values)]).tolist()
    if column.type in (ColumnType.CATEGORY, ColumnType.BOOLEAN):
        return dict(zip(distinct, map(str, column.cells(distinct)), strict=True))
    return {value: number_text(value) for value in distinct}
