"""The layers recovered so far, as a map from the subspace to features, with its uncertainty."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, TensorTable, identity, where

# The constant feature that carries the bias. Weights are about 1, and a bias is a few times that.
BIAS = 4.0
# A neuron this many standard errors from zero is known to be on that side.
SURE = 5.0
# Within this many, its state counts as doubt. Errors are overstated, and a larger margin leaves few points to
# use.
UNSURE = 1.5
# Errors of gradients are tracked along this many fixed random directions, not along all r.
ERROR_PROBES = 2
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

    def to(self, device: torch.device | str) -> "EstimatedLayer":
        return replace(self, rows=self.rows.to(device), spread=self.spread.to(device))


@dataclass(frozen=True)
class LocalFeatures(TensorTable):
    """m features at each of n points, as affine functions of the point within its linear region."""

    value: Tensor  # (n, m)
    gradient: Tensor  # (n, r, m)
    value_variance: Tensor  # (n, m)
    gradient_variance: Tensor  # (n, m), per coordinate

    @classmethod
    def at(cls, points: Tensor) -> "LocalFeatures":
        """The coordinates themselves, which are the features of the first layer."""
        count, rank = points.shape
        zeros = torch.zeros_like(points)
        return cls(points, identity(rank, points).expand(count, -1, -1), zeros, zeros)

    @property
    def is_input(self) -> bool:
        """Whether these are still the coordinates that `at` gave, with one identity for all points."""
        return len(self.gradient) > 1 and self.gradient.stride(0) == 0

    def through(self, layer: EstimatedLayer) -> "LocalFeatures":
        """The layer's pre-activations."""
        weights = layer.rows[:, :-1]
        count, rank, _ = self.gradient.shape
        probes = Draws(0, device=weights.device).normal(ERROR_PROBES, rank) / (rank * ERROR_PROBES) ** 0.5
        features = with_bias(self.value)
        slopes = torch.nn.functional.pad(probes @ self.gradient, (0, 1))
        value_variance = self.value_variance @ weights.T**2
        gradient_variance = self.gradient_variance @ weights.T**2
        both = torch.cat([features[:, None], slopes], 1).flatten(0, 1)
        doubtful = layer.spread[: layer.switching] if layer.is_open else layer.spread
        # Errors that are too small to matter are estimated from the row's total, which is far cheaper.
        totals = doubtful.square().sum((1, 2))
        own = (both.square().mean(1, keepdim=True) * totals).view(count, 1 + ERROR_PROBES, len(doubtful))
        for index in where(totals > NEGLIGIBLE**2).tolist():
            own[:, :, index] = (both @ doubtful[index]).norm(dim=1).square().view(count, 1 + ERROR_PROBES)
        value_variance[:, : len(doubtful)] += own[:, 0]
        gradient_variance[:, : len(doubtful)] += own[:, 1:].sum(1)
        return LocalFeatures(
            features @ layer.rows.T, self.gradient @ weights.T, value_variance, gradient_variance
        )

    def activated(self, layer: EstimatedLayer, slope: float) -> "LocalFeatures":
        """The outputs, for the pre-activations of `layer`. A neuron that may be on passes its doubt on."""
        gain = gains(self.value, layer, slope)
        unsure = self.value.square() < UNSURE**2 * self.value_variance
        passed = torch.where(unsure, 1.0, gain**2)
        switched = torch.where(unsure & (gains(-self.value, layer, slope) != gain), 1.0, 0.0)
        return LocalFeatures(
            self.value * gain,
            self.gradient * gain[:, None],
            self.value_variance * passed,
            self.gradient_variance * passed + switched * self.gradient.square().mean(1),
        )

    def beside(self, other: "LocalFeatures") -> "LocalFeatures":
        """These features followed by the `other` ones, at the same points."""
        theirs = other.columns()
        return LocalFeatures(
            **{name: torch.cat([ours, theirs[name]], -1) for name, ours in self.columns().items()}
        )

    def doubt(self) -> Tensor:
        """The relative error of the gradients at each point: (n,)."""
        size = self.gradient.square().sum((1, 2))
        return torch.where(size > 0, (self.gradient_variance.sum(1) / size).sqrt(), torch.inf)


@dataclass(frozen=True)
class Prefix:
    """The first few layers of the victim, as a map from (n, r) points to (n, m) features."""

    layers: tuple[EstimatedLayer, ...] = ()
    slope: float = 0.0

    def to(self, device: torch.device | str) -> "Prefix":
        return replace(self, layers=tuple(layer.to(device) for layer in self.layers))

    def features(self, points: Tensor) -> Tensor:
        for layer in self.layers:
            points = with_bias(points) @ layer.rows.T
            points = points * gains(points, layer, self.slope)
        return points

    def local(self, points: Tensor) -> LocalFeatures:
        local = LocalFeatures.at(points)
        for layer in self.layers:
            local = local.through(layer).activated(layer, self.slope)
        return local


def with_bias(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(features, (0, 1), value=BIAS)


def gains(preactivations: Tensor, layer: EstimatedLayer, slope: float) -> Tensor:
    """The activation's derivative for each unit."""
    gain = torch.where(preactivations > 0, 1.0, preactivations.new_tensor(slope))
    gain[..., layer.switching :] = 1.0
    return gain
