"""Reads CSV and its kin.

The csv module alone knows the line of each cell, and reads all that people save. Arrow is ten times as fast,
so it reads a large file, unless that is irregular in any way.
"""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from extractlab.data.formats.cells import MISSING, MISSING_NUMBER, CellParser, clean
from extractlab.data.formats.columns import TableProblems, assign_roles
from extractlab.data.formats.contents import MAX_TEXT_BYTES, Contents, Part, Table, check_size
from extractlab.data.formats.notation import COMMA, POINT, Notation, TextRow, find_notation, is_number
from extractlab.data.formats.text_table import TOP_ROWS, TextTable, could_be_index, open_table
from extractlab.errors import InputError
from extractlab.models.schema import Schema

LARGE_BYTES = 2**20  # of a file that Arrow reads. Its layout is found in that many
_BLOCK_BYTES, _BLOCK_CELLS = 2**21, 2**20

_CellBlock = tuple[Sequence[pa.Array], NDArray[np.int64]]  # some rows' cells by column, and their lines


class _Irregular(Exception):
    """Arrow might read the file otherwise than the csv module."""


def read_delimited(path: Path, target: str | None, labelled: bool) -> Contents:
    """Read a table and its labels. One error lists all the cells that are wrong."""
    check_size(size := path.stat().st_size, f"The text of {path}", MAX_TEXT_BYTES)
    if size > LARGE_BYTES:
        with suppress(_Irregular, InputError, pa.ArrowInvalid):
            return _read_large(path, target, labelled)
    table, problems = open_table(path.read_bytes(), path, target), TableProblems("line")
    most = 1 + table.data.count(b"\n") + table.data.count(b"\r") - table.data.count(b"\r\n")
    return _read(table, _csv_blocks(table, problems), most, problems, target, labelled)


def _read_large(path: Path, target: str | None, labelled: bool) -> Contents:
    with path.open("rb") as file:
        head = file.read(LARGE_BYTES).rpartition(b"\n")[0]
        file.seek(0)
        most = 1 + sum(part.count(b"\n") for part in iter(lambda: file.read(_BLOCK_BYTES), b""))
    table = open_table(head, path, target)
    whole = len(list(islice(table.records(), TOP_ROWS))) == TOP_ROWS
    if table.data != head.removeprefix(codecs.BOM_UTF8) or table.separator == " " or not whole:
        raise _Irregular
    if table.separator == ";" and b"," not in head and b"." not in head:  # its decimal mark is still open
        raise _Irregular
    contents = _read(table, _arrow_blocks(path, table), most, TableProblems("line"), target, labelled)
    assert contents.table is not None
    texts = [each for column in contents.table.schema.columns for each in column.categories]
    if (y := contents.parts[0].y) is not None and y.dtype.kind == "O":
        texts += set(y)
    if pc.any(pc.match_substring_regex(pa.array(texts, pa.large_string()), '^"|[\r\n]')).as_py():
        raise _Irregular
    return contents


def _arrow_blocks(path: Path, table: TextTable) -> Iterator[_CellBlock]:
    names, line = list(map(str, range(len(table.names)))), table.start
    reading = csv.ReadOptions(
        use_threads=False, block_size=_BLOCK_BYTES, skip_rows=table.start - 1, column_names=names
    )
    parsing = csv.ParseOptions(delimiter=table.separator, ignore_empty_lines=False)
    texts = csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
    )
    with path.open("rb") as file:
        for batch in csv.open_csv(file, reading, parsing, texts):
            lines, line = np.arange(line, line + len(batch)), line + len(batch)
            if all(column.null_count for column in batch.columns):
                filled = np.any([column.is_valid().to_numpy(False) for column in batch.columns], axis=0)
                batch, lines = batch.filter(filled), lines[filled]
            yield batch.columns, lines


def _csv_blocks(table: TextTable, problems: TableProblems) -> Iterator[_CellBlock]:
    rows, width = _whole_rows(table, problems), len(table.names)
    while block := list(islice(rows, max(TOP_ROWS, _BLOCK_CELLS // width))):
        columns = islice(zip(*(record.cells for record in block), strict=False), width)
        cells = [pa.array([cell or None for cell in column], pa.string()) for column in columns]
        yield cells, np.array([record.line for record in block])


def _whole_rows(table: TextTable, problems: TableProblems) -> Iterator[TextRow]:
    """Yield the records that are rows of the table."""
    width = len(table.names)
    top = [record.cells for record in islice(table.records(), TOP_ROWS) if len(record.cells) >= width]
    numeric = [k for k in range(width) if 2 * sum(is_number(cells[k]) for cells in top) > len(top)]
    for record in table.records():
        cells = record.cells
        if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
            fix = "Remove lines that are not rows, and quote fields that hold the separator, as 1,5 can."
            problems.add(f"a row has {len(cells)} fields instead of {width}", fix, record.line)
        elif len(numeric) > 2 and _is_remark(cells[k] for k in numeric):
            fix = "Remove units, repeated headers and remarks."
            problems.add("a row has no number at all", fix, record.line, cells[0])
        else:
            yield record


def _is_remark(cells: Iterator[str]) -> bool:
    has_text = False
    for cell in cells:
        if is_number(cell):
            return False
        has_text |= cell.strip().lower() not in MISSING_NUMBER
    return has_text


def _read(
    table: TextTable,
    blocks: Iterator[_CellBlock],
    most: int,
    problems: TableProblems,
    target: str | None,
    labelled: bool,
) -> Contents:
    """Read the `blocks`, which hold at `most` that many rows."""
    if not (top := list(islice(table.records(), TOP_ROWS))):
        raise InputError(f"{table.source} has a header but no rows. Give one row for each example.")
    source = table.source if table.named else f"{table.source} (no header, so columns count from 1)"
    roles = assign_roles(table.names, target, labelled, source, lambda k: could_be_index(top, k))
    label = roles.target if labelled else None
    titles = [name or f"{k + 1} (no name)" for k, name in enumerate(table.names)]
    whole = (record for record in table.records() if len(record.cells) > roles.features[-1])
    features = (TextRow(record.line, [record.cells[k] for k in roles.features]) for record in whole)
    notation = find_notation(features, table.separator, table.source)
    parsers = [CellParser(titles[k], problems, notation) for k in roles.features]
    x, lines, labels, rows = np.empty((most, len(parsers))), np.empty(most, np.int64), [], 0
    for cells, at in blocks:
        if rows + len(at) > most:
            raise _Irregular
        block = np.zeros((len(parsers), len(at)))
        for k, parser, out in zip(roles.features, parsers, block, strict=True):
            parser.add(cells[k], at, out)
        x[rows : rows + len(at)], lines[rows : rows + len(at)] = block.T, at
        labels += [] if label is None else [cells[label]]
        rows += len(at)
    x, lines, y = x[:rows], lines[:rows], None
    if label is not None and rows:
        y = _labels(pa.concat_arrays(labels).fill_null(""), lines, titles[label], notation, problems)
    problems.refuse(source)
    names = tuple(table.names[k] for k in roles.features)
    columns = (
        parser.column(name, x[:, k]) for k, (name, parser) in enumerate(zip(names, parsers, strict=True))
    )
    found = Table(Schema(tuple(columns)), source, lines)
    notes = ["Commas were read as decimal marks."] if notation is COMMA else []
    notes += islice(filter(None, (parser.grouped for parser in parsers)), 1)
    # Numbers for names, as pandas gives to nameless columns, say nothing of the features.
    named = table.named and names != tuple(map(str, range(len(names))))
    return Contents(
        (Part(x, y),), None, names if named else None, (*table.notes, *roles.notes, *notes), found
    )


def _labels(
    cells: pa.Array, lines: NDArray[np.int64], column: str, notation: Notation, problems: TableProblems
) -> NDArray[Any]:
    """Return each row's label, (n,)."""
    encoded = cells.dictionary_encode()
    texts, codes = [clean(cell) for cell in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()
    # The features may be whole numbers, which say nothing of the decimal mark.
    values = [_in_any_notation(text, notation) for text in texts]
    numeric = all(v is not None or t.lower() in MISSING_NUMBER for t, v in zip(texts, values, strict=True))
    missing = np.array([text.lower() in (MISSING_NUMBER if numeric else MISSING) for text in texts], bool)
    for row in np.flatnonzero(missing[codes]):
        problems.missing_label(column, lines[row], texts[codes[row]])
    if all(text.lower() in ("true", "false") for text in texts):
        return np.array(values, bool)[codes]
    if not numeric:
        return np.array(texts, object)[codes]
    y = np.array(values, np.float64)[codes]
    for row in np.flatnonzero(np.isfinite(y) & (y != np.round(y))):
        problems.fraction(column, lines[row], texts[codes[row]])
    return y


def _in_any_notation(text: str, notation: Notation) -> float | None:
    return next((v for each in (notation, COMMA, POINT) if (v := each.read(text)) is not None), None)
