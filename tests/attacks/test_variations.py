"""The new rows that an attacker asks about past its own."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from extractlab.attacks.interface import Knowledge
from extractlab.attacks.planning import AttackerHas
from extractlab.attacks.variations import with_more_rows
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.rows.columns import Column, ColumnType
from extractlab.rows.pictures import Image, Pictures
from extractlab.rows.tables import Table
from extractlab.seeds import generator

SCHEMA = Table(
    (
        Column("amount", gaps=True),
        Column("age", ColumnType.INTEGER),
        Column("shop", ColumnType.CATEGORY, tuple("abcde")),
    )
)


def table(seed):
    x = torch.rand(50, 3, generator=generator(seed, "rows"), dtype=torch.float64)
    x[:, 1], x[:, 2], x[::7, 0] = (18 + 60 * x[:, 1]).round(), 4 * x[:, 2].round(), torch.nan
    return Knowledge.of_rows(x, 2, student=Blueprint(inputs=SCHEMA))


@given(st.integers(0, 99), st.integers(51, 600), st.sampled_from(AttackerHas))
def test_its_own_rows_come_first_and_fewer_new_ones_are_the_first_of_more(seed, total, has):
    knowledge = table(seed)
    fewer, more = (with_more_rows(knowledge, has, each).rows.nan_to_num() for each in (total, 700))
    assert torch.equal(fewer[:50], knowledge.rows.nan_to_num())
    assert torch.equal(fewer, more[:total])


@given(st.integers(0, 99))
def test_new_rows_of_a_table_hold_only_what_its_columns_allow(seed):
    knowledge = table(seed)
    own, new = with_more_rows(knowledge, AttackerHas.DATA, 550).rows.split([50, 500])
    assert set(new[:, 2].tolist()) == {0, 4}
    assert torch.equal(new[:, 1], new[:, 1].round().clamp(own[:, 1].min(), own[:, 1].max()))
    assert 0 < new[:, 0].isnan().sum() < 150
    assert len(new.nan_to_num().unique(dim=0)) > 450


def test_new_pictures_keep_their_type_and_repeat_none():
    x = torch.randint(256, (20, 3 * 16 * 16), generator=generator(0, "pictures"), dtype=torch.uint8)
    knowledge = Knowledge.of_rows(x, 2, student=Blueprint("cnn", Pictures(Image(3, 16, 16))))
    rows = with_more_rows(knowledge, AttackerHas.DATA, 100).rows
    assert (rows.dtype, len(rows.unique(dim=0))) == (torch.uint8, 100)
