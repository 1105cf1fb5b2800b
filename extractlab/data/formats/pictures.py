"""A folder of pictures for each class, as torchvision's ImageFolder reads it."""

import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageOps

from extractlab.data.formats.contents import MAX_PIXELS, Contents, Part, check_size, listed
from extractlab.errors import InputError

SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")  # Pillow hands some others to programs
_TRAIN, _TESTS = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_GREY = ("1", "L", "LA")

_LabelledFiles = list[tuple[Path, str]]  # each with its class


def read_pictures(folder: Path, labelled: bool) -> Contents:
    """Read uint8 rows of (C, H, W): grey if all pictures are, and else RGB. Classes are sorted as text."""
    roots, notes = _roots(folder, labelled)
    parts = [_files(root, labelled, notes) for root in roots]
    paths = [path for files in parts for path, _ in files]
    shape = _shape(paths, folder, notes)
    check_size(len(paths) * shape[0] * shape[1] * shape[2], f"The {len(paths):,} pictures in {folder}")
    names = sorted({name for files in parts for _, name in files})
    if labelled and all(map(str.isdecimal, names)) and names != sorted(names, key=int):
        notes.append(f"The folders are sorted as text, as ImageFolder sorts them: {listed(names)}.")
    loaded = tuple(
        Part(_pixels(files, shape), np.array([name for _, name in files], object) if labelled else None)
        for files in parts
    )
    return Contents(loaded, notes=tuple(notes))


def _hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def _roots(folder: Path, labelled: bool) -> tuple[list[Path], list[str]]:
    """Return the folders that hold the classes of each part, and notes on those that are not read."""
    below = {path.name.lower(): path for path in folder.iterdir() if path.is_dir() and not _hidden(path.name)}
    train, tests = ([below[name] for name in names if name in below] for names in (_TRAIN, _TESTS))
    # A class can be named train, as one of vehicles is. A part has folders of its own.
    train, tests = ([path for path in paths if _has_classes(path)] for paths in (train, tests))
    if roots := train[:1] + tests[:1]:
        unread = sorted(path.name for path in below.values() if path not in roots)
        read = f"Read from {' and '.join(root.name for root in roots)}."
        return roots, [f"{read} Not read: {listed(unread)}."] if unread else []
    if labelled and len(below) == 1 and _has_classes(only := next(iter(below.values()))):
        return _roots(only, labelled)  # as an archive unpacks
    return [folder], []


def _has_classes(folder: Path) -> bool:
    return any(path.is_dir() and not _hidden(path.name) for path in folder.iterdir())


def _files(root: Path, labelled: bool, notes: list[str]) -> _LabelledFiles:
    files: _LabelledFiles = []
    strays, empty = [], []
    for entry in sorted(path for path in root.iterdir() if not _hidden(path.name)):
        before = len(files)
        for path in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            if path.is_dir() or any(map(_hidden, path.relative_to(root).parts)):
                continue
            if path.suffix.lower() in SUFFIXES and (path != entry or not labelled):
                files.append((path, unicodedata.normalize("NFC", entry.name)))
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


def _shape(paths: list[Path], folder: Path, notes: list[str]) -> tuple[int, int, int]:
    """Return the (C, H, W) that all pictures share, from the files' headers."""
    sizes: dict[tuple[int, int], list[Path]] = {}
    grey = turned = 0
    for path in paths:
        with _opened(path) as picture:
            if picture.mode.startswith(("I", "F")):
                raise InputError(
                    f"{path} has more than 8 bits a channel. Give such pictures in an .npz file."
                )
            # PNG's own getexif decodes the whole picture.
            orientation = PIL.Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)
            swapped = (
                orientation in _SIDEWAYS and picture.format != "TIFF"
            )  # a TIFF's size is upright already
            sizes.setdefault(picture.size[::-1] if swapped else picture.size, []).append(path)
            grey += picture.mode in _GREY
            turned += orientation > 1
    if len(sizes) > 1:
        common = sorted(sizes.items(), key=lambda item: -len(item[1]))
        kinds = (f"{len(at):,} of {w}×{h} such as {at[0].relative_to(folder)}" for (w, h), at in common)
        raise InputError(
            f"The pictures in {folder} differ in size: {listed(kinds, 4)}. "
            "Resize and crop them as for the model's training."
        )
    if 0 < grey < len(paths):
        notes.append(f"{grey:,} of {len(paths):,} pictures are grey, and were converted to RGB.")
    if turned:
        notes.append(f"{turned:,} of {len(paths):,} pictures were turned upright, as their EXIF data says.")
    width, height = next(iter(sizes))
    return 1 if grey == len(paths) else 3, height, width


def _pixels(files: _LabelledFiles, shape: tuple[int, int, int]) -> np.ndarray:
    x = np.empty((len(files), *shape), np.uint8)
    for row, (path, _) in enumerate(files):
        with _opened(path) as picture:
            upright = (ImageOps.exif_transpose(picture) or picture).convert("L" if shape[0] == 1 else "RGB")
            x[row] = np.atleast_3d(np.asarray(upright)).transpose(2, 0, 1)
    return x


@contextmanager
def _opened(path: Path) -> Iterator[PIL.Image.Image]:
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels. Resize it to what the model takes."
    try:
        # Pillow warns of sizes that are refused here anyway, and of transparency that RGB drops.
        # Given a path, it maps an uncompressed TIFF into memory with its sides swapped if it is turned.
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
            PIL.Image.open(file, formats=_FORMATS) as picture,
        ):
            if picture.width * picture.height > MAX_PIXELS:
                raise InputError(too_large)
            yield picture
    except (InputError, PermissionError):
        raise
    except PIL.Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{path} is damaged or not a picture. Replace or remove it.") from error
