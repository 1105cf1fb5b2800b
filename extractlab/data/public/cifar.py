"""CIFAR-10 and CIFAR-100: the Python version through torchvision, and the binary version, which it lacks.

The Python version is pickled. torchvision unpickles a file only once it has the published checksum.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from extractlab.data.dataset import Dataset
from extractlab.data.public.files import checked_labels, reading
from extractlab.rows.pictures import Image, Pictures

IMAGE = Image(3, 32, 32)


@dataclass(frozen=True)
class Cifar:
    """One CIFAR data set, and the files of its binary version."""

    classes: int
    train: tuple[str, ...]
    test: str
    names: str
    label_bytes: int  # before each image. The last of them is the label

    def read(self, folder: Path) -> tuple[Dataset, Dataset]:
        """Return the training and test rows of whichever version `folder` holds."""
        read = self._binary if any((folder / file).exists() for file in self.train) else self._pickled
        return read(folder, train=True), read(folder, train=False)

    def _pickled(self, folder: Path, train: bool) -> Dataset:
        from torchvision import datasets  # slow to import

        # torchvision would look in a subfolder with the archive's name, which the user's need not have.
        reader = type("Cifar", (getattr(datasets, f"CIFAR{self.classes}"),), {"base_folder": ""})
        with reading(folder):
            try:
                data = reader(folder, train=train)
            except RuntimeError as error:
                raise ValueError("a file is missing, or does not have the published checksum") from error
        x = torch.from_numpy(data.data).permute(0, 3, 1, 2).flatten(1)
        return Dataset(
            x,
            torch.tensor(data.targets),
            f"CIFAR-{self.classes}",
            Pictures(IMAGE, are_bytes=True),
            tuple(data.classes),
        )

    def _binary(self, folder: Path, train: bool) -> Dataset:
        with reading(path := folder / self.names):
            names = tuple(path.read_text("utf-8").split())
            if len(names) != self.classes:
                raise ValueError(f"it names {len(names)} classes, not {self.classes}")
        x, y = zip(
            *(self._batch(folder / file) for file in (self.train if train else [self.test])), strict=True
        )
        return Dataset(
            torch.cat(x), torch.cat(y), f"CIFAR-{self.classes}", Pictures(IMAGE, are_bytes=True), names
        )

    def _batch(self, path: Path) -> tuple[Tensor, Tensor]:
        with reading(path):
            values, length = np.fromfile(path, np.uint8), self.label_bytes + IMAGE.size
            if values.size % length:
                raise ValueError("it ends within an image")
            records = values.reshape(-1, length)
            y = checked_labels(records[:, self.label_bytes - 1], len(records), self.classes)
        return torch.from_numpy(records[:, self.label_bytes :]), y


CIFAR10 = Cifar(
    10, tuple(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin", "batches.meta.txt", 1
)
CIFAR100 = Cifar(100, ("train.bin",), "test.bin", "fine_label_names.txt", 2)
