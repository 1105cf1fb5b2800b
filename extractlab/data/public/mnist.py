"""MNIST and its kin, from their four idx files, each gzipped or not."""

import gzip
import math
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from extractlab.data.dataset import Dataset
from extractlab.data.public.files import checked_labels, reading
from extractlab.rows.pictures import Image, Pictures

FASHION_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
DIGIT_NAMES = tuple("0123456789")
KANA_NAMES = ("o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo")
IMAGE = Image(1, 28, 28)
_UNSIGNED_BYTE = 8  # idx's code for the type of its values


def read_mnist(name: str, classes: tuple[str, ...], folder: Path) -> tuple[Dataset, Dataset]:
    return _read_part(folder, "train", name, classes), _read_part(folder, "t10k", name, classes)


def _read_part(folder: Path, part: str, name: str, classes: tuple[str, ...]) -> Dataset:
    with reading(path := _plain_or_gzipped(folder / f"{part}-images-idx3-ubyte")):
        images = _read_idx(path, dimensions=3)
        if images.shape[1:] != (IMAGE.height, IMAGE.width):
            raise ValueError(f"its images are not {IMAGE.height}×{IMAGE.width}")
    with reading(path := _plain_or_gzipped(folder / f"{part}-labels-idx1-ubyte")):
        y = checked_labels(_read_idx(path, dimensions=1), len(images), len(classes))
    return Dataset(torch.tensor(images).flatten(1), y, name, Pictures(IMAGE, are_bytes=True), classes)


def _plain_or_gzipped(path: Path) -> Path:
    return path if path.exists() else path.with_suffix(".gz")


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """Read an idx file of bytes. torchvision's reader takes neither gzip nor a folder of another name."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if data[:4] != bytes([0, 0, _UNSIGNED_BYTE, dimensions]):
        raise ValueError("it does not start as this kind of idx file does")
    shape = np.frombuffer(data, ">u4", count=dimensions, offset=4).tolist()
    values = np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions)
    if values.size != math.prod(shape):
        raise ValueError(f"it holds {values.size:,} values, and its header says {math.prod(shape):,}")
    return values.reshape(shape)
