"""The layers recovered so far, as a map from the subspace to features, with its uncertainty."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import (
    Draws,
    TensorTable,
    batches,
    identity,
    sample_directions,
    unit,
    where,
)
from extractlab.attacks.cryptanalysis.jacobians import Jacobians

# The constant feature that carries the bias. Weights are about 1, and a bias is a few times that.
BIAS = 4.0
# A neuron this many standard errors from zero is known to be on that side.
SURE = 5.0
# Within this many, its state counts as doubt. Errors are overstated, and a larger margin leaves few points to
# use.
UNSURE = 1.5
# The errors of gradients are tracked along this many fixed random directions, not along all r, and their
# lengths along a few more.
ERROR_PROBES, LENGTH_PROBES = 2, 12
# A row's spread with more columns than the first number is reduced to the second, which keeps its size.
FULL_SPREAD, SKETCHED_SPREAD = 40, 12
NEGLIGIBLE = 1e-5  # a row's total error, below which it is not worked out point by point


@dataclass(frozen=True)
class EstimatedLayer:
    """A recovered layer with its errors: n units over m features and the constant.

    The last `persistent` units have no activation.
    """

    rows: Tensor  # (n, m + 1)
    spread: Tensor  # (n, m + 1, q): a row's error is its spread times q unit Gaussians
    persistent: int = 0

    @property
    def switching(self) -> int:
        return len(self.rows) - self.persistent

    @property
    def is_open(self) -> bool:
        """Whether the persistent units pass all inputs through."""
        return self.persistent == self.rows.shape[1] - 1

    @classmethod
    def passing_on(cls, features: Tensor) -> "EstimatedLayer":
        """The layer that only hands on its inputs, which are like `features`, (n, m)."""
        size = features.shape[1]
        return cls(identity(size + 1, features)[:-1], features.new_zeros(size, size + 1, 1), size)

    def without_errors(self) -> "EstimatedLayer":
        return replace(self, spread=self.spread.new_zeros(*self.rows.shape, 0))


@dataclass(frozen=True)
class LocalFeatures(TensorTable):
    """m features at each of n points, as affine functions of the point within its linear region."""

    value: Tensor  # (n, m)
    jacobian: Jacobians
    squared_length: Tensor  # (n, m) of each feature's gradient. Past the first layer, an estimate
    value_variance: Tensor  # (n, m)
    gradient_variance: Tensor  # (n, m), per coordinate

    @classmethod
    def at(cls, points: Tensor) -> "LocalFeatures":
        """The coordinates themselves, which are the features of the first layer."""
        zeros, ones = (points.new_full((1, 1), value).expand_as(points) for value in (0.0, 1.0))
        return cls(points, Jacobians(points), ones, zeros, zeros)

    @property
    def is_input(self) -> bool:
        """Whether these are still the coordinates that `at` gave."""
        return not self.jacobian.weights

    def through(self, layer: EstimatedLayer) -> "LocalFeatures":
        """The layer's pre-activations."""
        weights, rank = layer.rows[:, :-1], self.jacobian.rank
        jacobian = self.jacobian.through(weights)
        value_variance = self.value_variance @ weights.T**2
        gradient_variance = self.gradient_variance @ weights.T**2
        doubtful = layer.spread[: layer.switching] if layer.is_open else layer.spread
        own = self._own_variances(doubtful)
        value_variance[:, : len(doubtful)] += own[:, 0]
        gradient_variance[:, : len(doubtful)] += own[:, 1:].sum(1)
        if self.is_input:
            lengths = weights.square().sum(1).expand_as(value_variance)
        else:
            probes = sample_directions(LENGTH_PROBES, rank, weights)
            parts = batches(len(self), LENGTH_PROBES * max(rank, *layer.rows.shape))
            lengths = torch.cat([jacobian[part].along(probes).square().sum(1) for part in parts])
        values = with_bias(self.value) @ layer.rows.T
        return LocalFeatures(values, jacobian, lengths, value_variance, gradient_variance)

    def _own_variances(self, spread: Tensor) -> Tensor:
        """What the errors of u rows add to their values and slopes along the probes: (n, 1 + probes, u)."""
        rank, device = self.jacobian.rank, spread.device
        probes = Draws(0, device=device).normal(ERROR_PROBES, rank) / (rank * ERROR_PROBES) ** 0.5
        slopes = torch.nn.functional.pad(self.jacobian.along(probes), (0, 1))
        both = torch.cat([with_bias(self.value)[:, None], slopes], 1).flatten(0, 1)
        # Errors that are too small to matter are estimated from the row's total, which is far cheaper.
        totals = torch.linalg.vector_norm(spread, dim=(1, 2)).square()
        own = both.square().mean(1, keepdim=True) * totals
        if len(large := where(totals > NEGLIGIBLE**2)):
            columns = sketched(spread)[large].transpose(0, 1).flatten(1)
            for part in batches(len(both), columns.shape[1]):
                errors = (both[part] @ columns).unflatten(1, (len(large), -1))
                own[part, large] = torch.linalg.vector_norm(errors, dim=2).square()
        return own.view(len(self), 1 + ERROR_PROBES, len(totals))

    def signed(self, signs: Tensor) -> "LocalFeatures":
        """These pre-activations, each times its sign, (m,)."""
        return replace(self, value=self.value * signs, jacobian=self.jacobian.scaled(signs))

    def activated(self, layer: EstimatedLayer, slope: float) -> "LocalFeatures":
        """The outputs, for the pre-activations of `layer`. A neuron that may be on passes its doubt on."""
        gain = gains(self.value, layer, slope)
        unsure = self.value.square() < UNSURE**2 * self.value_variance
        passed = torch.where(unsure, 1.0, gain**2)
        switched = unsure & (gains(-self.value, layer, slope) != gain)
        return LocalFeatures(
            self.value * gain,
            self.jacobian.scaled(gain),
            self.squared_length * gain**2,
            self.value_variance * passed,
            self.gradient_variance * passed + switched * self.squared_length / self.jacobian.rank,
        )

    def beside(self, other: "LocalFeatures") -> "LocalFeatures":
        """These features followed by the `other` ones, which read the same inputs at the same points."""
        return LocalFeatures(
            torch.cat([self.value, other.value], 1),
            self.jacobian.beside(other.jacobian),
            torch.cat([self.squared_length, other.squared_length], 1),
            torch.cat([self.value_variance, other.value_variance], 1),
            torch.cat([self.gradient_variance, other.gradient_variance], 1),
        )

    def doubt(self) -> Tensor:
        """The relative error of the gradients at each point: (n,)."""
        size = self.squared_length.sum(1)
        return torch.where(size > 0, (self.gradient_variance.sum(1) / size).sqrt(), torch.inf)


@dataclass(frozen=True)
class Prefix:
    """The first few layers of the victim, as a map from (n, r) points to (n, m) features."""

    layers: tuple[EstimatedLayer, ...] = ()
    slope: float = 0.0

    def features(self, points: Tensor) -> Tensor:
        for layer in self.layers:
            points = with_bias(points) @ layer.rows.T
            points = points * gains(points, layer, self.slope)
        return points


def sketched(spread: Tensor) -> Tensor:
    """A `spread` with few columns that gives every feature vector about the same error."""
    if spread.shape[-1] <= FULL_SPREAD:
        return spread
    return spread @ unit(sample_directions(SKETCHED_SPREAD, spread.shape[-1], spread).T)


def with_bias(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(features, (0, 1), value=BIAS)


def gains(preactivations: Tensor, layer: EstimatedLayer, slope: float) -> Tensor:
    """The activation's derivative for each unit."""
    gain = torch.where(preactivations > 0, 1.0, preactivations.new_tensor(slope))
    gain[..., layer.switching :] = 1.0
    return gain
