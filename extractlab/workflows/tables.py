"""Fits a model and a table to each other, where the model does not describe all its columns.

Its answers then have to show how it wants them: whether a text is a date, or 1 the same as 1.0.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from extractlab.data.dataset import Data, Dataset
from extractlab.data.loading import ReadData
from extractlab.data.names import listed
from extractlab.errors import InputError
from extractlab.models.adapter import Adapter
from extractlab.models.loading import ReadModel
from extractlab.models.options import ModelOptions
from extractlab.models.recognition import recognised
from extractlab.models.refusals import answers_all
from extractlab.models.victim import Victim
from extractlab.rows.columns import Column
from extractlab.rows.descriptions import NUMBER, CellReading, TableInput
from extractlab.rows.spellings import clean, marks_missing, number_in
from extractlab.rows.tables import Table
from extractlab.workflows.models import fit_model

TRIED_ROWS = 1000
# Numbers that stand for a missing value by custom. Each counts only as the lowest or highest of its column.
MARKERS = (-99, -999, -9999, -99999, -999999, 999, 9999, 99999, 999999)
MARKER_SHARE = 0.002  # of the rows


def fit_together(model: ReadModel, options: ModelOptions, read: ReadData, data: Data) -> tuple[Victim, Data]:
    """The victim, and the data as it takes that. `data` is the usual reading of what was `read`."""
    if not isinstance(data.rows.inputs, Table):
        return fit_model(model, options, data), data
    takes = model.takes
    victim, data = _first_accepted(model, options, read, data)
    if isinstance(victim.network, Adapter) and victim.network.table:
        _refuse_empty_categories(victim, data)
        if (respelt := _as_recognised(victim, takes, read, data)) is not data:
            victim, data = fit_model(model, options, respelt), respelt
        if (typed := _with_types_kept(victim, data)) is not data:
            victim, data = fit_model(model, options, typed), typed
    notes = (
        f"The number {marker} is common in {listed(names)}. An XGBoost booster does not record whether it "
        f"was trained with missing={marker}. If so, make those cells empty, or give the XGBClassifier itself."
        for marker, names in (common_markers(data.rows) if takes.forgets_marker else {}).items()
    )
    return victim, replace(data, notes=(*data.notes, *notes))


def _first_accepted(
    model: ReadModel, options: ModelOptions, read: ReadData, data: Data
) -> tuple[Victim, Data]:
    try:
        return fit_model(model, options, data), data
    except InputError:
        tried = [_table(data)]
        for other in _other_readings(model.takes, read, data):
            if _table(other) not in tried:
                tried.append(_table(other))
                with suppress(InputError):
                    return fit_model(model, options, other), other
        raise


def _other_readings(takes: TableInput, read: ReadData, data: Data) -> Iterator[Data]:
    table = _table(data)
    if not any(column.is_category and not column.listed for column in table.columns):
        return
    for described in (
        takes.read_as(CellReading.DATES),
        takes.read_as(CellReading.TIDY),
        replace(takes, others=NUMBER),
    ):
        with suppress(InputError):
            yield read.fit(described)
    # A booster behind the user's own code takes text only in pandas' category type.
    columns = (replace(each, dtype="category") if each.dtype == "str" else each for each in table.columns)
    yield _with_table(data, replace(table, columns=tuple(columns)))


def _refuse_empty_categories(victim: Victim, data: Data) -> None:
    """A text file has an empty cell both for a missing value and for the category that is an empty text."""
    for place, column in enumerate(_table(data).columns):
        if column.gaps and "" in column.categories[: column.listed] and _is_from_text(data):
            x = data.rows.x[:TRIED_ROWS]
            missing, empty = x.clone(), x.clone()
            missing[:, place], empty[:, place] = torch.nan, column.categories.index("")
            if not torch.allclose(victim.logits(missing), victim.logits(empty)):
                raise InputError(
                    f"The model knows the empty text as a category of {column.name}, and {data.rows.name} "
                    "cannot show whether an empty cell is that or a missing value. Save it as Parquet."
                )


def _as_recognised(victim: Victim, takes: TableInput, read: ReadData, data: Data) -> Data:
    """The data with each column in another spelling if the model knows only that, as 1234 for "01234"."""
    doubtful = [k for k, column in enumerate(_table(data).columns) if _has_other_spellings(column, read)]
    for reading in (CellReading.TIDY, CellReading.VERBATIM) if doubtful and _is_from_text(data) else ():
        with suppress(InputError):
            other = read.fit(takes.read_as(reading))
            for place in doubtful if _table(other).titles == _table(data).titles else ():
                changed = _with_column_of(other, place, data)
                if _is_better_known(victim, changed, data, place):
                    name = _table(data).titles[place]
                    note = (
                        f"The column {name} was respelt, since the model does not know the file's spelling."
                    )
                    data = replace(changed, notes=(*data.notes, note))
    return data


def _has_other_spellings(column: Column, read: ReadData) -> bool:
    texts = [each for each in column.categories[:TRIED_ROWS] if isinstance(each, str)]
    if column.listed or not texts:
        return False
    is_untidy = any(marks_missing(each) or clean(each) != each for each in texts)
    return is_untidy or read.is_spaced or all(number_in(each) is not None for each in texts)


def _is_better_known(victim: Victim, new: Data, old: Data, place: int) -> bool:
    """Whether the model knows some of the cells that differ in the `new` spelling, and none in the `old`."""
    xs, tables = ([each.rows.x[:TRIED_ROWS] for each in (new, old)], [_table(each) for each in (new, old)])
    first, second = (
        table.columns[place].cells(x[:, place].numpy()) for table, x in zip(tables, xs, strict=True)
    )
    differ = torch.tensor(
        [str(one) != str(other) or type(one) is bool for one, other in zip(first, second, strict=True)]
    )
    merges = len(set(first)) < len(set(second))  # as for 01 and 1, of which a model may have learnt only one
    if merges or not differ.any() or not answers_all(victim.with_table(tables[0]).logits, xs[0]):
        return False
    now, before = (recognised(victim, t, place, x[differ]).any() for t, x in zip(tables, xs, strict=True))
    return bool(now and not before)


def _with_types_kept(victim: Victim, data: Data) -> Data:
    """The data with its integers and booleans marked, if the model does not take them for real numbers."""
    table, x = _table(data), data.rows.x[:TRIED_ROWS]
    whole = {k for k, each in enumerate(table.columns) if not each.dtype.lower().startswith("float")}
    if not (table.is_continuous and whole and all(each.dtype for each in table.columns)):
        return data

    def changed(**fields: object) -> Table:
        columns = (replace(each, **fields) if k in whole else each for k, each in enumerate(table.columns))  # type: ignore[arg-type]
        return replace(table, columns=tuple(columns))

    loose, own = victim.with_table(changed(dtype="float64")).logits, victim.logits(x).softmax(dim=1)
    if answers_all(loose, x) and torch.allclose(loose(x).softmax(dim=1), own, rtol=0, atol=1e-6):
        return data
    return _with_table(data, changed(keeps_type=True))


def common_markers(rows: Dataset) -> dict[int, list[str]]:
    """The numbers in a table that look like markers for missing values, each with its columns."""
    if not isinstance(table := rows.inputs, Table):
        return {}
    x, found = rows.x[: 10 * TRIED_ROWS], {}
    low, high = x.nan_to_num(0).aminmax(dim=0)
    for marker in MARKERS:
        is_common = (x == marker).sum(dim=0) > max(1, MARKER_SHARE * len(x))
        places = (is_common & ((low if marker < 0 else high) == marker)).nonzero()[:, 0].tolist()
        found[marker] = [table.columns[k].name for k in places if table.columns[k].is_number]
    return {marker: names for marker, names in found.items() if names}


def _table(data: Data) -> Table:
    assert isinstance(data.rows.inputs, Table)
    return data.rows.inputs


def _is_from_text(data: Data) -> bool:
    return data.origin is not None and data.origin.lines is not None


def _with_table(data: Data, table: Table) -> Data:
    return data.changed(lambda part: replace(part, inputs=table))


def _with_column_of(other: Data, place: int, data: Data) -> Data:
    table = _table(data).with_column(place, _table(other).columns[place])
    is_taken = torch.arange(len(table.columns)) == place
    first, *rest = (
        replace(own, x=theirs.x.where(is_taken, own.x), inputs=table)
        for own, theirs in zip(data.parts, other.parts, strict=True)
    )
    return replace(data, rows=first, test=rest[0] if rest else None)
