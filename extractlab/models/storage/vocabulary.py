"""Tells the categories that belong to a model from those that only the owner's data had."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from extractlab.models.formats.registry import MODEL_FORMATS
from extractlab.models.recognition import recognised
from extractlab.models.refusals import answers_all
from extractlab.models.victim import Victim
from extractlab.rows.spellings import Category
from extractlab.rows.tables import Table

_TRIED_ROWS = 16  # on which each category is tried, beside the rows that have it
_MOST_TRIED = 2**18  # rows for one column


def own_table(victim: Victim, table: Table, files: Collection[bytes], rows: Tensor | None) -> Table:
    """The victim's `table`, without the categories that only the data had.

    `files` are the victim as it is stored, and `rows`, (n, d), are some of the data. Where the model does not
    list a column's categories, its own are those that its files spell out and that it tells from an
    unknown one. The files alone would admit any part of a longer text.
    """
    columns, x = list(table.columns), table.usual() if rows is None else rows.double()
    for place, column in enumerate(columns):
        if column.listed:
            columns[place] = column.with_categories(column.categories[: column.listed])
        elif column.categories and not _reads_positions(victim, table, place, x):
            spelt = list(column.categories)
            if MODEL_FORMATS.named(victim.format).spells_categories:
                spelt = [c for c in spelt if isinstance(c, str) and any(c.encode() in file for file in files)]
            columns[place] = column.with_categories(_known(victim, table, place, spelt, x))
    return replace(table, columns=tuple(columns))


def _known(victim: Victim, table: Table, place: int, values: Sequence[Category], x: Tensor) -> list[Category]:
    """Those of a column's `values` that the model answers differently from a made-up one, in some row."""
    if not values:
        return []
    codes, few = table.columns[place].codes(values), x[: min(_TRIED_ROWS, 1 + _MOST_TRIED // len(values))]
    tried = few.repeat(len(values), 1)
    tried[:, place] = codes.repeat_interleave(len(few))
    tried = torch.cat([tried, x[torch.isin(x[:, place], codes)]])
    told_apart = torch.isin(codes, tried[recognised(victim, table, place, tried), place])
    return [value for value, is_told in zip(values, told_apart.tolist(), strict=True) if is_told]


def _reads_positions(victim: Victim, table: Table, place: int, x: Tensor) -> bool:
    """Whether the model reads a column's categories by their order, and so needs the whole list.

    That is so for a booster that did not record the categories of its training, and for ordered categories.
    """
    column = table.columns[place]
    other = table.with_column(place, replace(column, categories=column.categories[::-1]))
    logits, same_rows = victim.with_table(other).logits, other.recoded(x, table)
    return column.ordered or not (
        answers_all(logits, same_rows) and torch.allclose(logits(same_rows), victim.logits(x))
    )
