"""Reads named arrays, such as x and y: those of an .npz file, or of a dictionary."""

import math
import zipfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from extractlab.data.formats.contents import Contents, Part, check_size, loaded_size
from extractlab.data.names import folded, listed
from extractlab.data.tables.sheet import Sheet
from extractlab.errors import InputError

# Each in the order of preference, and folded.
_ROWS = ("x", "images", "features", "inputs", "data")
_LABELS = ("y", "labels", "label", "targets", "target")
_CLASS_NAMES = ("class names", "classes", "label names", "target names")
_FEATURE_NAMES = ("feature names", "columns")
_TESTS = ("test", "val", "valid")
_HINT = "Save it with numpy.savez('data.npz', x=x, y=y), or with x_train, y_train, x_test and y_test."
_DAMAGE = (ValueError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_npz(path: Path, target: str | None, labelled: bool) -> Contents:
    """Read an .npz file without unpickling. Each array's size is checked before it is loaded."""
    try:
        archive = zipfile.ZipFile(path)
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or not an .npz file. {_HINT}") from error
    total = 0

    def read(key: str) -> NDArray[Any]:
        nonlocal total
        try:
            with archive.open(f"{key}.npy") as file:
                old = npy.read_magic(file) == (1, 0)
                shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
                if dtype.hasobject:
                    raise InputError(
                        f"In {path}, {key} holds Python objects, which extractlab does not unpickle. "
                        f"Save it as {key}.astype(float), or as {key}.astype(str) if it is text."
                    )
                total += loaded_size(math.prod(shape), len(shape), dtype)
                check_size(total, f"With {key} of shape {shape}, the arrays of {path}")
                if math.prod(shape) * dtype.itemsize > archive.getinfo(f"{key}.npy").file_size:
                    raise EOFError  # before NumPy makes room for all that the header claims
                file.seek(0)
                return npy.read_array(file, allow_pickle=False)
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(f"In {path}, {key} is damaged. Copy or save the file again.") from error

    with archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        return read_arrays(keys, read, str(path), target, labelled)


def read_arrays(
    keys: Collection[str],
    read: Callable[[str], NDArray[Any]],
    source: str,
    target: str | None,
    labelled: bool,
) -> Contents:
    """Find the rows, labels and names among the arrays called `keys`.

    `read` is called only for the keys that are used. `target` names the labels, in place of y.
    """
    labels = _LABELS if target is None else (target,)
    used: set[str] = set()

    def find(names: Collection[str], part: str = "") -> str | None:
        for name in names:
            spellings = {
                folded(joint.join(pair)) for joint in ("", " ") for pair in ((name, part), (part, name))
            }
            found = [key for key in keys if folded(key) in spellings]
            if len(found) > 1:
                raise InputError(f"{source} has both {' and '.join(found)}. Keep one of them.")
            if found:
                return found[0]
        return None

    def needed(names: tuple[str, ...], part: str) -> str:
        if (key := find(names, part)) is None:
            name = f"{names[0]}_{part}" if part else names[0]
            raise InputError(f"{source} has no array named {name}, only: {listed(keys)}. {_HINT}")
        used.add(key)
        return key

    def pair(part: str) -> Part:
        x = needed(_ROWS, part)
        if not labelled:
            used.add(find(labels, part) or x)
            return Part(read(x), None, x)
        y = needed(labels, part)
        return Part(read(x), read(y), x, y)

    def texts(names: tuple[str, ...]) -> tuple[str, ...] | None:
        if (key := find(names)) is None:
            return None
        used.add(key)
        values = read(key).ravel().tolist()
        return tuple(v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v) for v in values)

    first = [part for part in ("train", "") if find(_ROWS, part)][:1]
    second = [part for part in _TESTS if find(_ROWS, part)][:1]
    parts = tuple(map(pair, first + second or [""]))
    class_names, feature_names = texts(_CLASS_NAMES) if labelled else None, texts(_FEATURE_NAMES)
    rows = parts[0].x
    assert not isinstance(rows, Sheet)
    if feature_names and len(feature_names) != (width := math.prod(rows.shape[1:])):
        raise InputError(f"{source} names {len(feature_names):,} features, but a row has {width:,}.")
    unused = [key for key in keys if key not in used]
    parts = tuple(replace(part, feature_names=feature_names) for part in parts)
    return Contents(parts, class_names, (f"Not read: {listed(unused)}.",) if unused else ())
