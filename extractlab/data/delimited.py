"""CSV and its kin. The csv module reads them, since it alone knows the line that each cell came from."""

import math
from array import array
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractlab.data.columns import Problems, assign
from extractlab.data.contents import Contents, Part
from extractlab.data.notation import COMMA, POINT, Notation, Record, find_notation, is_number
from extractlab.data.sheet import SAMPLE, Sheet, clean, could_be_index, open_sheet
from extractlab.errors import InputError

_SPREADSHEET_ERRORS = frozenset({"#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"})
_MISSING = _SPREADSHEET_ERRORS | {"", "?", "n/a", "nan", "null", "<na>"}
_MISSING_NUMBER = _MISSING | {"na", "none", "-", "."}  # among text labels, these could name a class


def read_delimited(path: Path, target: str | None, labelled: bool) -> Contents:
    sheet = open_sheet(path, target)
    if not (top := list(islice(sheet.records(), SAMPLE))):
        raise InputError(f"{path} has a header but no rows. Give one row for each example.")
    source = sheet.source if sheet.named else f"{sheet.source} (no header, so columns count from 1)"
    roles = assign(sheet.names, target, labelled, source, lambda k: could_be_index(top, k))
    label = roles.target if labelled else None
    titles = [name or f"{k + 1} (no name)" for k, name in enumerate(sheet.names)]
    numbers = _Numbers(sheet, roles.features, titles)
    width, problems = len(titles), numbers.problems
    labels: dict[str, int] = {}
    codes, lines = array("q"), array("q")
    for record in sheet.records():
        cells = record.cells
        if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
            fix = "Remove lines that are not rows, and quote fields that hold the separator, as 1,5 can."
            problems.add(f"a row has {len(cells)} fields instead of {width}", fix, record.line)
            continue
        if numbers.add(record) and label is not None:
            codes.append(labels.setdefault(cells[label], len(labels)))
            lines.append(record.line)
    y = None
    if label is not None:
        y = _labels(list(labels), np.asarray(codes), np.asarray(lines), titles[label], numbers)
    problems.refuse(source)
    names = tuple(sheet.names[k] for k in roles.features)
    x = np.frombuffer(numbers.values).reshape(-1, len(names))
    # Numbers for names, as pandas gives to nameless columns, say nothing of the features.
    named = sheet.named and names != tuple(map(str, range(len(names))))
    return Contents((Part(x, y),), None, names if named else None, sheet.notes + roles.notes + numbers.notes)


class _Numbers:
    """The features of the rows so far, and what was wrong with them."""

    def __init__(self, sheet: Sheet, columns: list[int], titles: list[str]) -> None:
        self.columns, self.titles = columns, titles
        self.values, self.problems = array("d"), Problems("line")
        whole = (record for record in sheet.records() if len(record.cells) > columns[-1])
        features = (Record(record.line, [record.cells[k] for k in columns]) for record in whole)
        self.notation: Notation = find_notation(features, sheet.separator, sheet.source)
        self.notes: tuple[str, ...] = (
            ("Commas were read as decimal marks.",) if self.notation is COMMA else ()
        )
        self._grouping_noted = False

    def add(self, record: Record) -> bool:
        """False if it is no row of the table."""
        cells = [record.cells[k] for k in self.columns]
        if (values := self.notation.read_plain(cells)) is None:
            if len(cells) > 2 and any(map(str.strip, cells)) and not any(map(is_number, cells)):
                fix = "Remove units, repeated headers and remarks. Features must be numbers."
                self.problems.add("a row has no number at all", fix, record.line, cells[0])
                return False
            values = [self._read(record.cells[k].strip(), self.titles[k], record.line) for k in self.columns]
        self.values.fromlist(values)
        return True

    def _read(self, cell: str, column: str, line: int) -> float:
        value = self.notation.read(cell)
        if cell.lower() in _MISSING_NUMBER or (value is not None and math.isnan(value)):
            self.problems.missing(column, line, cell)
        elif value is None and is_number(cell):
            fix = f"Write every number with the same decimal mark: the first has {self.notation.decimal!r}."
            self.problems.add(f"column {column} has another decimal mark", fix, line, cell)
        elif value is None:
            self.problems.text(column, line, cell)
        elif math.isinf(value):
            self.problems.infinite(column, line)
        elif self.notation.thousands in cell and not self._grouping_noted:
            self._grouping_noted = True
            self.notes += (f"Thousands are set apart: {cell} on line {line} was read as {value:.15g}.",)
        return 0.0 if value is None else value


def _labels(
    cells: list[str], codes: NDArray[np.int64], lines: NDArray[np.int64], column: str, numbers: _Numbers
) -> NDArray[Any]:
    """One for each row. `cells` are the distinct spellings, and `codes` say which each row has."""
    texts = [clean(cell) for cell in cells]
    # The features may be whole numbers, which say nothing of the decimal mark.
    values = [_either(text, numbers.notation) for text in texts]
    numeric = all(v is not None or t.lower() in _MISSING_NUMBER for t, v in zip(texts, values, strict=True))
    missing = np.array([text.lower() in (_MISSING_NUMBER if numeric else _MISSING) for text in texts], bool)
    for row in np.flatnonzero(missing[codes]):
        numbers.problems.missing(column, lines[row], texts[codes[row]])
    if all(text.lower() in ("true", "false") for text in texts):
        return np.array(values, bool)[codes]
    if not numeric:
        return np.array(texts, object)[codes]
    y = np.array(values, np.float64)[codes]
    for row in np.flatnonzero(np.isfinite(y) & (y != np.round(y))):
        numbers.problems.fraction(column, lines[row], texts[codes[row]])
    return y


def _either(text: str, notation: Notation) -> float | None:
    return next((v for each in (notation, COMMA, POINT) if (v := each.read(text)) is not None), None)
