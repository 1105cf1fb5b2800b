"""Fits a table to what a model says of its columns, and names the cells that a model refuses."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median

import torch

from extractlab.data.dataset import Data, Dataset, Names
from extractlab.data.formats.cells import is_text, number_text
from extractlab.data.formats.columns import SHOWN, Places, refusal
from extractlab.data.formats.contents import Table
from extractlab.data.matching import category_codes, match_features, positions
from extractlab.errors import InputError
from extractlab.models.files import free_text_error
from extractlab.models.formats.interface import TableInput
from extractlab.models.schema import Category, Column, ColumnType, Schema

# Free text has this many words in a typical cell. Its different values are over a quarter of the rows, though
# never under the first of these two numbers, or else over the second.
_TEXT_WORDS, _FEWEST_TEXTS, _MOST_CATEGORIES = 4, 20, 500
_FILL = "Fill in missing values, or drop their rows."
_ENCODE = "Encode text as in the model's training, and remove the columns that the model does not take."


def match_table(data: Data, names: Names, takes: TableInput | None) -> Data:
    """The data with the model's columns, in its order, and with categories as the model spells them."""
    if takes and names and takes.unused and data.rows.feature_names and not _all_plain(data.rows, names):
        used = [k for k in range(len(names)) if k not in takes.unused]
        lists = {place: takes.categories[k] for place, k in enumerate(used) if k in takes.categories}
        names, takes = tuple(names[k] for k in used), replace(takes, categories=lists)
    data = match_features(data, names)
    rows = data.rows
    if (
        takes is None
        or rows.shape
        or not (rows.schema or takes.categories or takes.unplaced or (takes.always and names))
    ):
        return data
    if len(names or rows.x[0]) != rows.x.shape[1] or max(takes.categories, default=0) >= rows.x.shape[1]:
        return data  # the model will say that it takes another number of columns
    table = rows.table or _of_numbers(rows)
    columns, xs, notes = list(table.schema.columns), [part.x.clone() for part in data.parts], []
    lists = dict(takes.categories)
    if takes.unplaced:
        places = [k for k, column in enumerate(columns) if column.is_category]
        lists |= dict(zip(places, takes.unplaced, strict=False))
    for k, column in enumerate(columns):
        columns[k] = column = replace(column, name=names[k]) if names else column
        if k in lists or column.is_category:
            known = lists.get(k, ())
            columns[k] = _recoded(column, known, [x[:, k] for x in xs], table.lines is not None)
            if known and (new := columns[k].categories[len(known) :]):
                notes.append(
                    f"The model does not list {len(new):,} of the categories in column {column.name}."
                )
    if texts := [column.name for column in columns if _is_free_text(column, sum(map(len, xs)))]:
        raise free_text_error(texts)
    table = replace(table, schema=Schema(tuple(columns)))
    first, *others = (replace(part, x=x, table=table) for part, x in zip(data.parts, xs, strict=True))
    return Data(first, others[0] if others else None, (*data.notes, *notes))


def _is_free_text(column: Column, rows: int) -> bool:
    """Whether a column holds many different phrases, of which the model lists none as a category."""
    texts = [each for each in column.categories if isinstance(each, str)]
    if column.listed or len(texts) <= max(_FEWEST_TEXTS, min(rows / 4, _MOST_CATEGORIES)):
        return False
    return median(len(each.split()) for each in texts) >= _TEXT_WORDS


def _all_plain(rows: Dataset, names: tuple[str, ...]) -> bool:
    """Whether the rows have all these columns, as plain numbers. A bundle's clients then send them all."""
    found = [k for k in positions(names, rows.feature_names or ()) if k is not None]
    return len(found) == len(names) and (rows.table is None or rows.table.schema.take(found).is_plain)


def _of_numbers(rows: Dataset) -> Table:
    names = rows.feature_names or tuple(map(str, range(rows.x.shape[1])))
    return Table(Schema(tuple(map(Column, names))), rows.name)


def _recoded(
    column: Column, known: Sequence[Category], parts: Sequence[torch.Tensor], from_text: bool
) -> Column:
    """The column with the `known` categories first. Its values in each of the `parts`, (n,), are changed."""
    present = torch.cat(list(parts)).unique()
    present = present[~present.isnan()]
    own: list[Category] = [column.categories[int(k)] for k in present] if column.is_category else []
    if not column.is_category:
        as_text = any(isinstance(each, str) for each in known)
        whole = bool((present == present.round()).all()) and not any(
            isinstance(each, float) for each in known
        )
        own = [number_text(v) if as_text else int(v) if whole else v for v in present.tolist()]
    codes, categories = category_codes(own, positions(list(map(str, own)), known), known, from_text)
    new = torch.tensor([*codes, torch.nan], dtype=torch.float64)
    for values in parts:
        places = torch.searchsorted(present, values.nan_to_num(nan=torch.inf).contiguous())
        values.copy_(new[places])
    gaps = any(bool(values.isnan().any()) for values in parts)
    return Column(column.name, ColumnType.CATEGORY, categories, gaps, listed=len(known))


def require_numbers(data: Data, fix: str) -> None:
    """Refuse text and missing values in the rows."""
    if schema := data.rows.schema:
        gaps = [k for k, column in enumerate(schema.columns) if column.gaps]
        raise cell_error(
            data, gaps, [k for k, column in enumerate(schema.columns) if column.is_category], (), fix
        )


def cell_error(
    data: Data,
    gaps: Iterable[int],
    texts: Iterable[int],
    categories: Iterable[tuple[int, int]],
    fix: str | None = None,
) -> InputError:
    """The refusal of the gaps and the text in those columns, and of those columns' categories, by index."""
    table, problems, fixes = data.rows.table, [], dict[str, None]()
    assert table is not None
    if table.of_arrays and (gaps := list(gaps)):
        row, place = torch.cat([part.x[:, gaps] for part in data.parts]).isnan().nonzero()[0].tolist()
        return InputError(
            f"{table.source} holds NaN, first at row {row}, column {gaps[place]} (counted from 0). "
            f"{fix or f'The model refuses it. {_FILL}'}"
        )

    def add(place: int, what: str, codes: Sequence[int] | None, mend: str) -> None:
        """`codes` are those of the column's refused categories. None stands for its gaps."""
        column, values = table.schema.columns[place], torch.cat([part.x[:, place] for part in data.parts])
        rows = (
            (values.isnan() if codes is None else torch.isin(values, torch.tensor(codes)))
            .nonzero()[:, 0]
            .numpy()
        )
        unit, places = ("row", rows) if table.lines is None else ("line", table.lines[rows])
        (found := Places()).add(unit, places, column.cells(values[rows[:SHOWN]].tolist()))
        problems.append(f"column {column.name} has {what} at {found}")
        fixes[mend] = None

    def words(place: int) -> list[int]:
        return [k for k, each in enumerate(table.schema.columns[place].categories) if is_text(str(each))]

    for k in gaps:
        add(k, "a missing value", None, _FILL)
    for k in texts:
        add(k, "text instead of a number", words(k), _ENCODE)
    for k, code in categories:
        # Where most of a column's categories are numbers, the others are slips.
        if code in (odd := words(k)) and 2 * len(odd) < len(table.schema.columns[k].categories):
            add(k, "text instead of a number", odd, _ENCODE)
        else:
            add(
                k,
                "an unknown category",
                [code],
                "Spell categories as in the model's training, or drop their rows.",
            )
    return refusal(table.source, problems, [fix] if fix else ["The model refuses these.", *fixes])
