"""CIFAR-10 and CIFAR-100, in their binary or their Python version.

The Python version is pickled. It is read without looking up any name that a file asks for, so it can run
no code, not even NumPy's.
"""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extractlab.data.dataset import Dataset
from extractlab.data.public.files import checked_labels, reading
from extractlab.models.image import Image

IMAGE = Image(3, 32, 32)


@dataclass(frozen=True)
class _Layout:
    """The files and keys of one CIFAR data set."""

    name: str
    classes: int
    train: tuple[str, ...]  # the binary version's files add .bin
    test: str
    label_bytes: int  # before each image in the binary version; the last is the label
    names_text: str  # the binary version's class names
    names_pickle: str
    prefix: bytes  # of the keys for labels and their names


_CIFAR10 = _Layout(
    name="CIFAR-10",
    classes=10,
    train=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test="test_batch",
    label_bytes=1,
    names_text="batches.meta.txt",
    names_pickle="batches.meta",
    prefix=b"",
)
_CIFAR100 = _Layout(
    name="CIFAR-100",
    classes=100,
    train=("train",),
    test="test",
    label_bytes=2,
    names_text="fine_label_names.txt",
    names_pickle="meta",
    prefix=b"fine_",
)


def read_cifar10(folder: Path) -> tuple[Dataset, Dataset]:
    return _read(folder, _CIFAR10)


def read_cifar100(folder: Path) -> tuple[Dataset, Dataset]:
    return _read(folder, _CIFAR100)


def _read(folder: Path, layout: _Layout) -> tuple[Dataset, Dataset]:
    binary = any((folder / f"{file}.bin").exists() for file in layout.train)
    with reading(path := folder / (layout.names_text if binary else layout.names_pickle)):
        encoded = path.read_bytes().split() if binary else _unpickle(path)[layout.prefix + b"label_names"]
        names = tuple(name.decode() for name in encoded)
        if len(names) != layout.classes:
            raise ValueError(f"it names {len(names)} classes, not {layout.classes}")

    def part(*files: str) -> Dataset:
        read = _binary_batch if binary else _python_batch
        x, y = zip(*(read(folder / file, layout) for file in files), strict=True)
        return Dataset(torch.cat(x), torch.cat(y), layout.name, IMAGE, names)

    return part(*layout.train), part(layout.test)


def _binary_batch(stem: Path, layout: _Layout) -> tuple[Tensor, Tensor]:
    with reading(path := stem.with_suffix(".bin")):
        values, length = np.fromfile(path, np.uint8), layout.label_bytes + IMAGE.size
        if values.size % length:
            raise ValueError("it ends within an image")
        records = values.reshape(-1, length)
        y = checked_labels(records[:, layout.label_bytes - 1], len(records), layout.classes)
    return torch.from_numpy(records[:, layout.label_bytes :]), y


def _python_batch(path: Path, layout: _Layout) -> tuple[Tensor, Tensor]:
    with reading(path):
        batch = _unpickle(path)
        _, shape, dtype, fortran_order, data = batch[b"data"].state
        if dtype.arguments[0] != b"u1" or fortran_order or shape[1:] != (IMAGE.size,):
            raise ValueError(f"its images are not rows of {IMAGE.size:,} bytes")
        x = torch.tensor(np.frombuffer(data, np.uint8).reshape(shape))
        return x, checked_labels(batch[layout.prefix + b"labels"], len(x), layout.classes)


class _ArrayStub:
    """Stands in for an array or its type, and only keeps what the file says of it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _PlainUnpickler(pickle.Unpickler):
    _ARRAY_PARTS = frozenset({"numpy.core.multiarray._reconstruct", "numpy.ndarray", "numpy.dtype"})

    def find_class(self, module: str, name: str) -> type[_ArrayStub]:
        if f"{module}.{name}" not in self._ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no CIFAR file does")
        return _ArrayStub


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _PlainUnpickler(file, encoding="bytes").load()
