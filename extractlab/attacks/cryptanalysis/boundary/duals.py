"""The dual points and flat segments that walks observe, in the subspace's r coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TensorTable, reject, unit


@dataclass(frozen=True)
class Duals(TensorTable):
    """Points at which the boundary bends because one neuron switches."""

    point: Tensor  # (n, r)
    before: Tensor  # (n, r) the unit normals on either side
    after: Tensor
    plane_error: Tensor  # (n,) how far the neuron's unit gradient may lie off their plane, per coordinate
    point_error: Tensor  # (n,) how far the point may lie off the neuron's surface
    inferred: Tensor  # (n,) bool: `after` was derived from a known row, and only checked

    def plane(self) -> Tensor:
        """An orthonormal basis of the plane of the two normals, (n, 2, r): their mean, then the bend."""
        mean = unit(self.before + self.after)
        return torch.stack([mean, unit(reject(self.after - self.before, mean))], 1)


@dataclass(frozen=True)
class Segments(TensorTable):
    """Straight stretches of the boundary: no neuron that matters switches between `start` and `end`."""

    start: Tensor  # (n, r)
    end: Tensor
    normal: Tensor  # (n, r), from the first class to the second
    error: Tensor  # (n,) of the normal, per coordinate
    classes: Tensor  # (n, 2)
    chain: Tensor  # (n,) the same for all segments of one walk

    def middle(self) -> Tensor:
        return (self.start + self.end) / 2


@dataclass(frozen=True)
class Observations:
    """The dual points and the flat segments of some walks."""

    duals: Duals
    segments: Segments

    @classmethod
    def empty(cls, rank: int, like: Tensor) -> "Observations":
        vectors, numbers = like.new_zeros(0, rank), like.new_zeros(0)
        return cls(
            Duals(vectors, vectors, vectors, numbers, numbers, numbers.bool()),
            Segments(vectors, vectors, vectors, numbers, like.new_zeros(0, 2).long(), numbers.long()),
        )

    @classmethod
    def join(cls, parts: Sequence["Observations"]) -> "Observations":
        return cls(
            Duals.join([part.duals for part in parts]), Segments.join([part.segments for part in parts])
        )
