"""Turns a table's cells into numbers, column by column and a block of rows at a time.

Nothing here refuses a gap or a text: only the model can say whether it takes them.
"""

import unicodedata
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from extractlab.data.formats.columns import SPREADSHEET_ERRORS, TableProblems
from extractlab.data.formats.notation import POINT, Notation, is_number
from extractlab.models.schema import Column, ColumnType

MISSING = SPREADSHEET_ERRORS | {"", "?", "n/a", "nan", "null", "<na>"}
MISSING_NUMBER = MISSING | {"na", "none", "-", "."}  # among texts, these could name a class or a category
_TRUTH = ("true", "false")
_MOST_SORTED = 2**16  # categories. More are ids, whose order means nothing
_FIRST = 8  # cells, which show most columns of text for what they are


def clean(cell: str) -> str:
    """Strip a cell, and join accents to their letters, which macOS stores apart."""
    return unicodedata.normalize("NFC", cell.strip().strip("\0"))


def is_text(cell: str) -> bool:
    """Whether it is neither a number nor a mark for a gap."""
    return not is_number(cell) and cell.strip().lower() not in MISSING_NUMBER


def number_text(value: float) -> str:
    return str(int(value)) if value.is_integer() else repr(value)


@dataclass
class CellParser:
    """Reads one column: as numbers while it can, and as categories once a cell is text."""

    title: str
    problems: TableProblems
    notation: Notation = POINT
    typed: bool = False  # from a DataFrame or Parquet, where only a null is a gap and spaces count
    type: ColumnType | None = None  # None until it has a value
    gaps: bool = False
    grouped: str = ""  # a note on the first number whose thousands are set apart
    _blocks: list[pa.DictionaryArray] = field(default_factory=list)  # from the first text on
    _numbers: int = 0  # rows before those

    def add(self, cells: pa.Array, places: NDArray[np.int64], out: NDArray[np.float64]) -> None:
        """Read a block of strings, or a dictionary of them. Numbers go to `out`."""
        if not self._blocks and (values := self._plain(cells)) is not None:
            self.add_numbers(values, places, out)
            return
        encoded = cells if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
        distinct = encoded.dictionary
        if self._blocks or any(any(map(is_text, each.to_pylist())) for each in (distinct[:_FIRST], distinct)):
            self._blocks.append(encoded)
        else:
            self._read_numbers(encoded, places, out)

    def add_numbers(
        self,
        values: NDArray[np.float64],
        places: NDArray[np.int64],
        out: NDArray[np.float64],
        kind: ColumnType | None = None,
    ) -> None:
        """Take a block of numbers, with NaN for a gap. Their values show their `kind`, unless it is given."""
        out[:] = values
        self._numbers += len(values)
        if not (finite := np.isfinite(values)).all():
            self.gaps |= bool(np.isnan(values).any())
            for place in places[np.isinf(values)]:
                self.problems.infinite(self.title, place)
        if finite.any() and self.type is not ColumnType.NUMBER:
            if kind is None:  # pandas holds whole numbers with gaps as floats
                first = values[:_FIRST][finite[:_FIRST]]
                whole = (first == first.round()).all() and (values == values.round()).all(where=finite)
                kind = ColumnType.INTEGER if whole else ColumnType.NUMBER
            self.type = min(kind, self.type or kind, key=list(ColumnType).index)  # the more general

    def column(self, name: str, values: NDArray[np.float64]) -> Column:
        """What the column holds, once all its cells are read. Categories are numbered into `values`."""
        if not self._blocks:
            return Column(name, self.type or ColumnType.NUMBER, gaps=self.gaps)
        earlier = pa.array(values[: self._numbers], from_pandas=True).dictionary_encode()
        spelt = pa.array(map(number_text, earlier.dictionary.to_pylist()), pa.string())
        blocks = [pa.DictionaryArray.from_arrays(earlier.indices, spelt), *self._blocks]
        cells = pa.concat_arrays([block.dictionary.cast(pa.large_string()) for block in blocks])
        if not self.typed:
            cells = pc.utf8_trim(pc.utf8_trim_whitespace(cells), "\0")
            if not pc.all(pc.string_is_ascii(cells)).as_py():  # up to version 25, Arrow's own NFC decomposes
                cells = pa.array(
                    [unicodedata.normalize("NFC", each) for each in cells.to_pylist()], cells.type
                )
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
        encoded = cells.dictionary_encode()
        categories, codes = encoded.dictionary, encoded.indices
        if len(categories) <= _MOST_SORTED:
            categories, codes = categories.sort(), pc.subtract(pc.rank(categories), 1).take(codes)
        codes, starts = codes.cast(pa.float64()), np.cumsum([0, *(len(block.dictionary) for block in blocks)])
        found = pa.concat_arrays(
            [codes[start:].take(block.indices) for start, block in zip(starts, blocks, strict=False)]
        )
        values[:] = found.to_numpy(zero_copy_only=False)
        self._blocks.clear()
        return Column(
            name,
            ColumnType.CATEGORY,
            tuple(categories.to_numpy(zero_copy_only=False)),
            bool(found.null_count),
        )

    def _plain(self, cells: pa.Array) -> NDArray[np.float64] | None:
        """A block of ordinary numbers, read many times faster than `Notation` would. Otherwise None."""
        if pa.types.is_dictionary(cells.type) or self.type is ColumnType.BOOLEAN:
            return None
        if self.notation is not POINT:
            if pc.any(pc.match_substring(cells, self.notation.thousands)).as_py():
                return None
            cells = pc.replace_substring(cells, self.notation.decimal, ".")
        try:
            cells[:_FIRST].cast(pa.float64())  # a failure takes as long as its block is
            return np.asarray(cells.cast(pa.float64()).to_numpy(zero_copy_only=False))
        except pa.ArrowInvalid:
            trimmed = pc.ascii_trim_whitespace(cells)
            spaced = self.notation is POINT and not trimmed.equals(cells)
            return self._plain(trimmed) if spaced else None

    def _read_numbers(
        self, cells: pa.DictionaryArray, places: NDArray[np.int64], out: NDArray[np.float64]
    ) -> None:
        """Read a block whose distinct cells are each a number or a mark for a gap."""
        texts = [*(each.strip() for each in cells.dictionary.to_pylist()), ""]
        codes = cells.indices.cast(pa.int64()).fill_null(len(texts) - 1).to_numpy()
        values = [self.notation.read(each) for each in texts]
        other_mark = np.array([v is None and is_number(t) for t, v in zip(texts, values, strict=True)])
        for row in np.flatnonzero(other_mark[codes]):
            fix = f"Write every number with the same decimal mark: the first has {self.notation.decimal!r}."
            what = f"column {self.title} has another decimal mark"
            self.problems.add(what, fix, places[row], texts[codes[row]])
        said = [(k, text) for k, text in enumerate(texts) if values[k] is not None]
        if not self.grouped and (found := [k for k, text in said if self.notation.thousands in text]):
            mark, line = self.notation.thousands, places[np.argmax(codes == found[0])]
            self.grouped = f"Thousands are set apart, first on line {line}: 1{mark}234 is read as 1234."
        truths = all(text.lower() in _TRUTH for _, text in said)
        self.add_numbers(
            np.array(values, np.float64)[codes], places, out, ColumnType.BOOLEAN if truths else None
        )
