"""Reads the cells of a CSV file or its kin, as text.

Arrow reads a file that has one row on each line. The csv module, which is ten times slower, reads any other,
since it alone knows the line on which each row starts.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from extractlab.data.formats.contents import MAX_TEXT_BYTES, check_size
from extractlab.data.formats.layout import TOP_ROWS, TextTable, open_table
from extractlab.data.tables.notation import is_number, is_text, trimmed
from extractlab.data.tables.sheet import Problems, RowPlaces, Sheet, Text
from extractlab.errors import InputError

_BLOCK_BYTES, _BLOCK_CELLS = 2**23, 2**20


def read_delimited(path: Path, target: str | None) -> Sheet:
    """Read a table. `target`, the name of its labels, may show which line is the header."""
    check_size(path.stat().st_size, f"The text of {path}", MAX_TEXT_BYTES)
    table, problems = open_table(path.read_bytes(), path, target), Problems()
    cells, lines = _by_arrow(table) or _by_csv(table, problems)
    blank = _rows_where(cells.columns, lambda column: pc.equal(trimmed(column), ""))
    if len(dropped := np.union1d(blank, _remarks(cells, lines, problems))):
        kept = np.delete(np.arange(len(lines)), dropped)
        cells, lines = cells.take(kept), lines[kept]
    header = table.header
    origin = RowPlaces(
        f"{path}{'' if header.found else ' (no header, so columns count from 1)'}", lines, "line"
    )
    if not len(lines):
        empty = InputError(f"{path} has a header but no rows. Give one row for each example.")
        raise problems.error(origin) if problems.counts else empty
    return Sheet(
        origin,
        header.names,
        lambda place: Text(cells.column(place), untyped=True),
        len(lines),
        header.names_features,
        separator=table.separator,
        spaced=table.spaced,
        notes=(*table.notes, *header.notes),
        problems=problems,
    )


def _by_arrow(table: TextTable) -> tuple[pa.Table, NDArray[np.int64]] | None:
    """The cells and their lines, unless Arrow might read them otherwise than the csv module."""
    data, start, names = table.data, table.header.start, list(map(str, range(len(table.header.names))))
    has_quotes = b'"' in data
    if table.separator == " " or (has_quotes and (data.count(b'"') % 2 or table.has_spaced_quotes)):
        return None
    try:
        cells = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, skip_rows=start - 1, column_names=names
            ),
            csv.ParseOptions(delimiter=table.separator, ignore_empty_lines=False),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except (pa.ArrowInvalid, ValueError):  # rows of other lengths, or a separator that is not ASCII
        return None
    if has_quotes and start - 1 + len(cells) != data.count(b"\n") + (not data.endswith(b"\n")):
        return None
    return cells, np.arange(start, start + len(cells))


def _by_csv(table: TextTable, problems: Problems) -> tuple[pa.Table, NDArray[np.int64]]:
    width, records = len(table.header.names), table.records()
    schema = pa.schema((str(k), pa.string()) for k in range(width))
    batches, lines = [], []
    while block := list(islice(records, max(TOP_ROWS, _BLOCK_CELLS // width))):
        rows = []
        for line, cells in block:
            if len(cells) < width or any(map(str.strip, cells[width:])):
                fix = "Remove lines that are not rows, and quote fields that hold the separator, as 1,5 can."
                problems.add(f"a row has {len(cells)} fields instead of {width}", fix, [line])
            else:
                rows.append(cells)
                lines.append(line)
        columns = [[cells[k] or None for cells in rows] for k in range(width)]
        batches.append(pa.record_batch(columns, schema=schema))
    return pa.Table.from_batches(batches, schema), np.array(lines, np.int64)


def _remarks(cells: pa.Table, lines: NDArray[np.int64], problems: Problems) -> NDArray[np.int64]:
    """Find and report the rows that have text, and no number, in all the columns of numbers."""
    tops = [(column, column[:TOP_ROWS].drop_null().to_pylist()) for column in cells.columns]
    numeric = [column for column, top in tops if 2 * sum(map(is_number, top)) > min(TOP_ROWS, len(cells))]
    if len(numeric) <= 2:
        return np.zeros(0, np.int64)
    found = _rows_where(
        numeric, lambda column: pc.invert(pc.match_substring_regex(column, r"^\s*[+−-]?[.,]?\d"))
    )
    rows = zip(found, *(column.take(found).fill_null("").to_pylist() for column in numeric), strict=True)
    remarks = np.array(
        [row for row, *own in rows if any(map(is_text, own)) and not any(map(is_number, own))], np.int64
    )
    fix = "Remove units, repeated headers and remarks."
    problems.add("a row has no number at all", fix, lines[remarks], cells.column(0).take(remarks).to_pylist())
    return remarks


def _rows_where(
    columns: Sequence[pa.ChunkedArray], test: Callable[[pa.ChunkedArray], pa.ChunkedArray]
) -> NDArray[np.int64]:
    """The rows in which the cell of every column is empty or passes the `test`."""
    rows = np.flatnonzero(test(columns[0]).fill_null(True))
    for column in columns[1:]:
        if len(rows):
            rows = rows[np.asarray(test(column.take(rows)).fill_null(True), bool)]
    return rows
