"""Small tensor tools that every stage uses: seeded draws, unit vectors and tables of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from extractlab.devices import to_device

BATCH_NUMBERS = 2**21  # in a tensor that is worked on in batches: 16 MB
TINY = 1e-300  # keeps a division by an exact zero finite, and changes no other


class Draws:
    """Random numbers that depend on the key alone, so they are the same on every device and worker."""

    def __init__(self, *key: int, device: torch.device | str = "cpu") -> None:
        self._generator = np.random.default_rng(key)
        self._device = device

    def normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._generator.standard_normal(shape)).to(self._device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._generator.random(shape)).to(self._device)

    def integers(self, limit: int, count: int) -> Tensor:
        return torch.from_numpy(self._generator.integers(limit, size=count)).to(self._device)

    def shuffled(self, items: Tensor) -> Tensor:
        return items[torch.from_numpy(self._generator.permutation(len(items))).to(items.device)]


@dataclass(frozen=True)
class TensorTable:
    """A dataclass of tensors that share their first axis, and are indexed and joined together."""

    def columns(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(**{name: column[rows] for name, column in self.columns().items()})

    def to(self, device: torch.device | str) -> Self:
        return type(self)(**{name: to_device(column, device) for name, column in self.columns().items()})

    def put(self, rows: Tensor, other: Self) -> Self:
        """A copy of the table with `other` in place of the given rows."""
        new = other.columns()
        return type(self)(**{name: old.index_put((rows,), new[name]) for name, old in self.columns().items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = [part.columns() for part in parts]
        return cls(**{name: torch.cat([part[name] for part in columns]) for name in columns[0]})


def unit(vectors: Tensor) -> Tensor:
    """Each vector along the last axis, scaled to length 1. Zero stays zero."""
    return vectors / vectors.norm(dim=-1, keepdim=True).clamp_min(TINY)


def dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1)


def reject(vectors: Tensor, normals: Tensor) -> Tensor:
    """The (..., d) `vectors` less their part along the unit `normals`."""
    return vectors - dot(vectors, normals)[..., None] * normals


def where(mask: Tensor) -> Tensor:
    """The indices at which a one-dimensional mask holds."""
    return mask.nonzero()[:, 0]


def add_at(totals: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Add each of `values` to its row of `totals`, in place. On CUDA, `index_add_` sums in any order."""
    return totals.index_put_((rows,), values, accumulate=True)


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def batches(count: int, numbers_each: int, most: int = BATCH_NUMBERS) -> list[slice]:
    """Cut `count` items into batches of at most `most` numbers, or one item. None make one empty batch."""
    size = max(1, most // max(1, numbers_each))
    return [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]


def sample_directions(count: int, dim: int, like: Tensor) -> Tensor:
    """Up to `count` fixed orthogonal rows, such that a vector's products with them have about its length."""
    if dim <= count:
        return identity(dim, like)
    return _sample_directions(count, dim).to(like.device)


@cache
def _sample_directions(count: int, dim: int) -> Tensor:
    return torch.linalg.qr(Draws(0).normal(dim, count)).Q.T * (dim / count) ** 0.5
