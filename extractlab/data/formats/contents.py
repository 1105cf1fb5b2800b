"""What every reader returns, and the size limits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from extractlab.data.tables.sheet import Sheet
from extractlab.errors import InputError

GIB = 2**30
MAX_BYTES = 8 * GIB  # of a file, and of its rows in memory. CIFAR-10 takes 0.2 GiB, or 1.4 as float64.
MAX_TEXT_BYTES = MAX_BYTES // 4  # two characters, a digit and a separator, can become eight bytes


@dataclass(frozen=True)
class Part:
    """The rows and labels of a whole source, or of its training or its test part."""

    x: NDArray[Any] | Sheet  # (n, ...) as stored, or a table
    # (n,), (n, 1) or one-hot (n, K), of numbers or text. None if they are not asked for, or are in the table
    y: NDArray[Any] | None = None
    x_name: str = "x"  # as messages call them
    y_name: str = "y"
    feature_names: tuple[str, ...] | None = None  # of an array


@dataclass(frozen=True)
class Contents:
    """What a reader found, as it was stored and not yet checked."""

    parts: tuple[Part, ...]  # all rows, or the training and the test rows
    class_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    are_resized: bool = False  # its pictures were brought to the model's size as they were read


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
