"""What the readers of public data sets share: one message for a bad file, and checked rows."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from extractlab.errors import InputError

# What parsers raise on arbitrary bytes.
_DAMAGE = (OSError, EOFError, ValueError, LookupError, OverflowError, MemoryError, zlib.error)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with `path` in the block into one InputError."""
    fix = "Remove the data set's folder, and unpack or download it again."
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. {fix}") from error
    except PermissionError as error:
        raise InputError(f"{path} may not be read. Change its permissions.") from error
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged: {str(error).rstrip('.')}. {fix}") from error


def checked_labels(labels: NDArray[np.uint8], rows: int, classes: int) -> torch.Tensor:
    """Return the labels as (rows,) int64, or raise ValueError. Call it while `reading` their file."""
    if not rows or labels.shape != (rows,):
        raise ValueError(f"there are {labels.size:,} labels for {rows:,} images")
    if labels.max() >= classes:
        raise ValueError(f"its labels are not all from 0 to {classes - 1}")
    return torch.from_numpy(labels.astype(np.int64))
