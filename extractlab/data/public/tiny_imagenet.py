"""Tiny-ImageNet, as its archive unpacks. The validation images are the test rows: the others lack labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL.Image
import torch

from extractlab.data.dataset import Dataset
from extractlab.data.public.files import reading
from extractlab.rows.pictures import Image, Pictures

IMAGE = Image(3, 64, 64)


def read_tiny_imagenet(folder: Path) -> tuple[Dataset, Dataset]:
    """Return the training and test rows, with classes in the order of their ids, as in ImageFolder."""
    with reading(path := folder / "wnids.txt"):
        labels = {wnid: label for label, wnid in enumerate(sorted(set(path.read_text("utf-8").split())))}
        if not labels:
            raise ValueError("it names no class")
    with reading(path := folder / "words.txt"):
        words = dict(fields[:2] for fields in _table(path))
        if unnamed := labels.keys() - words.keys():
            raise ValueError(f"it lacks the class {min(unnamed)}")
    names = tuple(words[wnid] for wnid in labels)
    with reading(path := folder / "val" / "val_annotations.txt"):
        answers = sorted((Path(file).name, wnid) for file, wnid, *_ in _table(path))
        if not answers or any(wnid not in labels for _, wnid in answers):
            raise ValueError("it is empty, or names a class that wnids.txt lacks")
    test = [(folder / "val" / "images" / file, labels[wnid]) for file, wnid in answers]
    by_class = _training_files([folder / "train" / wnid / "images" for wnid in labels])
    train = [(file, label) for label, files in enumerate(by_class) for file in files]
    return _decode(train, names), _decode(test, names)


def _training_files(folders: Sequence[Path]) -> list[list[Path]]:
    """Return each class's files. Classes are of one size, so an unpacking that stopped early shows."""
    # Names that start with a dot are what macOS leaves beside each file.
    by_class = [sorted(folder.glob("[!.]*.JPEG")) for folder in folders]
    most = max(map(len, by_class))
    for folder, files in zip(folders, by_class, strict=True):
        with reading(folder):
            if not files:
                raise FileNotFoundError(folder)
            if len(files) < most:
                raise ValueError(f"it holds {len(files)} images, and other classes have {most}")
    return by_class


def _table(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text("utf-8").splitlines() if line.strip()]


def _decode(files: Sequence[tuple[Path, int]], names: tuple[str, ...]) -> Dataset:
    x = np.empty((len(files), IMAGE.channels, IMAGE.height, IMAGE.width), np.uint8)
    for row, (path, _) in enumerate(files):
        with reading(path), PIL.Image.open(path, formats=["JPEG"]) as picture:
            if picture.size != (IMAGE.width, IMAGE.height):
                raise ValueError(f"it is not {IMAGE.width}×{IMAGE.height}")
            x[row] = np.asarray(picture.convert("RGB")).transpose(2, 0, 1)  # some are grey
    y = torch.tensor([label for _, label in files])
    return Dataset(torch.from_numpy(x).flatten(1), y, "Tiny-ImageNet", Pictures(IMAGE, are_bytes=True), names)
