"""Reads the first sheet of an Excel or OpenDocument workbook. Its cells have types, but not its columns."""

import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from extractlab.data.formats.contents import check_size
from extractlab.data.formats.header import TextRow, find_header
from extractlab.data.formats.layout import TOP_ROWS
from extractlab.data.names import listed
from extractlab.data.tables.sheet import Cells, RowPlaces, Sheet, Text
from extractlab.errors import InputError
from extractlab.models.files import reading
from extractlab.rows.spellings import marks_missing

EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_LAST_CELL = re.compile(rb'<dimension ref="\w+:([A-Z]+)(\d+)"')
_CELL_BYTES = 32  # in the reader, which holds every cell up to a sheet's last


def read_excel(path: Path, target: str | None) -> Sheet:
    """Read a table. `target`, the name of its labels, may show which row is the header."""
    with reading(path, "a workbook"):
        _check_size(path)
        with pd.ExcelFile(path, engine="calamine") as book:
            first, *others = book.sheet_names
            cells = pd.read_excel(
                book, first, header=None, dtype=object, keep_default_na=False, na_values=[""]
            )
    cells = cells.dropna(how="all").dropna(axis=1, how="all")
    lines = cells.index.to_numpy() + 1
    rows = (TextRow(k + 1, list(map(str, own))) for k, *own in cells[:TOP_ROWS].fillna("").itertuples())
    top = [row for row in rows if any(map(str.strip, row.cells))]
    header = find_header(top, target, "row") if top else None
    if header is None or not (lines >= header.start).any():
        raise InputError(
            f"The first sheet of {path} has no rows. Give a header, and one row for each example."
        )
    cells, lines = cells[lines >= header.start], lines[lines >= header.start]
    notes = [f"The sheet {first} was read, and not {listed(others)}."] if others else []
    return Sheet(
        RowPlaces(str(path), lines, is_untyped=True),
        header.names,
        lambda place: _typed(cells.iloc[:, place]),
        len(cells),
        header.names_features,
        notes=(*notes, *header.notes),
    )


def _typed(column: pd.Series) -> Cells:
    """A column in the one type of its cells. If text is mixed in, or marks such as NA, it is untyped."""
    is_text = np.array([isinstance(cell, str) for cell in column.dropna()], bool)
    if not is_text.any():
        return column.infer_objects()
    texts = pa.array(column.map(str, na_action="ignore").to_numpy(object), pa.string(), from_pandas=True)
    return Text(
        pa.chunked_array([texts]), untyped=not is_text.all() or any(map(marks_missing, set(column.dropna())))
    )


def _check_size(path: Path) -> None:
    """Refuse a workbook that would unpack to too much, or that has a stray cell in a far corner."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), f"The sheets of {path}")
        for name in archive.namelist():
            with archive.open(name) as member:
                if last := _LAST_CELL.search(member.read(4096)):
                    columns = sum(26**k * (letter - 64) for k, letter in enumerate(last[1][::-1]))
                    what = f"The cells of {path}, which reach {(last[1] + last[2]).decode()},"
                    check_size(_CELL_BYTES * columns * int(last[2]), what)
