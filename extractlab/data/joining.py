"""Joins the rows of --data and of --test-data, so that both have the same classes."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractlab.data.formats.contents import Contents
from extractlab.data.names import listed
from extractlab.data.tables.sheet import Sheet
from extractlab.errors import InputError


def joined(rows: Contents, test: Contents) -> Contents:
    """Return the contents whose training part is `rows` and whose test part is `test`."""
    if len(rows.parts) > 1:
        raise InputError("--data has a test part of its own. Leave out --test-data.")
    if len(test.parts) > 1:
        raise InputError("--test-data has training and test rows. Give it as --data, or give only test rows.")
    first, second = rows.parts[0], test.parts[0]
    if isinstance(first.x, Sheet) != isinstance(second.x, Sheet):
        raise InputError("Only one of --data and --test-data is a table. Give both in the same form.")
    if rows.are_resized != test.are_resized:
        raise InputError("Only one of --data and --test-data is a folder. Give both in the same form.")
    x_name, y_name = (f"{name} of --test-data" for name in (second.x_name, second.y_name))
    second = replace(second, y=_labels_in_classes_of(rows, test), x_name=x_name, y_name=y_name)
    notes = tuple(dict.fromkeys((*rows.notes, *test.notes)))
    return Contents((first, second), rows.class_names or test.class_names, notes, rows.are_resized)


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
