"""Finds the separator and the header of a CSV file or its kin, and gives its rows with their lines."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from extractlab.data.formats.header import Header, TextRow, find_header, without_trailing
from extractlab.data.tables.notation import is_number
from extractlab.errors import InputError
from extractlab.text import decode

TOP_ROWS = 100  # records at the top, in which the separator and the header are looked for
_TOP_BYTES = 2**20
_SEPARATORS = ",;\t| "
_CELLS = 50  # of each, that are looked at to tell numbers from text
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\s]*$', re.IGNORECASE)  # Excel's


@dataclass(frozen=True)
class TextTable:
    """A file's text, with the separator and the header that make a table of it."""

    source: str
    data: bytes  # UTF-8, which takes less memory than str does in a StringIO
    separator: str
    header: Header = field(default_factory=Header)
    spaced: bool = False  # a space follows each separator
    notes: tuple[str, ...] = ()

    def records(self) -> Iterator[TextRow]:
        """Yield the rows below the header, without blank ones."""
        skips = self.separator == " " or self.has_spaced_quotes
        reader = csv.reader(_lines(self.data), delimiter=self.separator, skipinitialspace=skips)
        line = 1
        try:
            for cells in reader:
                if line >= self.header.start and any(map(str.strip, cells)):
                    if reader.line_num > line and self._holds_a_row(cells):
                        raise csv.Error
                    yield TextRow(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"In {self.source}, line {line} has a field that does not end. Close its quotation mark."
            ) from error

    @cached_property
    def has_spaced_quotes(self) -> bool:
        """Whether a quotation mark opens a field after a space, as in `1, "a, b"`."""
        return f'{self.separator} "'.encode() in self.data[:_TOP_BYTES]

    def _holds_a_row(self, cells: list[str]) -> bool:
        """Return whether a stray quotation mark seems to have made one field of several rows."""
        return any(cell.count(self.separator) >= len(self.header.names) - 1 > 0 for cell in cells)


def open_table(data: bytes, path: Path, target: str | None) -> TextTable:
    """Decode the file's `data`, and find its separator and its header."""
    text, notes = decode(data, path)
    table = TextTable(str(path), text.encode(), ",", notes=notes)
    if stated := _SEPARATOR_LINE.match(_lines(table.data).readline()):
        table = replace(table, separator=stated[1], header=Header(start=2))
    else:
        table = max((replace(table, separator=each) for each in _SEPARATORS), key=_separator_score)
    if not (top := list(islice(table.records(), TOP_ROWS))):
        raise InputError(f"{path} has no rows. Give a header, and one row for each example.")
    header = find_header(top, target)
    later = [cell for line, cells in top if line >= header.start for cell in cells[1:] if cell]
    return replace(table, header=header, spaced=bool(later) and all(cell[0] == " " for cell in later))


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _separator_score(table: TextTable) -> tuple[float, bool]:
    """Return how well the table's separator parts the top of the file into numbers.

    csv.Sniffer goes by equal counts on each line, so titles and decimal commas mislead it.
    """
    try:
        rows = [without_trailing(record.cells) for record in islice(table.records(), TOP_ROWS)]
    except InputError:  # an open quotation mark, or a long row that this separator does not part
        return 0, table.separator == ","
    parted = [row[:_CELLS] for row in rows if len(row) > 1]
    share = sum(sum(map(is_number, row)) / len(row) for row in parted)
    # Spaces also follow other separators, so they win only by far.
    return (share / 2, False) if table.separator == " " else (share, bool(parted))
