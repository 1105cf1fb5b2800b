"""Finds out which categories a model knows where it lists none, by comparing them with a made-up one."""

import torch
from torch import Tensor

from extractlab.models.refusals import answers_all
from extractlab.models.victim import Victim
from extractlab.rows.tables import Table

_MADE_UP_TEXT, _MADE_UP_NUMBER = "a category that no model knows", 987_654_321


def recognised(victim: Victim, table: Table, place: int, x: Tensor) -> Tensor:
    """Which rows of `x`, (n, d), get another answer with a made-up value in that column: (n,) bool.

    A model that refuses the made-up value knows every value that it answers.
    """
    column, unknown = table.columns[place], x.clone()
    if column.is_category:
        made_up = _MADE_UP_NUMBER if column.kinds and str not in column.kinds else _MADE_UP_TEXT
        table = table.with_column(place, column.with_categories((*column.categories, made_up)))
    unknown[:, place] = len(column.categories) if column.is_category else _MADE_UP_NUMBER
    logits = victim.with_table(table).logits
    if not answers_all(logits, unknown):
        return torch.ones(len(x), dtype=torch.bool)
    return ~torch.isclose(logits(x), logits(unknown)).all(dim=1)
