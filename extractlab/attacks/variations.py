"""New rows like an attacker's own, which it asks about once it has used those up."""

from dataclasses import replace
from itertools import repeat

import torch

from extractlab.attacks.interface import Knowledge
from extractlab.attacks.planning import AttackerHas
from extractlab.seeds import generator

BLOCK_ROWS = 256  # they are drawn this many at a time, so that fewer rows are the first of more


def with_more_rows(knowledge: Knowledge, has: AttackerHas, total: int) -> Knowledge:
    """The attacker with at least `total` rows: its own, then variations of them or more random inputs.

    The new rows depend on no attack and no seed, so an endpoint's answers to them are bought once.
    """
    rows, source = knowledge.rows, generator(0, f"more rows {has}")
    assert rows is not None
    blocks = (knowledge.sample(BLOCK_ROWS, source) for _ in repeat(None))
    more = knowledge.inputs.vary(rows, BLOCK_ROWS, source) if has is AttackerHas.DATA else blocks
    new = (next(more).to(rows.dtype) for _ in range(len(rows), total, BLOCK_ROWS))
    return replace(knowledge, rows=torch.cat([rows, *new])[: max(total, len(rows))], first_rows=len(rows))
