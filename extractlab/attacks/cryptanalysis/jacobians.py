"""The Jacobians of the known layers at many points, kept as weights and activation patterns.

Written out, each would take r x m numbers. Here a point takes one number for each neuron, and products with
all the Jacobians are a few matrix products.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import identity


@dataclass(frozen=True)
class Jacobians:
    """The derivatives of m features by the subspace's r coordinates, at n points. Each is (r, m)."""

    points: Tensor  # (n, r)
    weights: tuple[Tensor, ...] = ()  # per layer, (units, inputs). With none, each Jacobian is the identity
    gains: tuple[Tensor, ...] = ()  # per layer, (n, units)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Tensor | slice) -> "Jacobians":
        return Jacobians(self.points[rows], self.weights, tuple(gain[rows] for gain in self.gains))

    @property
    def rank(self) -> int:
        return self.points.shape[1]

    @property
    def features(self) -> int:
        return len(self.weights[-1]) if self.weights else self.rank

    def through(self, weights: Tensor) -> "Jacobians":
        """Those of a further linear layer."""
        ones = weights.new_ones(1, 1).expand(len(self), len(weights))
        return Jacobians(self.points, (*self.weights, weights), (*self.gains, ones))

    def scaled(self, gain: Tensor) -> "Jacobians":
        """With each feature of the last layer multiplied by its `gain`, (n, m) or (m,)."""
        return replace(self, gains=(*self.gains[:-1], self.gains[-1] * gain))

    def beside(self, other: "Jacobians") -> "Jacobians":
        """With the features of `other` after these. Both must have the same layers but for the last."""
        weights, gains = (self.weights[-1], other.weights[-1]), (self.gains[-1], other.gains[-1])
        return Jacobians(
            self.points, (*self.weights[:-1], torch.cat(weights)), (*self.gains[:-1], torch.cat(gains, 1))
        )

    def along(self, directions: Tensor) -> Tensor:
        """How the features change along `directions`, (n, q, r) or (q, r): (n, q, m)."""
        for weights, gain in zip(self.weights, self.gains, strict=True):
            directions = directions @ weights.T * gain[:, None]
        return directions.expand(len(self), -1, -1)

    def gradients(self, rows: Tensor) -> Tensor:
        """The gradients of `rows` over the features, (n, q, m) or (q, m): (n, q, r)."""
        for weights, gain in zip(self.weights[::-1], self.gains[::-1], strict=True):
            rows = (rows * gain[:, None]) @ weights
        return rows.expand(len(self), -1, -1)

    def dense(self) -> Tensor:
        """The Jacobians written out, (n, r, m). Call it on a few at a time."""
        if not self.weights:
            return identity(self.rank, self.points).expand(len(self), -1, -1)
        first = self.weights[0].T * self.gains[0][:, None]
        return Jacobians(self.points, self.weights[1:], self.gains[1:]).along(first)

    def grams(self) -> Tensor:
        """JᵀJ at each point, (n, m, m). Call it on a few at a time."""
        if not self.weights:
            return self.dense().clone()
        if len(self.weights) == 1:
            (weights,), (gain,) = self.weights, self.gains
            return (weights @ weights.T * gain[:, None]).mul_(gain[:, :, None])
        dense = self.dense()
        return dense.mT @ dense

    def summed_gram(self, scale: Tensor) -> Tensor:
        """The sum of JᵀJ over the points, with each J times its `scale`, (n,): (m, m)."""
        if not self.weights:
            return scale.square().sum() * identity(self.rank, self.points)
        scaled = self.scaled(scale[:, None])
        if len(self.weights) == 1:
            (weights,), (gain,) = scaled.weights, scaled.gains
            return weights @ weights.T * (gain.T @ gain)
        stacked = scaled.dense().flatten(0, 1)
        return stacked.T @ stacked
