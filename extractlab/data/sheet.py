"""Finds the table in a text file: its encoding, its separator and its header."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import median_low

from extractlab.data.columns import targets_among
from extractlab.data.contents import MAX_TEXT_BYTES, check_size
from extractlab.data.notation import Record, is_number
from extractlab.errors import InputError
from extractlab.text import decode

SEPARATORS = ",;\t| "
SAMPLE = 100  # records at the top, in which the separator and the header are looked for
_CELLS = 50  # of each, that are looked at to tell numbers from text
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\s]*$', re.IGNORECASE)  # Excel's


@dataclass(frozen=True)
class Sheet:
    source: str
    data: bytes  # UTF-8, which takes less memory than str does in a StringIO
    separator: str
    names: tuple[str, ...] = ()
    named: bool = True  # or else the names are the columns' numbers
    start: int = 1  # the first line below the header
    notes: tuple[str, ...] = ()

    def records(self) -> Iterator[Record]:
        """Those from `start` on, without blank ones."""
        reader = csv.reader(_lines(self.data), delimiter=self.separator, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                if line >= self.start and any(map(str.strip, cells)):
                    if reader.line_num > line and self._holds_a_row(cells):
                        raise csv.Error
                    yield Record(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"In {self.source}, line {line} has a field that does not end. Close its quotation mark."
            ) from error

    def _holds_a_row(self, cells: list[str]) -> bool:
        """A stray quotation mark makes one field of all rows up to the next, or to the end."""
        return any(cell.count(self.separator) >= len(self.names) - 1 > 0 for cell in cells)


def open_sheet(path: Path, target: str | None) -> Sheet:
    check_size(path.stat().st_size, f"The text of {path}", MAX_TEXT_BYTES)
    text, notes = decode(path.read_bytes(), path)
    sheet = Sheet(str(path), text.encode(), ",", notes=notes)
    if stated := _SEPARATOR_LINE.match(_lines(sheet.data).readline()):
        sheet = replace(sheet, separator=stated[1], start=2)
    else:
        sheet = max((replace(sheet, separator=each) for each in SEPARATORS), key=_fit)
    if not (top := list(islice(sheet.records(), SAMPLE))):
        raise InputError(f"{path} has no rows. Give a header, and one row for each example.")
    return _with_header(sheet, top, target)


def clean(cell: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", cell.strip().strip("\0"))


def could_be_index(records: list[Record], column: int) -> bool:
    cells = [record.cells[column].strip() for record in records if len(record.cells) > column]
    return len(set(cells)) == len(cells) and all(cell.isdigit() or not is_number(cell) for cell in cells)


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _fit(sheet: Sheet) -> tuple[float, bool]:
    """How well the separator parts the top of the file into numbers.

    csv.Sniffer goes by equal counts on each line, so titles and decimal commas mislead it.
    """
    try:
        rows = [_trimmed(record.cells) for record in islice(sheet.records(), SAMPLE)]
    except InputError:  # an open quotation mark, or a long row that this separator does not part
        return 0, sheet.separator == ","
    parted = [row[:_CELLS] for row in rows if len(row) > 1]
    share = sum(sum(map(is_number, row)) / len(row) for row in parted)
    # Spaces also follow other separators, so they win only by far.
    return (share / 2, False) if sheet.separator == " " else (share, bool(parted))


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that trailing separators leave."""
    return cells[: max(k for k, cell in enumerate(cells) if cell.strip()) + 1]


def _with_header(sheet: Sheet, top: list[Record], target: str | None) -> Sheet:
    rows = [[clean(cell) for cell in _trimmed(record.cells)] for record in top]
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
        return _without_header(sheet, top[full[0] if full else 0].line, width)
    header = max(named or above, key=lambda k: sum(map(bool, rows[k])))
    names = rows[header]
    names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
    if len(top[header].cells) == width - 1 and could_be_index(top[header + 1 :], 0):
        names.insert(0, "")  # R gives its row names no header
    start = top[header + 1].line if header + 1 < len(top) else top[header].line + len(sheet.data)
    skipped = (
        (f"The header is on line {top[header].line}. What stands above it was skipped.",) if header else ()
    )
    return replace(sheet, names=tuple(names), start=start, notes=sheet.notes + skipped)


def _without_header(sheet: Sheet, line: int, width: int) -> Sheet:
    note = f"No header was found, so the rows start on line {line} and the columns are numbered from 1."
    names = tuple(str(k + 1) for k in range(width))
    return replace(sheet, names=names, named=False, start=line, notes=(*sheet.notes, note))


def _is_data(row: list[str]) -> bool:
    """Half of it or more is numbers, other than the 0, 1, 2 … that pandas gives to nameless columns."""
    numbers = [cell for cell in row if is_number(cell)]
    return 2 * len(numbers) >= len(row) and not (
        len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    )


def _names_target(rows: list[list[str]], target: str | None) -> bool:
    """Whether the first row does. A label such as Y recurs below it, and a name does not."""
    row, *below = rows
    return any(
        not (is_number(row[k]) and _is_data(row)) and all(other[k : k + 1] != [row[k]] for other in below)
        for k in targets_among(row, target)
    )
