"""Labelled rows, and the check that the labels fit a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.data.formats.contents import Table
from extractlab.errors import InputError
from extractlab.models.image import Image
from extractlab.models.schema import Schema, table_of

Names = tuple[str, ...] | None  # of classes or of features, where they have names


@dataclass(frozen=True)
class Dataset:
    """n labelled rows of d values, and what is known of their shape and names."""

    x: Tensor  # (n, d), the user's numbers in the user's order: float64, or uint8 for pictures
    y: Tensor  # (n,) int64
    name: str
    image: Image | None = None  # how a row is read, if it is a picture
    class_names: Names = None  # by label
    shape: tuple[int, ...] = ()  # of one row as stored, such as (32, 32, 3); () stands for (d,)
    feature_names: Names = None  # by column
    table: Table | None = None  # the columns of a table. Arrays have one only if they hold NaN

    @property
    def schema(self) -> Schema | None:
        """The columns, if any has categories or gaps."""
        return table_of(self.table.schema if self.table else None)

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Tensor) -> "Dataset":
        return replace(self, x=self.x[rows], y=self.y[rows])


@dataclass(frozen=True)
class Data:
    """All that a file, a folder or an object held."""

    rows: Dataset  # all of them, or the training part where there is a test part
    test: Dataset | None = None
    notes: tuple[str, ...] = ()  # what was assumed

    @property
    def parts(self) -> tuple[Dataset, ...]:
        return (self.rows,) if self.test is None else (self.rows, self.test)

    def changed(self, change: Callable[[Dataset], Dataset], *notes: str) -> "Data":
        """Return this data with `change` made to each part, and `notes` added."""
        test = None if self.test is None else change(self.test)
        return Data(change(self.rows), test, (*self.notes, *notes))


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
