"""Labelled rows, and the check that the labels fit a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.data.tables.sheet import RowPlaces
from extractlab.errors import InputError
from extractlab.rows.interface import Rows
from extractlab.rows.numbers import NUMBERS

Names = tuple[str, ...] | None  # of classes, where they have names


@dataclass(frozen=True)
class Dataset:
    """n labelled rows of d values, and what those values stand for."""

    x: Tensor  # (n, d): float64, or uint8 for pictures
    y: Tensor  # (n,) int64
    name: str
    inputs: Rows = NUMBERS  # what a row is
    class_names: Names = None  # by label

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Tensor) -> "Dataset":
        return replace(self, x=self.x[rows].contiguous(), y=self.y[rows])


@dataclass(frozen=True)
class Data:
    """All that a file, a folder or an object held."""

    rows: Dataset  # all of them, or the training part where there is a test part
    test: Dataset | None = None
    notes: tuple[str, ...] = ()  # what was assumed
    origin: RowPlaces | None = None  # of a table's rows

    @property
    def parts(self) -> tuple[Dataset, ...]:
        return (self.rows,) if self.test is None else (self.rows, self.test)

    def changed(self, change: Callable[[Dataset], Dataset], *notes: str) -> "Data":
        """Return this data with `change` made to each part, and `notes` added."""
        test = None if self.test is None else change(self.test)
        return replace(self, rows=change(self.rows), test=test, notes=(*self.notes, *notes))


def check_labels(data: Dataset, classes: int) -> None:
    """Refuse labels that a model of `classes` outputs cannot predict, or that are all the same."""
    if (highest := int(data.y.max())) >= classes:
        raise InputError(
            f"{data.name} has the label {highest}, but the model has {classes} classes. "
            f"Number the labels from 0 to {classes - 1}, in the order of the model's outputs."
        )
    if len(torch.unique(data.y)) < 2:
        raise InputError(
            f"Every row of {data.name} has the label {highest}. Give rows of two classes or more."
        )
