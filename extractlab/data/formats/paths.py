"""Chooses the reader for a path."""

from pathlib import Path

from extractlab.data.formats.arrays import read_npz
from extractlab.data.formats.contents import Contents, Part, check_size
from extractlab.data.formats.delimited import read_delimited
from extractlab.data.formats.excel import EXCEL_SUFFIXES, read_excel
from extractlab.data.formats.frames import PARQUET_SUFFIXES, is_parquet_folder, read_parquet
from extractlab.data.formats.pictures import read_pictures
from extractlab.errors import InputError
from extractlab.rows.photos import Resize

_TEXT = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat")


def read_path(path: Path, target: str | None, labelled: bool, resize: Resize | None = None) -> Contents:
    """Read a folder of pictures, or a file by its suffix. `target` names the labels, if `labelled`."""
    try:
        if path.is_dir():
            if is_parquet_folder(path):
                return Contents((Part(read_parquet(path)),))
            return read_pictures(path, labelled, resize)
        if not path.is_file():
            raise InputError(f"There is no data file at {path}. Check the path given to --data.")
        suffix = path.suffix.lower()
        if suffix in _TEXT:
            return Contents((Part(read_delimited(path, target)),))
        check_size(path.stat().st_size, f"The file {path}")
        if suffix in PARQUET_SUFFIXES:
            return Contents((Part(read_parquet(path)),))
        if suffix in EXCEL_SUFFIXES:
            return Contents((Part(read_excel(path, target)),))
        if suffix == ".npz":
            return read_npz(path, target, labelled)
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.") from error
    raise InputError(
        f"{path} is no kind of file that data is read from. Save it as .npz, .csv, .tsv, .xlsx or .parquet, "
        "or give a folder with a folder of pictures for each class."
    )
