"""Gauss–Newton steps on the logistic loss of labels, for a dense student of ReLU.

A label's gradient is so noisy that descent leaves several times the error that the labels allow. These steps
use all the labels at once. They move the units that a student has, and find no new ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad, softplus

from extractlab.attacks.fitting.student.answers import Labels
from extractlab.attacks.fitting.student.network import Network
from extractlab.attacks.fitting.student.valleys import ValleyPreconditioner
from extractlab.attacks.gauss_newton.curvature import Preconditioner
from extractlab.attacks.gauss_newton.jacobian import PullJacobian
from extractlab.attacks.gauss_newton.solver import gauss_newton_step

BATCH_ROWS = 4096
NO_PULL = 8.0  # log-units of margin, beyond which a label adds nothing to the gradient
LEAST_BEND = 0.04  # of a label's loss, which is 0.25 on the boundary. With less, it is left out of JᵀJ
MOST_ROWS_PER_WEIGHT, PRECONDITIONING_ROWS = 7, 4000  # of JᵀJ. If there are more, a sample stands for them
ITERATIONS = 10  # of conjugate gradients. The valleys are curved, so more steps gain more than longer ones
STEPS_PER_PRECONDITIONER = 4
FIRST_DAMPING, LEAST_DAMPING = 20.0, 1.0  # times the prior's strength
MOMENTUM = 0.8
LENGTHS = (1.0, 0.5, 0.25, 0.1)  # of a step, which are tried in turn
SOFTENING = 0.01  # of the prior's knee: a length below which the prior is a parabola


@dataclass(frozen=True)
class UnitPrior:
    """A cost in log-units for the length of each unit's weights in, and again for those out.

    It is a group lasso up to the `knee`, and grows by the logarithm from there. So it erases the units that
    fit noise, and hardly pulls on the victim's.
    """

    strength: float
    knee: float

    def cost(self, network: Network) -> float:
        lengths = torch.cat([each for pair in self._lengths(network) for each in pair])
        return self.strength * self.knee * float((lengths / self.knee).log1p().sum())

    def stiffness(self, network: Network) -> list[Tensor]:
        """For each weight, the curvature of the parabola about 0 that touches the cost."""
        found = [torch.zeros_like(layer) for layer in network.layers]
        for depth, pair in enumerate(self._lengths(network)):
            into, out = (self.strength / (length * (1 + length / self.knee)) for length in pair)
            found[depth][:-1] += into
            found[depth + 1][:-1] += out[:, None]
        return found

    def _lengths(self, network: Network) -> list[tuple[Tensor, Tensor]]:
        soft = network.layers[0].new_tensor(SOFTENING * self.knee)
        return [
            (into[:-1].norm(dim=0).hypot(soft), out[:-1].norm(dim=1).hypot(soft))
            for into, out in pairwise(network.layers)
        ]


def margins(network: Network, labels: Labels) -> Tensor:
    """By how many log-units each label is ahead of its closest rival, (n,)."""
    batches = zip(labels.x.split(BATCH_ROWS), labels.y.split(BATCH_ROWS), strict=True)
    return labels.sharpness * torch.cat([_ahead(network(x), y)[0] for x, y in batches])


def logistic_loss(ahead: Tensor) -> float:
    """The sum over labels with these margins."""
    return float(softplus(-ahead.clamp(max=4 * NO_PULL)).double().sum())


def refined(network: Network, labels: Labels, prior: UnitPrior, steps: int) -> Network:
    """The network after up to so many steps, in float32.

    Each starts a little further on than the last one ended, since few iterations do not follow a valley far.
    """
    network = network.to(torch.float32)

    def at(weights: Tensor) -> _Candidate:
        moved = network.with_layers(_matrices(weights, network))
        ahead = margins(moved, labels)
        return _Candidate(weights, moved, ahead, logistic_loss(ahead) + prior.cost(moved))

    best = start = at(_flat(network.layers))
    damping, precondition = FIRST_DAMPING, None
    for index in range(steps):
        problem = _Quadratic(start.network, labels, start.ahead, prior, damping)
        if not problem.rows:
            break
        if precondition is None or index % STEPS_PER_PRECONDITIONER == 0:
            precondition = problem.preconditioner()
        step = problem.solution(precondition)
        for length in LENGTHS:
            if (gain := start.cost - (trial := at(start.weights + length * step)).cost) > 0:
                break
        promised = -float(problem.gradient @ step) / 2
        damping *= 3 if length < 1 or not gain > 0.25 * promised else 0.4 if gain > 0.6 * promised else 1
        damping = max(LEAST_DAMPING, damping)
        if trial.cost < best.cost:
            best, start = trial, at(best.weights.lerp(trial.weights, 1 + MOMENTUM))
        else:
            start = best
    return best.network


@dataclass(frozen=True)
class _Candidate:
    weights: Tensor
    network: Network
    ahead: Tensor  # the labels' margins
    cost: float


class _Quadratic:
    """The cost around a network, to second order in the margins."""

    def __init__(
        self, network: Network, labels: Labels, ahead: Tensor, prior: UnitPrior, damping: float
    ) -> None:
        doubt = torch.sigmoid(-ahead.clamp(max=2 * NO_PULL))
        # Far on the wrong side the loss is straight, and a step would overshoot without a bend.
        bend = torch.maximum(doubt * (1 - doubt), (ahead < 0) * doubt / (4 + 2 * ahead.abs()))
        (bent,), (pulling,) = torch.where((bend > LEAST_BEND) | (ahead < 0)), torch.where(ahead < NO_PULL)
        stiffness = prior.stiffness(network)
        self.gradient = _flat(stiffness) * _flat(network.layers)
        for rows in pulling.split(BATCH_ROWS):
            parts = _factors(network, labels[rows], -labels.sharpness * doubt[rows])
            self.gradient += _flat([x.T @ pull for pull, x in parts])
        self._network, self._labels, self._bend, self._bent = network, labels, bend, bent
        self.rows = len(bent)
        self._ridges = [each + damping * prior.strength for each in stiffness]

    def preconditioner(self) -> Preconditioner:
        network, sample = self._network, self._sample(PRECONDITIONING_ROWS)
        inverse = ValleyPreconditioner(network, sample, self._ridges)
        return lambda vector: _flat(inverse(_matrices(vector, network)))

    def solution(self, precondition: Preconditioner) -> Tensor:
        """About the step to its minimum."""
        sample, ridge = self._sample(MOST_ROWS_PER_WEIGHT * self._network.parameters), _flat(self._ridges)
        residuals = ridge.new_zeros(len(sample[0][0]))
        return gauss_newton_step(
            PullJacobian(sample), residuals, ridge, precondition, ITERATIONS, 1e-3, gradient=self.gradient
        )[0]

    def _sample(self, most: int) -> list[tuple[Tensor, Tensor]]:
        """The factors of a Jacobian of at most so many rows, whose JᵀJ stands for that of all."""
        count = min(most, self.rows)
        rows = self._bent[torch.arange(count, device=self._bent.device) * self.rows // count]
        weights = self._labels.sharpness * (self._bend[rows] * self.rows / len(rows)).sqrt()
        return _factors(self._network, self._labels[rows], weights)


def _ahead(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's lead over its closest rival, and that rival."""
    best, rival = logits.scatter(1, y[:, None], -torch.inf).max(dim=1)
    return logits.gather(1, y[:, None])[:, 0] - best, rival


def _factors(network: Network, labels: Labels, weights: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each layer, the pulls of the labels' leads times their `weights`, and its inputs with a 1."""
    inputs, values = network.trace(labels.x)
    rival = _ahead(values[-1], labels.y)[1]
    pulls = [(one_hot(labels.y, network.classes) - one_hot(rival, network.classes)) * weights[:, None]]
    for layer, hidden in zip(network.layers[:0:-1], inputs[:0:-1], strict=True):
        pulls.insert(0, (pulls[0] @ layer[:-1].T).mul_(hidden.sign()))
    return [(pull, pad(x, (0, 1), value=1.0)) for pull, x in zip(pulls, inputs, strict=True)]


def _flat(layers: Sequence[Tensor]) -> Tensor:
    return torch.cat([layer.T.flatten() for layer in layers])


def _matrices(vector: Tensor, network: Network) -> list[Tensor]:
    pieces = vector.split([layer.numel() for layer in network.layers])
    return [piece.view(layer.T.shape).T for piece, layer in zip(pieces, network.layers, strict=True)]
