"""A table as a reader found it, before any column is dropped or converted, and what is wrong in it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from extractlab.data.names import LISTED
from extractlab.errors import InputError
from extractlab.rows.columns import LARGEST_EXACT

SHOWN = 5  # places for each column and kind of problem
_Places: TypeAlias = Sequence[int] | NDArray[Any]


@dataclass(frozen=True)
class Text:
    """A column of text. A missing value is null."""

    cells: pa.ChunkedArray  # strings, or a dictionary of them
    untyped: bool  # it is from a text file, so its cells may stand for numbers, dates or missing values
    dtype: str = "str"  # in which pandas would hold it

    def __len__(self) -> int:
        return len(self.cells)

    def distinct(self) -> pa.DictionaryArray:
        """Its different cells, and which of them each row has."""
        coded = self.cells if pa.types.is_dictionary(self.cells.type) else self.cells.dictionary_encode()
        return coded.chunk(0) if coded.num_chunks == 1 else coded.combine_chunks()


Cells: TypeAlias = pd.Series | Text


def exact_series(numbers: pa.Array) -> pd.Series:
    """The numbers as pandas holds them. Integers with missing values stay integers if floats would round."""
    if pa.types.is_integer(numbers.type) and numbers.null_count:
        low, high = (each or 0 for each in pc.min_max(numbers).as_py().values())
        if max(-low, high) >= LARGEST_EXACT:
            return numbers.to_pandas(
                types_mapper={pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}.get
            )
    return numbers.to_pandas()


@dataclass(frozen=True)
class RowPlaces:
    """Where a table's rows stand, for a message that names some of them."""

    source: str
    lines: NDArray[np.int64] | None = field(default=None, compare=False)  # of each row in its file
    unit: str = "row"
    is_untyped: bool = False  # the types of some of its columns were inferred
    of_arrays: bool = False  # its columns have neither names nor types

    def places(self, rows: _Places) -> _Places:
        return rows if self.lines is None else self.lines[rows]


@dataclass
class Problems:
    """Collects all that is wrong with a table, for one message. Its size does not grow with the rows."""

    counts: dict[str, int] = field(default_factory=dict)
    shown: dict[str, list[str]] = field(default_factory=dict)
    fixes: dict[str, None] = field(default_factory=dict)

    def add(self, what: str, fix: str, places: _Places, values: Iterable[object] | None = None) -> None:
        """Note a problem at these lines or rows, if there are any. `values` are the cells there."""
        if not len(places):
            return
        self.fixes[fix], self.counts[what] = None, self.counts.get(what, 0) + len(places)
        shown = self.shown.setdefault(what, [])
        cells = repeat(None) if values is None else values
        for place, value in zip(places[: SHOWN - len(shown)], cells, strict=False):
            shown.append(f"{place}" + ("" if value is None or value == "" else f" ({str(value)[:40]!r})"))

    def error(self, origin: RowPlaces, *fixes: str) -> InputError:
        """The one error that lists them all. Any `fixes` take the place of their own."""
        lines = [
            f"- {what} at {', '.join(f'{origin.unit} {each}' for each in self.shown[what])}"
            + (f", … ({count:,} in all)" if count > SHOWN else "")
            for what, count in self.counts.items()
        ]
        more = [f"- and {len(lines) - LISTED:,} more"] if lines[LISTED:] else []
        return InputError(
            "\n".join([f"In {origin.source}:", *lines[:LISTED], *more, " ".join(fixes or self.fixes)])
        )


@dataclass(frozen=True)
class Sheet:
    """The columns of a file or a DataFrame."""

    origin: RowPlaces
    names: tuple[str, ...]
    column: Callable[[int], Cells]
    rows: int
    named: bool = True  # or else the names are only the columns' numbers
    has_labels: bool = True  # they may be among its columns, and so may an index
    separator: str = ""  # of a text file
    spaced: bool = False  # a space follows each separator
    # Columns of a text file that were read as real numbers at once. `column` reads such a one again, as text.
    numbers: Mapping[int, pa.ChunkedArray] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    problems: Problems = field(default_factory=Problems)  # that the reader has found

    def __len__(self) -> int:
        return self.rows

    def title(self, place: int) -> str:
        """What a message calls a column."""
        return self.names[place] or f"{place + 1} (no name)"

    def top(self, place: int, rows: int) -> list[Any]:
        """The first cells of a column, without the missing ones."""
        if place in self.numbers:
            return list(self.numbers[place][:rows].drop_null().to_pylist())
        if isinstance(cells := self.column(place), Text):
            return list(cells.cells[:rows].drop_null().to_pylist())
        return list(cells.iloc[:rows].dropna().tolist())
