"""Reads CSV and its kin, finding the separator and the header by itself.

The csv module parses them, since it alone knows the line that each cell came from.
"""

import csv
import io
import math
import re
import unicodedata
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractlab.data.formats.columns import TableProblems, assign_roles, targets_among
from extractlab.data.formats.contents import MAX_TEXT_BYTES, Contents, Part, check_size
from extractlab.data.formats.notation import COMMA, POINT, Notation, TextRow, find_notation, is_number
from extractlab.errors import InputError
from extractlab.text import decode

_SPREADSHEET_ERRORS = frozenset({"#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"})
_MISSING = _SPREADSHEET_ERRORS | {"", "?", "n/a", "nan", "null", "<na>"}
_MISSING_NUMBER = _MISSING | {"na", "none", "-", "."}  # among text labels, these could name a class
_SEPARATORS = ",;\t| "
_TOP_ROWS = 100  # records at the top, in which the separator and the header are looked for
_CELLS = 50  # of each, that are looked at to tell numbers from text
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\s]*$', re.IGNORECASE)  # Excel's


def read_delimited(path: Path, target: str | None, labelled: bool) -> Contents:
    """Read a table of numbers and labels. One error lists all the cells that are wrong."""
    table = _open_table(path, target)
    if not (top := list(islice(table.records(), _TOP_ROWS))):
        raise InputError(f"{path} has a header but no rows. Give one row for each example.")
    source = table.source if table.named else f"{table.source} (no header, so columns count from 1)"
    roles = assign_roles(table.names, target, labelled, source, lambda k: _could_be_index(top, k))
    label = roles.target if labelled else None
    titles = [name or f"{k + 1} (no name)" for k, name in enumerate(table.names)]
    numbers = _FeatureParser(table, roles.features, titles)
    width, problems = len(titles), numbers.problems
    labels: dict[str, int] = {}
    codes, lines = array("q"), array("q")
    for record in table.records():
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
    names = tuple(table.names[k] for k in roles.features)
    x = np.frombuffer(numbers.values).reshape(-1, len(names))
    # Numbers for names, as pandas gives to nameless columns, say nothing of the features.
    named = table.named and names != tuple(map(str, range(len(names))))
    return Contents((Part(x, y),), None, names if named else None, table.notes + roles.notes + numbers.notes)


@dataclass(frozen=True)
class _TextTable:
    """A file's text, with the separator and the header that make a table of it."""

    source: str
    data: bytes  # UTF-8, which takes less memory than str does in a StringIO
    separator: str
    names: tuple[str, ...] = ()
    named: bool = True  # or else the names are the columns' numbers
    start: int = 1  # the first line below the header
    notes: tuple[str, ...] = ()

    def records(self) -> Iterator[TextRow]:
        """Yield the rows from line `start` on, without blank ones."""
        reader = csv.reader(_lines(self.data), delimiter=self.separator, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                if line >= self.start and any(map(str.strip, cells)):
                    if reader.line_num > line and self._holds_a_row(cells):
                        raise csv.Error
                    yield TextRow(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"In {self.source}, line {line} has a field that does not end. Close its quotation mark."
            ) from error

    def _holds_a_row(self, cells: list[str]) -> bool:
        """Return whether a stray quotation mark seems to have made one field of several rows."""
        return any(cell.count(self.separator) >= len(self.names) - 1 > 0 for cell in cells)


def _open_table(path: Path, target: str | None) -> _TextTable:
    """Decode the file, and find its separator and its header."""
    check_size(path.stat().st_size, f"The text of {path}", MAX_TEXT_BYTES)
    text, notes = decode(path.read_bytes(), path)
    table = _TextTable(str(path), text.encode(), ",", notes=notes)
    if stated := _SEPARATOR_LINE.match(_lines(table.data).readline()):
        table = replace(table, separator=stated[1], start=2)
    else:
        table = max((replace(table, separator=each) for each in _SEPARATORS), key=_separator_score)
    if not (top := list(islice(table.records(), _TOP_ROWS))):
        raise InputError(f"{path} has no rows. Give a header, and one row for each example.")
    return _with_header(table, top, target)


def _clean(cell: str) -> str:
    """Strip a cell, and join accents to their letters, which macOS stores apart."""
    return unicodedata.normalize("NFC", cell.strip().strip("\0"))


def _could_be_index(records: list[TextRow], column: int) -> bool:
    cells = [record.cells[column].strip() for record in records if len(record.cells) > column]
    return len(set(cells)) == len(cells) and all(cell.isdigit() or not is_number(cell) for cell in cells)


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _separator_score(table: _TextTable) -> tuple[float, bool]:
    """Return how well the table's separator parts the top of the file into numbers.

    csv.Sniffer goes by equal counts on each line, so titles and decimal commas mislead it.
    """
    try:
        rows = [_trimmed(record.cells) for record in islice(table.records(), _TOP_ROWS)]
    except InputError:  # an open quotation mark, or a long row that this separator does not part
        return 0, table.separator == ","
    parted = [row[:_CELLS] for row in rows if len(row) > 1]
    share = sum(sum(map(is_number, row)) / len(row) for row in parted)
    # Spaces also follow other separators, so they win only by far.
    return (share / 2, False) if table.separator == " " else (share, bool(parted))


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells that trailing separators leave."""
    return cells[: max(k for k, cell in enumerate(cells) if cell.strip()) + 1]


def _with_header(table: _TextTable, top: list[TextRow], target: str | None) -> _TextTable:
    """Find the header among the `top` rows. Return the table with its names and its first line of data."""
    rows = [[_clean(cell) for cell in _trimmed(record.cells)] for record in top]
    width = median_low(map(len, rows[len(rows) // 2 :]))
    # Titles and export details fill few cells.
    full = [k for k, row in enumerate(rows) if 2 * sum(map(bool, row)) >= width and len(row) >= min(width, 2)]
    first = next((k for k in full if len(rows[k]) >= width and _is_data(rows[k])), len(rows))
    above = [k for k in full if k < first and not _is_data(rows[k])]
    # Names can be numbers, such as wavelengths or years. The target's name then tells the header.
    complete = any(len(rows[k]) >= width and rows[k].count("") <= 1 for k in above)
    named = [
        k
        for k in (above if complete else (*above, first))
        if k < len(rows) and _names_target(rows[k:], target)
    ]
    if not named and not above:
        return _without_header(table, top[full[0] if full else 0].line, width)
    header = max(named or above, key=lambda k: sum(map(bool, rows[k])))
    names = rows[header]
    names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
    if len(top[header].cells) == width - 1 and _could_be_index(top[header + 1 :], 0):
        names.insert(0, "")  # R gives its row names no header
    start = top[header + 1].line if header + 1 < len(top) else top[header].line + len(table.data)
    skipped = (
        (f"The header is on line {top[header].line}. What stands above it was skipped.",) if header else ()
    )
    return replace(table, names=tuple(names), start=start, notes=table.notes + skipped)


def _without_header(table: _TextTable, line: int, width: int) -> _TextTable:
    note = f"No header was found, so the rows start on line {line} and the columns are numbered from 1."
    names = tuple(str(k + 1) for k in range(width))
    return replace(table, names=names, named=False, start=line, notes=(*table.notes, note))


def _is_data(row: list[str]) -> bool:
    """Return whether half a row or more is numbers, other than the 0, 1, 2 … of pandas' nameless columns."""
    numbers = [cell for cell in row if is_number(cell)]
    return 2 * len(numbers) >= len(row) and not (
        len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    )


def _names_target(rows: list[list[str]], target: str | None) -> bool:
    """Return whether the first row names the labels. A label such as Y recurs below; a name does not."""
    row, *below = rows
    return any(
        not (is_number(row[k]) and _is_data(row)) and all(other[k : k + 1] != [row[k]] for other in below)
        for k in targets_among(row, target)
    )


class _FeatureParser:
    """Collects the features of a table's rows as numbers, and what was wrong with them."""

    def __init__(self, table: _TextTable, columns: list[int], titles: list[str]) -> None:
        self.columns, self.titles = columns, titles
        self.values, self.problems = array("d"), TableProblems("line")
        whole = (record for record in table.records() if len(record.cells) > columns[-1])
        features = (TextRow(record.line, [record.cells[k] for k in columns]) for record in whole)
        self.notation: Notation = find_notation(features, table.separator, table.source)
        self.notes: tuple[str, ...] = (
            ("Commas were read as decimal marks.",) if self.notation is COMMA else ()
        )
        self._grouping_noted = False

    def add(self, record: TextRow) -> bool:
        """Add the features of `record`. Return False if it is no row of the table."""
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
    cells: list[str], codes: NDArray[np.int64], lines: NDArray[np.int64], column: str, numbers: _FeatureParser
) -> NDArray[Any]:
    """Return each row's label, (n,). `cells` are the distinct spellings, and `codes` say which a row has."""
    texts = [_clean(cell) for cell in cells]
    # The features may be whole numbers, which say nothing of the decimal mark.
    values = [_in_any_notation(text, numbers.notation) for text in texts]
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


def _in_any_notation(text: str, notation: Notation) -> float | None:
    return next((v for each in (notation, COMMA, POINT) if (v := each.read(text)) is not None), None)
