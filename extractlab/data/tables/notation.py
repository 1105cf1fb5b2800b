"""Numbers as people write them: with a decimal point or a decimal comma, and with thousands set apart."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from extractlab.rows.spellings import MISSING_MARKS

_SPACES = " '’\xa0\u202f\u2009"  # between thousands, in French and Swiss files
TRUTH = {"true": "1", "false": "0"}  # as pandas and spreadsheets write indicator columns


class Notation:
    """A way to write numbers: its decimal mark, and its mark between thousands."""

    def __init__(self, decimal: str, thousands: str) -> None:
        self.decimal, self.thousands, self._gap = decimal, thousands, f"[{thousands}{_SPACES}]"
        whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{self._gap}[0-9]{{3}})+)"
        digits = f"(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:e[+-]?[0-9]+)?"
        self.pattern = f"(?i)^[+−-]?(?:{digits}|inf|infinity)$"  # Python and Arrow read it alike

    def reads(self, texts: pa.Array) -> pa.Array:
        """Which of the trimmed `texts` are numbers in this notation. A null stays null."""
        return pc.match_substring_regex(texts, self.pattern)

    def reads_all(self, texts: pa.Array) -> bool:
        return bool(pc.all(self.reads(texts), min_count=0).as_py())

    def plain(self, texts: pa.Array) -> pa.Array:
        """Numbers in this notation, rewritten as Arrow reads them."""
        texts = pc.replace_substring_regex(texts, rf"^\+|{self._gap}", "")
        return pc.replace_substring(pc.replace_substring(texts, self.decimal, "."), "−", "-")


POINT, COMMA = Notation(".", ","), Notation(",", ".")
_NUMBER = re.compile(f"{POINT.pattern}|{COMMA.pattern.removeprefix('(?i)')}|^(?:true|false|nan)$")
_PLAIN = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.match(cell.strip()))


def is_text(cell: str) -> bool:
    """Whether it is neither a number nor a mark for a missing value."""
    return not is_number(cell) and cell.strip().lower() not in MISSING_MARKS


def may_be_grouped(cell: str) -> bool:
    """Whether a number with a decimal point would also be one with a decimal comma, as 1.234 is."""
    whole, point, rest = cell.lstrip("+-").partition(".")
    return not point or (len(rest) == 3 and 0 < len(whole) <= 3 and whole[0] != "0")


def are_fractions(cells: Sequence[str]) -> bool:
    """Whether these cells can be read only as real numbers with a decimal point."""
    return all(map(_PLAIN.fullmatch, cells)) and not all(map(may_be_grouped, cells))


def trimmed(texts: pa.Array) -> pa.Array:
    return pc.utf8_trim(pc.utf8_trim_whitespace(texts), "\0")


def without_marks(texts: pa.Array) -> pa.Array:
    """The texts trimmed, with null for each mark of a missing value."""
    texts = trimmed(texts)
    marks = pc.is_in(pc.utf8_lower(texts), pa.array(MISSING_MARKS, texts.type))
    return pc.if_else(marks, None, texts)
