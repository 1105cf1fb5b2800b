"""Labelled rows, and the check that the labels fit a model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.errors import InputError


@dataclass(frozen=True)
class Dataset:
    x: Tensor  # (n, d) float64, as the model takes it
    y: Tensor  # (n,) int64
    name: str

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Tensor) -> "Dataset":
        return Dataset(self.x[rows], self.y[rows], self.name)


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
