"""Reads rows and labels from an .npz file, or from the digits that ship with scikit-learn."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from extractlab.data.dataset import Dataset
from extractlab.errors import InputError

_SAVE_HINT = "Save it with numpy.savez('data.npz', x=x, y=y)."


def load_digits() -> Dataset:
    """1,797 handwritten 8×8 digits, with pixels scaled to [0, 1]."""
    from sklearn import datasets  # slow to import, and needed for nothing else

    x, y = datasets.load_digits(return_X_y=True)
    return Dataset(torch.from_numpy(x / 16), torch.from_numpy(y).long(), "scikit-learn's digits")


def load_dataset(path: Path) -> Dataset:
    """The arrays `x` and `y` of an .npz file."""
    x = load_inputs(path)
    y = _read_array(path, "y")
    if y.shape not in ((len(x),), (len(x), 1)):
        raise InputError(
            f"In {path}, x has {len(x):,} rows but y has shape {y.shape}. Give one integer label per row."
        )
    y = y.reshape(-1).astype(np.float64)
    valid = (y == np.round(y)) & (y >= 0) & (y <= np.iinfo(np.int32).max)
    if not valid.all():
        row = int(np.argmin(valid))
        shown = "NaN" if np.isnan(y[row]) else f"{y[row]:g}"
        raise InputError(f"In {path}, y[{row}] is {shown}. Labels must be whole numbers from 0.")
    return Dataset(x, torch.from_numpy(y).long(), path.name)


def load_inputs(path: Path) -> Tensor:
    """The array `x` of an .npz file as (n, d) float64, each row flattened."""
    x = _read_array(path, "x")
    if x.ndim < 2 or x.size == 0:
        raise InputError(f"In {path}, x has shape {x.shape}. Give one row of features for each example.")
    x = np.ascontiguousarray(x.reshape(len(x), -1), dtype=np.float64)
    if not (finite := np.isfinite(x)).all():
        row, column = np.unravel_index(np.argmin(finite), x.shape)
        raise InputError(
            f"In {path}, x holds NaN or infinity, first at row {row}, column {column} (counted from 0; "
            f"{np.count_nonzero(~finite):,} in all). Fill in those values, or drop their rows."
        )
    return torch.from_numpy(x)


def _read_array(path: Path, name: str) -> NDArray[Any]:
    if not path.is_file():
        raise InputError(f"There is no data file at {path}. Check the path given to --data.")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is damaged or not an .npz file. {_SAVE_HINT}")
    try:
        with np.load(path, allow_pickle=False) as archive:
            names, array = archive.files, archive.get(name)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"In {path}, {name} is damaged or holds Python objects, which extractlab does not unpickle. "
            "Save it as an array of numbers."
        ) from error
    if not isinstance(array, np.ndarray):
        raise InputError(
            f"{path} has no array named {name}, only: {', '.join(names) or 'none'}. {_SAVE_HINT}"
        )
    if array.dtype.kind not in "biuf":
        raise InputError(f"In {path}, {name} holds {array.dtype} values. Convert them to real numbers.")
    return array
