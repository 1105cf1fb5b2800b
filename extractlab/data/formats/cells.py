"""Turns a table's cells into numbers, column by column and a block of rows at a time.

Nothing here refuses a gap or a text: only the model can say whether it takes them.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from extractlab.data.formats.columns import SPREADSHEET_ERRORS, Places, TableProblems
from extractlab.data.formats.contents import CellPlaces
from extractlab.data.formats.notation import POINT, Notation, is_number
from extractlab.models.schema import Column, ColumnType

MISSING = SPREADSHEET_ERRORS | {"", "?", "n/a", "nan", "null", "<na>"}
MISSING_NUMBER = MISSING | {"na", "none", "-", "."}  # among texts, these could name a class or a category
_TRUTH = ("true", "false")


def clean(cell: str) -> str:
    """Strip a cell, and join accents to their letters, which macOS stores apart."""
    return unicodedata.normalize("NFC", cell.strip().strip("\0"))


def number_type(values: NDArray[np.float64]) -> ColumnType:
    whole = (values == np.trunc(values)) | np.isnan(values)
    return ColumnType.INTEGER if whole.all() else ColumnType.NUMBER


def number_text(value: float) -> str:
    return str(int(value)) if value.is_integer() else repr(value)


@dataclass
class CellParser:
    """Reads one column of texts: as numbers while it can, and as categories once a cell is none."""

    title: str
    problems: TableProblems
    notation: Notation = POINT
    typed: bool = False  # from a DataFrame or Parquet, where only a null is a gap and spaces count
    type: ColumnType | None = None  # None until it has a value
    gaps: Places = field(default_factory=Places)
    text: Places = field(default_factory=Places)
    grouped: str = ""  # a note on the first number whose thousands are set apart
    _spellings: list[pa.Array] = field(default_factory=list)  # of categories: each block's distinct cells
    _counted: int = 0  # of those
    _numbers: int = 0  # rows that were read as numbers, before the first text

    def add(self, cells: pa.Array, places: NDArray[np.int64], out: NDArray[np.float64]) -> None:
        """Read a block of strings, or of their dictionary, into `out`. `places` are their lines or rows."""
        if self.type is not ColumnType.CATEGORY and (values := self._plain(cells)) is not None:
            self.keep_numbers(values, number_type(values), places, out)
            return
        encoded = cells if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
        distinct = encoded.dictionary.cast(pa.large_string())
        codes = encoded.indices.cast(pa.int64()).fill_null(len(distinct)).to_numpy()
        if self.type is not ColumnType.CATEGORY and self._read_numbers(
            distinct.to_pylist(), codes, places, out
        ):
            return
        out[:] = np.where(codes < len(distinct), codes + self._counted, np.nan)
        self._spellings.append(distinct)
        self._counted += len(distinct)

    def column(self, name: str, values: NDArray[np.float64], places: NDArray[np.int64]) -> Column:
        """What the column holds, once all its `values` are read. Categories are numbered in sorted order."""
        if self.type is not ColumnType.CATEGORY:
            return Column(name, self.type or ColumnType.NUMBER, gaps=bool(self.gaps.count))
        numbers, earlier = np.unique(values[: self._numbers], return_inverse=True)
        values[: self._numbers] = self._counted + earlier
        spelt = [None if each != each else number_text(each) for each in numbers.tolist()]
        cells = pa.concat_arrays([*self._spellings, pa.array([*spelt, None], pa.large_string())])
        if not self.typed:
            cells = pc.utf8_normalize(pc.utf8_trim(pc.utf8_trim_whitespace(cells), "\0"), "NFC")
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
        categories = cells.drop_null().unique().sort()
        numbered = pc.index_in(cells, categories).to_numpy(zero_copy_only=False)
        values[:] = found = numbered[np.nan_to_num(values, nan=-1).astype(np.int64)]
        self.gaps = Places()
        self.gaps.add(self.problems.unit, places[np.isnan(found)])
        return Column(name, ColumnType.CATEGORY, tuple(categories.to_pylist()), bool(self.gaps.count))

    @property
    def places(self) -> CellPlaces:
        return CellPlaces(str(self.gaps), str(self.text))

    def _plain(self, cells: pa.Array) -> NDArray[np.float64] | None:
        """A block of ordinary numbers, read many times faster than `Notation` would. Otherwise None."""
        if pa.types.is_dictionary(cells.type):
            return None
        if self.notation is not POINT:
            if pc.any(pc.match_substring(cells, self.notation.thousands)).as_py():
                return None
            cells = pc.replace_substring(cells, self.notation.decimal, ".")
        try:
            cells[:8].cast(pa.float64())  # a failure takes as long as its block is
            return np.asarray(cells.cast(pa.float64()).to_numpy(zero_copy_only=False))
        except pa.ArrowInvalid:
            trimmed = pc.ascii_trim_whitespace(cells)
            spaced = self.notation is POINT and not trimmed.equals(cells)
            return self._plain(trimmed) if spaced else None

    def _read_numbers(
        self, texts: Sequence[str], codes: NDArray[np.int64], places: NDArray[np.int64], out: NDArray[Any]
    ) -> bool:
        """Read a block as numbers, if each of its distinct `texts` is one or stands for a gap."""
        texts = [*((each or "").strip() for each in texts), ""]
        values = [self.notation.read(each) for each in texts]
        unread = [v is None and t.lower() not in MISSING_NUMBER for t, v in zip(texts, values, strict=True)]
        other_mark = np.array([odd and is_number(text) for odd, text in zip(unread, texts, strict=True)])
        if len(rows := np.flatnonzero((np.array(unread) & ~other_mark)[codes])):
            self.type = ColumnType.CATEGORY
            self.text.add(self.problems.unit, places[rows], (texts[code] for code in codes[rows]))
            return False
        for row in np.flatnonzero(other_mark[codes]):
            fix = f"Write every number with the same decimal mark: the first has {self.notation.decimal!r}."
            what = f"column {self.title} has another decimal mark"
            self.problems.add(what, fix, places[row], texts[codes[row]])
        said = [(k, text) for k, text in enumerate(texts) if values[k] is not None]
        if not self.grouped and (found := [k for k, text in said if self.notation.thousands in text]):
            code, line = found[0], places[np.argmax(codes == found[0])]
            self.grouped = (
                f"Thousands are set apart: {texts[code]} on line {line} was read as {values[code]:.15g}."
            )
        numbers = np.array(values, np.float64)
        truths = said and all(text.lower() in _TRUTH for _, text in said)
        kind = ColumnType.BOOLEAN if truths else number_type(numbers)
        self.keep_numbers(numbers[codes], kind, places, out, np.array(texts, object)[codes])
        return True

    def keep_numbers(
        self,
        values: NDArray[np.float64],
        kind: ColumnType,
        places: NDArray[np.int64],
        out: NDArray[np.float64],
        texts: NDArray[Any] | None = None,
    ) -> None:
        """Take a block of numbers, with NaN for a gap. `texts` are the cells as they were written."""
        out[:], gaps = values, np.isnan(values)
        self._numbers += len(values)
        self.gaps.add(self.problems.unit, places[gaps], None if texts is None else texts[gaps])
        for place in places[np.isinf(values)]:
            self.problems.infinite(self.title, place)
        if not gaps.all():
            self.type = min(kind, self.type or kind, key=list(ColumnType).index)  # the more general
