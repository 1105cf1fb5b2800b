"""A folder of pictures for each class, as torchvision's ImageFolder reads it."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import PIL.Image

from extractlab.data.formats.contents import Contents, Part, check_size
from extractlab.data.names import listed
from extractlab.errors import InputError
from extractlab.rows.photos import MAX_PIXELS, Resize, opened, orientation, pixels

SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
_TRAIN, _TESTS = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_GREY = ("1", "L", "LA")

_LabelledFiles = list[tuple[Path, str]]  # each with its class


def read_pictures(folder: Path, labelled: bool, resize: Resize | None = None) -> Contents:
    """Read uint8 rows of (C, H, W): grey if all pictures are, and else RGB. Classes are sorted as text."""
    roots, notes = _roots(folder, labelled)
    parts = [_files(root, labelled, notes) for root in roots]
    paths = [path for files in parts for path, _ in files]
    shape = _shape(paths, folder, resize, notes)
    check_size(len(paths) * shape[0] * shape[1] * shape[2], f"The {len(paths):,} pictures in {folder}")
    names = sorted({name for files in parts for _, name in files})
    if labelled and all(map(str.isdecimal, names)) and names != sorted(names, key=int):
        notes.append(f"The folders are sorted as text, as ImageFolder sorts them: {listed(names)}.")
    notes += [f"The pictures were {resize}."] if resize else []
    loaded = tuple(
        Part(
            _pixels(files, shape, resize), np.array([name for _, name in files], object) if labelled else None
        )
        for files in parts
    )
    return Contents(loaded, notes=tuple(notes), are_resized=resize is not None)


def _hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def _roots(folder: Path, labelled: bool) -> tuple[list[Path], list[str]]:
    """Return the folders that hold the classes of each part, and notes on those that are not read."""
    below = {path.name.lower(): path for path in folder.iterdir() if path.is_dir() and not _hidden(path.name)}
    train, tests = ([below[name] for name in names if name in below] for names in (_TRAIN, _TESTS))
    # A class can be named train, as one of vehicles is. A part has folders of its own.
    train, tests = ([path for path in paths if _has_classes(path)] for paths in (train, tests))
    if labelled and train:  # competitions keep their test pictures in one folder, such as "unknown"
        tests = [path for path in tests if len(_classes(path)) > 1 or _classes(path) <= _classes(train[0])]
    if roots := train[:1] + tests[:1]:
        unread = sorted(path.name for path in below.values() if path not in roots)
        read = f"Read from {' and '.join(root.name for root in roots)}."
        return roots, [f"{read} Not read: {listed(unread)}."] if unread else []
    if labelled and len(below) == 1 and _has_classes(only := next(iter(below.values()))):
        return _roots(only, labelled)  # as an archive unpacks
    return [folder], []


def _has_classes(folder: Path) -> bool:
    return bool(_classes(folder))


def _classes(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_dir() and not _hidden(path.name)}


def _class_name(folder: Path) -> str:
    """A folder's name need not be valid text. Its other bytes are shown as escapes."""
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="backslashreplace"))


def _files(root: Path, labelled: bool, notes: list[str]) -> _LabelledFiles:
    files: _LabelledFiles = []
    strays, empty = [], []
    for entry in sorted(path for path in root.iterdir() if not _hidden(path.name)):
        before = len(files)
        for path in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            if path.is_dir() or any(map(_hidden, path.relative_to(root).parts)):
                continue
            if path.suffix.lower() in SUFFIXES and (path != entry or not labelled):
                files.append((path, _class_name(entry)))
            else:
                strays.append(path.relative_to(root))
        if entry.is_dir() and len(files) == before:
            empty.append(entry.name)
    if not files:
        raise InputError(
            f"{root} has no rows. Give it a folder of pictures for each class: {listed(sorted(SUFFIXES))}."
        )
    if strays:
        notes.append(
            f"In {root.name}, these are not pictures of a class, and were skipped: {listed(strays, 5)}."
        )
    if empty:
        notes.append(f"In {root.name}, these folders hold no pictures, and were skipped: {listed(empty)}.")
    return files


def _shape(paths: list[Path], folder: Path, resize: Resize | None, notes: list[str]) -> tuple[int, int, int]:
    """Return the (C, H, W) that all pictures share, from the files' headers."""
    sizes: dict[tuple[int, int], list[Path]] = {}
    coloured, turned = list[Path](), 0
    for path in paths:
        with _opened(path) as picture:
            turn = orientation(picture)
            swapped = turn in _SIDEWAYS and picture.format != "TIFF"  # whose size is upright already
            sizes.setdefault(picture.size[::-1] if swapped else picture.size, []).append(path)
            coloured += [] if picture.mode in _GREY else [path]
            turned += turn > 1
    if len(sizes) > 1 and resize is None:
        common = sorted(sizes.items(), key=lambda item: -len(item[1]))
        kinds = (f"{len(at):,} of {w}×{h} such as {at[0].relative_to(folder)}" for (w, h), at in common)
        raise InputError(
            f"The pictures in {folder} differ in size: {listed(kinds, 4)}. "
            "Give the model's size, such as --size 224, or --size 256:224 to scale and then crop."
        )
    channels, grey = (resize and resize.channels) or (3 if coloured else 1), len(paths) - len(coloured)
    if grey and channels == 3:
        odd = f", unlike {coloured[0].relative_to(folder)}" if 0 < len(coloured) < grey else ""
        notes.append(f"{grey:,} of {len(paths):,} pictures are grey{odd}, and were converted to RGB.")
    if coloured and channels == 1:
        notes.append(
            f"{len(coloured):,} of {len(paths):,} pictures were converted to grey, as the model takes."
        )
    if turned:
        notes.append(f"{turned:,} of {len(paths):,} pictures were turned upright, as their EXIF data says.")
    width, height = (resize.width, resize.height) if resize else next(iter(sizes))
    return channels, height, width


def _pixels(files: _LabelledFiles, shape: tuple[int, int, int], resize: Resize | None) -> np.ndarray:
    x = np.empty((len(files), *shape), np.uint8)
    for row, (path, _) in enumerate(files):
        with _opened(path) as picture:
            x[row] = pixels(picture, shape[0], resize, path)
    return x


@contextmanager
def _opened(path: Path) -> Iterator[PIL.Image.Image]:
    # Given a path, Pillow maps an uncompressed TIFF into memory with its sides swapped if it is turned.
    with path.open("rb") as file, opened(file, path, most=MAX_PIXELS) as picture:
        yield picture
