"""New rows like an attacker's own, which it asks about once it has used those up."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from extractlab.attacks.interface import Knowledge
from extractlab.attacks.planning import AttackerHas
from extractlab.models.image import Image, augment
from extractlab.models.schema import ColumnType, Schema
from extractlab.seeds import generator
from extractlab.targets.random_inputs import random_inputs

BLOCK_ROWS = 256  # they are drawn this many at a time, so that fewer rows are the first of more
SWAPPED_SHARE = 0.25  # of a table's cells, which come from another row
MOST_BLEND = 0.5  # of the way to another row
MOST_SHIFT = 0.08  # of a picture's side


def with_more_rows(knowledge: Knowledge, has: AttackerHas, total: int) -> Knowledge:
    """The attacker with at least `total` rows: its own, then variations of them or more random inputs.

    The new rows depend on no attack and no seed, so an endpoint's answers to them are bought once.
    """
    rows, source = knowledge.rows, generator(0, f"more rows {has}")
    assert rows is not None
    draw: Callable[[], Tensor] = partial(
        random_inputs,
        BLOCK_ROWS,
        rows.shape[1],
        knowledge.examples,
        source,
        knowledge.bounds,
        knowledge.schema,
    )
    if has is AttackerHas.DATA and knowledge.student.image:
        draw = partial(_varied_pictures, rows, knowledge.student.image, source)
    elif has is AttackerHas.DATA:
        whole = (rows.double().frac().nan_to_num() == 0).all(dim=0)
        draw = partial(_varied_rows, rows, whole, knowledge.schema, source)
    more = (draw().to(rows.dtype) for _ in range(len(rows), total, BLOCK_ROWS))
    return replace(knowledge, rows=torch.cat([rows, *more])[: max(total, len(rows))], first_rows=len(rows))


def _varied_rows(rows: Tensor, whole: Tensor, schema: Schema | None, source: torch.Generator) -> Tensor:
    """Rows whose numbers move towards a second row's, and with some cells of a third.

    So every category and missing value is one that its column had, and no number leaves its column's range.
    The columns in `whole`, (d,) bool, keep to whole numbers.
    """
    first, second, third = (_picked(rows, source) for _ in range(3))
    x = _blended(first, second.where(~second.isnan(), first), source)
    x = x.round().where(whole, x)
    if schema:
        x = first.where(schema.are(ColumnType.CATEGORY, ColumnType.BOOLEAN), x)
    return third.where(torch.rand(x.shape, generator=source) < SWAPPED_SHARE, x)


def _varied_pictures(rows: Tensor, image: Image, source: torch.Generator) -> Tensor:
    """Blends of two pictures, each of which is moved a little."""
    shift = round(MOST_SHIFT * min(image.height, image.width))
    first, second = (augment(_picked(rows, source), image, shift, False, source) for _ in range(2))
    x = _blended(first, second, source)
    return x if rows.is_floating_point() else x.round()


def _picked(rows: Tensor, source: torch.Generator) -> Tensor:
    return rows[torch.randint(len(rows), (BLOCK_ROWS,), generator=source)].double()


def _blended(first: Tensor, second: Tensor, source: torch.Generator) -> Tensor:
    return first.lerp(second, MOST_BLEND * torch.rand(len(first), 1, generator=source, dtype=first.dtype))
