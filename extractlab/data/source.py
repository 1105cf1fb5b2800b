"""The way in for whatever a user gives as data."""

from os import PathLike
from pathlib import Path

from extractlab.data.arrays import read_npz
from extractlab.data.assembly import assemble
from extractlab.data.dataset import Data
from extractlab.data.frames import read_frame
from extractlab.data.matching import match_features, match_labels
from extractlab.data.objects import NAME, read_object
from extractlab.errors import InputError

__all__ = ["Data", "load_data", "match_features", "match_labels"]


def load_data(source: object, target: str | None = None, *, labelled: bool = True) -> Data:
    if not isinstance(source, str | PathLike):
        return assemble(read_object(source, target, labelled), NAME)
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"There is no data file at {path}. Check the path given to --data.")
    if path.suffix == ".csv":
        import pandas as pd

        return assemble(
            read_frame(pd.read_csv(path, float_precision="round_trip"), target, labelled, path.name),
            path.name,
        )
    return assemble(read_npz(path, labelled), path.name)
