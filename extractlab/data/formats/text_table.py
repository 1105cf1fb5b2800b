"""Finds the separator and the header of a CSV file or its kin, and gives its rows with their lines."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import median_low

from extractlab.data.formats.cells import clean
from extractlab.data.formats.columns import targets_among
from extractlab.data.formats.notation import TextRow, is_number
from extractlab.errors import InputError
from extractlab.text import decode

TOP_ROWS = 100  # records at the top, in which the separator and the header are looked for
_SEPARATORS = ",;\t| "
_CELLS = 50  # of each, that are looked at to tell numbers from text
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\s]*$', re.IGNORECASE)  # Excel's


@dataclass(frozen=True)
class TextTable:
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


def open_table(data: bytes, path: Path, target: str | None) -> TextTable:
    """Decode the file's `data`, and find its separator and its header."""
    text, notes = decode(data, path)
    table = TextTable(str(path), text.encode(), ",", notes=notes)
    if stated := _SEPARATOR_LINE.match(_lines(table.data).readline()):
        table = replace(table, separator=stated[1], start=2)
    else:
        table = max((replace(table, separator=each) for each in _SEPARATORS), key=_separator_score)
    if not (top := list(islice(table.records(), TOP_ROWS))):
        raise InputError(f"{path} has no rows. Give a header, and one row for each example.")
    return _with_header(table, top, target)


def could_be_index(records: list[TextRow], column: int) -> bool:
    cells = [record.cells[column].strip() for record in records if len(record.cells) > column]
    return len(set(cells)) == len(cells) and all(cell.isdigit() or not is_number(cell) for cell in cells)


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _separator_score(table: TextTable) -> tuple[float, bool]:
    """Return how well the table's separator parts the top of the file into numbers.

    csv.Sniffer goes by equal counts on each line, so titles and decimal commas mislead it.
    """
    try:
        rows = [_trimmed(record.cells) for record in islice(table.records(), TOP_ROWS)]
    except InputError:  # an open quotation mark, or a long row that this separator does not part
        return 0, table.separator == ","
    parted = [row[:_CELLS] for row in rows if len(row) > 1]
    share = sum(sum(map(is_number, row)) / len(row) for row in parted)
    # Spaces also follow other separators, so they win only by far.
    return (share / 2, False) if table.separator == " " else (share, bool(parted))


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells that trailing separators leave."""
    return cells[: max(k for k, cell in enumerate(cells) if cell.strip()) + 1]


def _with_header(table: TextTable, top: list[TextRow], target: str | None) -> TextTable:
    """Find the header among the `top` rows. Return the table with its names and its first line of data."""
    rows = [[clean(cell) for cell in _trimmed(record.cells)] for record in top]
    width = median_low(map(len, rows[len(rows) // 2 :]))
    # Titles and export details fill few cells.
    full = [k for k, row in enumerate(rows) if 2 * sum(map(bool, row)) >= width and len(row) >= min(width, 2)]
    usual = median_low(sum(map(is_number, row)) for row in rows[len(rows) // 2 :])
    first = next((k for k in full if len(rows[k]) >= width and _is_data(rows[k], usual)), len(rows))
    above = [k for k in full if k < first and not _is_data(rows[k], usual)]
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
    if len(top[header].cells) == width - 1 and could_be_index(top[header + 1 :], 0):
        names.insert(0, "")  # R gives its row names no header
    start = top[header + 1].line if header + 1 < len(top) else top[header].line + len(table.data)
    skipped = (
        (f"The header is on line {top[header].line}. What stands above it was skipped.",) if header else ()
    )
    return replace(table, names=tuple(names), start=start, notes=table.notes + skipped)


def _without_header(table: TextTable, line: int, width: int) -> TextTable:
    note = f"No header was found, so the rows start on line {line} and the columns are numbered from 1."
    names = tuple(str(k + 1) for k in range(width))
    return replace(table, names=names, named=False, start=line, notes=(*table.notes, note))


def _is_data(row: list[str], usual: int = 0) -> bool:
    """Return whether half a row is numbers, or as many cells as is `usual` below it.

    The 0, 1, 2 … of pandas' nameless columns do not count.
    """
    numbers = [cell for cell in row if is_number(cell)]
    return (2 * len(numbers) >= len(row) or len(numbers) >= usual > 0) and not (
        len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    )


def _names_target(rows: list[list[str]], target: str | None) -> bool:
    """Return whether the first row names the labels. A label such as Y recurs below; a name does not."""
    row, *below = rows
    return any(
        not (is_number(row[k]) and _is_data(row)) and all(other[k : k + 1] != [row[k]] for other in below)
        for k in targets_among(row, target)
    )
