"""Numbers as people write them: with a decimal point or a decimal comma, and with thousands set apart."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from extractlab.errors import InputError

_TRUTH = {"true": 1.0, "false": 0.0}  # as pandas and spreadsheets write indicator columns
_SPACE = r"[\s'’]"  # between thousands, in French and Swiss files


class Notation:
    """A way to write numbers: its decimal mark, and its mark between thousands."""

    def __init__(self, decimal: str, thousands: str) -> None:
        self.decimal, self.thousands = decimal, thousands
        self._gap = re.compile(rf"\{thousands}|{_SPACE}")
        self._grouped = re.compile(rf"[+-]?[1-9]\d{{0,2}}((\{thousands}|{_SPACE})\d{{3}})+(\{decimal}\d*)?")

    def read(self, cell: str) -> float | None:
        """Return the number in `cell`, or None if it is no number in this notation."""
        text = cell.strip().replace("−", "-")
        if self._grouped.fullmatch(text):
            text = self._gap.sub("", text)
        if self.thousands in text or "_" in text:  # Python would read 2024_01 as a number
            return None
        try:
            return float(text.replace(self.decimal, "."))
        except ValueError:
            return _TRUTH.get(text.lower())


POINT, COMMA = Notation(".", ","), Notation(",", ".")


@dataclass(frozen=True)
class TextRow:
    """The cells of one row of a text file."""

    line: int  # where it starts in the file, from 1
    cells: list[str]


def is_number(cell: str) -> bool:
    return POINT.read(cell) is not None or COMMA.read(cell) is not None


def find_notation(records: Iterable[TextRow], separator: str, source: str) -> Notation:
    """Return the notation of the first number that only one can read. 1,234 and 1.234 tell nothing."""
    doubt = None
    for record in records:
        joined = "".join(record.cells)
        if "." not in joined and "," not in joined:
            continue
        for cell in record.cells:
            point, comma = POINT.read(cell), COMMA.read(cell)
            if (point is None) != (comma is None):
                return COMMA if point is None else POINT
            # Points set thousands apart only where spreadsheets separate fields with semicolons.
            if point is not None and ("," in cell or ("." in cell and separator == ";")):
                doubt = doubt or f"line {record.line} has {cell.strip()}"
    if doubt:
        raise InputError(
            f"In {source}, {doubt}, and no number in the file shows whether that mark sets apart decimals or "
            "thousands. Save it with commas between fields, decimal points, and nothing between thousands."
        )
    return POINT
