"""Decides whether a column of text holds numbers, booleans or dates, and converts it if so.

Nothing here refuses text or a missing value: only the model can say whether it takes them.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from extractlab.data.tables.notation import (
    COMMA,
    POINT,
    TRUTH,
    Notation,
    is_text,
    may_be_grouped,
    without_marks,
)
from extractlab.data.tables.sheet import Cells, Problems, Sheet, Text, exact_series
from extractlab.errors import InputError
from extractlab.rows.columns import ColumnType
from extractlab.rows.descriptions import CellReading, ColumnInput
from extractlab.rows.spellings import number_in

_FIRST = 64  # cells, which show most columns for what they are
_FEW = 20  # different cells such as "1,2", which may as well be lists or codes


@dataclass
class CellReader:
    """Reads the columns of one sheet."""

    sheet: Sheet
    wanted: Mapping[int, ColumnInput]  # of each column that will be read, by its place in the sheet
    problems: Problems
    notes: dict[str, str] = field(default_factory=dict)  # one of each kind

    def read(self, place: int, wanted: ColumnInput) -> Cells:
        """A column with the type that the model wants, or else with the type that its cells suggest."""
        if place in self.sheet.numbers and not (wanted.wants_text or wanted.likely):
            return self.sheet.numbers[place].to_pandas()
        cells = self.sheet.column(place)
        if (
            wanted.likely
            and wanted.wants_text
            and self.sheet.origin.is_untyped
            and isinstance(cells, pd.Series)
        ):
            return _spelt(cells, wanted.likely)
        may_convert = wanted.reading is CellReading.TIDY and not wanted.categories
        if not isinstance(cells, Text) or (wanted.wants_text and not may_convert):
            return cells
        found = None
        if wanted.type is ColumnType.DATE or (cells.untyped and wanted.reading is CellReading.DATES):
            found = _dates(cells)
        if found is None and (cells.untyped or wanted.wants_numbers):
            is_tried = wanted.reading is CellReading.TIDY and not wanted.wants_numbers
            found = (self._tried_numbers if is_tried else self._numbers)(place, cells, wanted)
        return cells if found is None else found

    def _tried_numbers(self, place: int, text: Text, wanted: ColumnInput) -> pd.Series | None:
        """The same as `_numbers`, but a column that would be refused as numbers stays text."""
        with suppress(InputError):
            found = replace(self, problems=Problems())._numbers(place, text, wanted)
            return None if found is None or found.isin([np.inf, -np.inf]).any() else found
        return None

    def _numbers(self, place: int, text: Text, wanted: ColumnInput) -> pd.Series | None:
        first = [each for each in text.cells[:_FIRST].to_pylist() if each is not None]
        if any(map(is_text, first)):
            return None
        may_be_codes = not wanted.wants_numbers and wanted.reading is not CellReading.TIDY
        if may_be_codes and wanted.likely and not wanted.likely.isdisjoint(_lossy(text)):
            return None
        # Arrow reads ordinary numbers itself, many times faster. A column of 1.234 may have other readings.
        if not (any("." in each for each in first) and all(map(may_be_grouped, first))):
            with suppress(pa.ArrowInvalid):
                if not pa.types.is_dictionary(text.cells.type):
                    return _converted(text.cells, may_be_codes)
        coded = text.distinct()
        texts = without_marks(coded.dictionary)
        truth = pc.index_in(pc.utf8_lower(texts), pa.array(TRUTH, texts.type))
        if texts.null_count == truth.null_count < len(truth):
            return pc.equal(truth, 0).take(coded.indices).to_pandas().fillna(np.nan)
        texts = pc.coalesce(pa.array(TRUTH.values(), texts.type).take(truth), texts)
        if (notation := self._notation(place, texts, coded.indices, may_be_codes)) is None:
            return None
        if (numbers := _converted(notation.plain(texts), may_be_codes, coded.indices)) is not None:
            self._note(notation, texts, coded.indices)
        return numbers

    def _notation(self, place: int, texts: pa.Array, rows: pa.Array, may_be_codes: bool) -> Notation | None:
        """The notation of a column with these different `texts`, or None if they are not all numbers."""
        point, comma = POINT.reads_all(texts), COMMA.reads_all(texts)
        if point and comma:
            return self._by_other_columns(place, texts, rows) if _marked(texts).true_count else POINT
        if comma and may_be_codes and self.sheet.separator != ";" and not self._has_decimal_commas:
            return None  # pandas takes a quoted "1,2" for text too
        if point or comma:
            return POINT if point else COMMA
        if pc.all(pc.or_(POINT.reads(texts), COMMA.reads(texts))).as_py():
            # Each is a number, but some only with a decimal point and some only with a decimal comma.
            wrong = (self._where(pc.invert(each.reads(texts)), rows) for each in (POINT, COMMA))
            later = max(wrong, key=lambda found: found[0])
            self.problems.add(
                f"column {self.sheet.title(place)} has another decimal mark",
                "Write every number of a column with the same decimal mark.",
                self.sheet.origin.places(later),
                texts.take(rows.take(later)).to_pylist(),
            )
        return None

    def _by_other_columns(self, place: int, texts: pa.Array, rows: pa.Array) -> Notation:
        """The notation of a column such as 1.234 or 1,234, which does not show it by itself."""
        points, commas = self._columns_in(POINT) or self.sheet.numbers, self._columns_in(COMMA)
        is_semicolons, marked = self.sheet.separator == ";", _marked(texts)
        # Thousands points are absent from small numbers, while a fixed number of decimals is in every one.
        if not points and (self._has_decimal_commas or (commas and is_semicolons and marked.false_count)):
            return COMMA
        has_commas = pc.any(pc.match_substring(texts, ",")).as_py()
        if (points and not self._has_decimal_commas) or not (has_commas or is_semicolons):
            return POINT
        row = int(self._where(marked, rows)[0])
        origin = self.sheet.origin
        raise InputError(
            f"In {origin.source}, {origin.unit} {origin.places([row])[0]} has {texts[rows[row].as_py()]}, "
            "and nothing in the file shows whether that mark sets apart decimals or thousands. Save it with "
            "commas between fields, decimal points, and nothing between thousands."
        )

    @cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether the file surely has them. One column of a few cells such as "1,2" does not show that."""
        columns = self._columns_in(COMMA)
        return len(columns) > 1 or any(
            self.wanted[place].wants_numbers or len(self._shown[place][1]) > _FEW for place in columns
        )

    def _columns_in(self, notation: Notation) -> list[int]:
        return [place for place, (own, _) in self._shown.items() if own is notation]

    @cached_property
    def _shown(self) -> dict[int, tuple[Notation, pa.Array]]:
        """The notation and the different cells of each column that only one notation reads."""
        found = {}
        for place, wanted in self.wanted.items():
            if place in self.sheet.numbers:
                continue
            if (
                isinstance(cells := self.sheet.column(place), Text)
                and cells.untyped
                and not wanted.wants_text
            ):
                texts = without_marks(cells.distinct().dictionary)
                if len(readers := [each for each in (POINT, COMMA) if each.reads_all(texts)]) == 1:
                    found[place] = readers[0], texts
        return found

    def _note(self, notation: Notation, texts: pa.Array, rows: pa.Array) -> None:
        if notation is COMMA:
            self.notes["decimals"] = "Commas were read as decimal marks."
        if len(grouped := self._where(pc.match_substring(texts, notation.thousands), rows)):
            origin = self.sheet.origin
            self.notes.setdefault(
                "thousands",
                f"Thousands are set apart, first on {origin.unit} {origin.places(grouped)[0]}: "
                f"1{notation.thousands}234 is read as 1234.",
            )

    @staticmethod
    def _where(flags: pa.Array, rows: pa.Array) -> np.ndarray:
        """The rows whose cells are flagged, from a flag for each different cell."""
        return np.flatnonzero(flags.take(rows).fill_null(False))


def _marked(texts: pa.Array) -> pa.Array:
    return pc.match_substring_regex(texts, "[.,]")


def _lossy(text: Text) -> list[str]:
    """The cells whose spelling a number would not keep, such as 1.10."""
    texts = text.distinct().dictionary
    return list(texts.filter(pc.match_substring_regex(texts, r"^\+|[eE,]|\.\d*0$|\.$")).to_pylist())


def _spelt(cells: pd.Series, likely: frozenset[str]) -> Cells:
    """A workbook's numbers as the texts that are `likely`. It holds 1 and 1.0 as the same number."""
    if cells.dtype.kind not in "iuf":
        return cells
    spellings = {number_in(text): text for text in sorted(likely)}
    texts = [None if each != each else spellings.get(number_in(each), str(each)) for each in cells.tolist()]
    return Text(pa.chunked_array([texts], pa.string()), untyped=False)


def _converted(texts: pa.Array, may_be_codes: bool, rows: pa.Array | None = None) -> pd.Series | None:
    """Plain numbers in the type that pandas gives them. None for codes, which must keep their digits."""
    zeros = texts.filter(pc.starts_with(texts, "0"))
    if pc.any(pc.match_substring_regex(zeros, "^0[0-9xX]" if may_be_codes else "^0[xX]")).as_py():
        return None  # Arrow would read 0x1F as a number too
    for kind in (pa.int64(), pa.uint64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            texts[:_FIRST].cast(kind)  # a failure takes as long as its column is
            numbers = texts.cast(kind)
            break
    else:
        raise pa.ArrowInvalid("they are not all plain numbers")
    if kind == pa.float64() and may_be_codes and pc.all(pc.ascii_is_decimal(texts)).as_py():
        return None  # they are too long for any integer
    return exact_series(numbers if rows is None else numbers.take(rows))


def _dates(text: Text) -> pd.Series | None:
    """The cells as dates, if they are all in ISO 8601 and in one time zone. Other forms are ambiguous."""
    coded = text.distinct()
    texts = without_marks(coded.dictionary)
    if not pc.all(pc.match_substring_regex(texts, r"^\d{4}-\d\d-\d\d")).as_py():
        return None
    with suppress(ValueError):
        times = pd.to_datetime(texts.to_pandas(), format="ISO8601")
        if times.dtype.kind == "M":
            return pd.Series(times.array.take(coded.indices.fill_null(-1).to_numpy(), allow_fill=True))
    return None
