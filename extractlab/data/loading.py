"""The plain rows that a sweep takes from a file, and the digits that ship with scikit-learn."""

from dataclasses import replace
from pathlib import Path

import torch

from extractlab.data.assembly import assemble
from extractlab.data.dataset import Dataset
from extractlab.data.reader import read_path
from extractlab.errors import InputError


def load_digits() -> Dataset:
    """1,797 handwritten 8×8 digits, with pixels scaled to [0, 1]."""
    from sklearn import datasets  # slow to import, and needed for nothing else

    x, y = datasets.load_digits(return_X_y=True)
    return Dataset(torch.from_numpy(x / 16), torch.from_numpy(y).long(), "scikit-learn's digits")


def load_dataset(path: Path) -> Dataset:
    """Flat float64 rows, since a sweep file says how they are divided and whether they are pictures."""
    data = assemble(read_path(path, None, labelled=True), path.name)
    if data.test is not None:
        raise InputError(f"{path} has training and test rows, and a sweep divides one set. Give x and y.")
    return replace(data.rows, x=data.rows.x.double(), image=None)
