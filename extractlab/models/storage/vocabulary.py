"""Tells the categories that belong to a model from those that only the owner's data had."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from extractlab.models.refusals import answers_all
from extractlab.models.schema import Schema
from extractlab.models.victim import Victim

_MADE_UP = "a category that no model knows"
_TRIED_ROWS = 16  # on which each category is tried, beside the rows that have it


def own_schema(victim: Victim, files: Collection[bytes], rows: Tensor | None) -> Schema | None:
    """The victim's schema, without the categories that only the data had.

    `files` are the victim as it is stored, and `rows`, (n, d), are some of the data. Where the model does not
    list a column's categories, its own are those that its files spell out and that it tells from an
    unknown one. The files alone would admit any part of a longer text.
    """
    if (schema := victim.schema) is None:
        return None
    columns = list(schema.columns)
    for place, column in enumerate(columns):
        if column.listed:
            columns[place] = column.with_categories(column.categories[: column.listed])
        elif column.categories and not _reads_positions(victim, schema, place, rows):
            texts = (each for each in column.categories if isinstance(each, str))
            spelt = [each for each in texts if any(each.encode() in file for file in files)]
            columns[place] = column.with_categories(_recognised(victim, schema, place, spelt, rows))
    return Schema(tuple(columns))


def _recognised(
    victim: Victim, schema: Schema, place: int, texts: Sequence[str], rows: Tensor | None
) -> list[str]:
    """Those of a column's `texts` that the model answers differently from a made-up one, in some row."""
    if not texts:
        return []
    x, column = schema.usual() if rows is None else rows.double(), schema.columns[place]
    longer = column.with_categories((*column.categories, _MADE_UP))
    logits = victim.with_schema(
        Schema((*schema.columns[:place], longer, *schema.columns[place + 1 :]))
    ).logits
    codes = column.codes(texts)
    tried = x[:_TRIED_ROWS].repeat(len(texts), 1)
    tried[:, place] = codes.repeat_interleave(len(x[:_TRIED_ROWS]))
    known = torch.cat([tried, x[torch.isin(x[:, place], codes)]])
    unknown = known.clone()
    unknown[:, place] = len(column.categories)
    if not answers_all(logits, unknown):  # so the data, which it answers, has only categories that it knows
        return list(texts)
    differs = ~torch.isclose(logits(known), logits(unknown)).all(dim=1)
    told_apart = torch.isin(codes, known[differs, place])
    return [text for text, is_told in zip(texts, told_apart, strict=True) if is_told]


def _reads_positions(victim: Victim, schema: Schema, place: int, rows: Tensor | None) -> bool:
    """Whether the model knows a column's categories only by their order, and so needs the whole list.

    That is so for a booster that did not record the categories of its training.
    """
    x, column = schema.usual() if rows is None else rows.double(), schema.columns[place]
    backwards = replace(column, categories=column.categories[::-1])
    other = Schema((*schema.columns[:place], backwards, *schema.columns[place + 1 :]))
    logits, same_rows = victim.with_schema(other).logits, other.recoded(x, schema)
    return not (answers_all(logits, same_rows) and torch.allclose(logits(same_rows), victim.logits(x)))
