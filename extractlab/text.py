"""The text of a file that a person saved."""

import math
from pathlib import Path

from charset_normalizer import from_bytes

from extractlab.errors import InputError

# A file of numbers has too few letters to tell one code page from another, so only the commonest is tried.
_WINDOWS = "cp1252"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", _WINDOWS]
_START = 100  # characters, among which a spreadsheet, an archive or UTF-16 without its mark has a NUL


def decode(data: bytes, path: Path) -> tuple[str, tuple[str, ...]]:
    """The text, and a note if its encoding was assumed."""
    # Without a threshold, nothing is refused for having more signs than prose has.
    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if match is None or str(match).count("\0", 0, _START) > 1:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 text.")
    assumed = match.encoding == _WINDOWS and not data.isascii()
    return str(match), ("The file is not UTF-8, and was read as Windows-1252.",) if assumed else ()
