"""What every reader returns, the size limits, and the wording that readers share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from extractlab.errors import InputError
from extractlab.models.schema import Schema

GIB = 2**30
MAX_BYTES = 8 * GIB  # of a file, and of its rows in memory. CIFAR-10 takes 0.2 GiB, or 1.4 as float64.
MAX_TEXT_BYTES = MAX_BYTES // 4  # two characters, a digit and a separator, can become eight bytes
LISTED, LONGEST_NAME = 20, 80  # names in a message, and characters of each


@dataclass(frozen=True)
class Part:
    """The rows and labels of a whole source, or of its training or its test part."""

    x: NDArray[Any]  # (n, ...), as stored
    y: NDArray[Any] | None  # (n,), (n, 1) or one-hot (n, K), of numbers or text; None if not asked for
    x_name: str = "x"  # as messages call them
    y_name: str = "y"


@dataclass(frozen=True)
class Table:
    """What a reader knows of a table's features."""

    schema: Schema
    source: str  # as a message that names its lines or rows calls it
    # Of each row in a text file, where a category such as NA may also stand for a gap. Otherwise None.
    lines: NDArray[np.int64] | None = field(default=None, compare=False)
    of_arrays: bool = False  # its columns have no names


@dataclass(frozen=True)
class Contents:
    """What a reader found, as it was stored and not yet checked."""

    parts: tuple[Part, ...]  # all rows, or the training and the test rows
    class_names: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    table: Table | None = None  # if given, the rows are (n, d) float64 as its schema says, and not infinite


def check_size(size: int, what: str, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{what} would take {size / GIB:,.1f} GiB, and the limit is {limit / GIB:g} GiB. "
            "Give a random sample of the rows: some ten thousand are enough."
        )


def loaded_size(values: int, axes: int, dtype: DTypeLike) -> int:
    """Return the bytes that an array with this many values and axes takes once it is loaded."""
    stays_bytes = np.dtype(dtype) == np.uint8 and axes > 2
    return values * (1 if stays_bytes else max(8, np.dtype(dtype).itemsize))


def folded(name: object) -> str:
    """Return a name without what people vary: letter case, and spaces, hyphens or underscores."""
    return " ".join(str(name).replace("_", " ").replace("-", " ").casefold().split())


def listed(names: Iterable[object], most: int = LISTED) -> str:
    """Join up to `most` names for a message. The last is always shown: it is often a table's labels."""
    texts = [text if len(text) <= LONGEST_NAME else f"{text[:LONGEST_NAME]}…" for text in map(str, names)]
    if len(texts) > most:
        return f"{', '.join(texts[: most - 1])}, … {texts[-1]} ({len(texts):,} in all)"
    return ", ".join(texts) or "none"
