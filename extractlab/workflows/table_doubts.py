"""What a table's file or a model's cannot record, though the model's answers depend on it."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from extractlab.data.dataset import Data, Dataset
from extractlab.data.names import listed
from extractlab.errors import InputError
from extractlab.models.refusals import answers_all
from extractlab.models.victim import Victim
from extractlab.rows import dates
from extractlab.rows.columns import ColumnType
from extractlab.rows.tables import Table

TRIED_ROWS = 1000
# Numbers that stand for a missing value by custom. Each counts only as the lowest or highest of its column.
MARKERS = (-99, -999, -9999, -99999, -999999, 999, 9999, 99999, 999999)
MARKER_SHARE = 0.002  # of the rows


def refuse_untyped(victim: Victim, table: Table, data: Data) -> None:
    """Refuse a text file or a workbook if the model needs something that only a typed file can show."""
    x, name = data.rows.x[:TRIED_ROWS], data.rows.name
    for place, column in enumerate(table.columns):
        if column.gaps and "" in column.categories[: column.listed]:
            missing, empty = x.clone(), x.clone()
            missing[:, place], empty[:, place] = torch.nan, column.categories.index("")
            if not torch.allclose(victim.logits(missing), victim.logits(empty)):
                raise InputError(
                    f"The model knows the empty text as a category of {column.name}, and {name} cannot show "
                    "whether an empty cell is that or a missing value. Save it as Parquet."
                )
        if column.type is ColumnType.DATE and not dates.are_days(column.dtype):
            dtype = dates.in_another_unit(column.dtype)
            other = victim.with_table(table.with_column(place, replace(column, dtype=dtype))).logits
            if answers_all(other, x) and not torch.allclose(other(x), victim.logits(x)):
                raise InputError(
                    f"The model reads the dates in {column.name} as counts of some unit of time, and {name} "
                    "cannot show which. Save it as Parquet, with the type that the model was trained on."
                )


def marker_notes(rows: Dataset) -> Iterator[str]:
    for marker, names in common_markers(rows).items():
        yield (
            f"The number {marker} is common in {listed(names)}. An XGBoost booster does not record whether "
            f"it was trained with missing={marker}. If so, make those cells empty, or give the XGBClassifier."
        )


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
