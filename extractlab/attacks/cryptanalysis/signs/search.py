"""Which side of each neuron is on: a vote, then a search by replicas at several temperatures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, identity, unit
from extractlab.attacks.cryptanalysis.settings import SignSettings
from extractlab.attacks.cryptanalysis.signs.patches import Patches
from extractlab.models.training import one_thread


def vote(patches: Patches, weights: Tensor, settings: SignSettings) -> Tensor:
    """Guess ±1 for each of the (rows, m) `weights`: a neuron's share of a normal is larger where it is on."""
    rows = unit(weights) @ patches.axes
    gram = rows.mT @ rows + settings.slack * identity(rows.shape[2], rows)
    shares = unit((rows @ torch.linalg.solve(gram, patches.normal)[:, :, None])[:, :, 0]).square()
    above = (patches.values > 0).double()
    means = [(shares * side).sum(0) / side.sum(0).clamp_min(1) for side in (above, 1 - above)]
    return torch.where(means[0] >= means[1], 1.0, -1.0).double()


@dataclass(frozen=True)
class SignProblem:
    """The energy that a layer's true signs minimise.

    Each normal m is taken to be Gaussian with covariance S, the sum of aaᵀ over the active rows a. Its length
    is unknown, which leaves the energy rank · log(mᵀS⁻¹m) + log det S per patch.
    """

    vectors: Tensor  # (n, rows + 1, k): the rows at each patch, then its normal
    base: Tensor  # (n, k, k): the part of S that no sign changes
    above: Tensor  # (n, rows) ±1, the sign of each pre-activation
    rank: Tensor  # (n,)
    gain: float  # what a row adds to S when it turns on

    @classmethod
    def of(cls, patches: Patches, weights: Tensor, span: Tensor, slope: float, slack: float) -> "SignProblem":
        """The problem for the (rows, m) `weights`, beside persistent neurons with the (p, m) `span`."""
        rows, always = unit(weights) @ patches.axes, span @ patches.axes
        slacks = (3 * patches.error).square().clamp(slack, 1)[:, None, None]
        base = slope**2 * rows.mT @ rows + always.mT @ always + slacks * identity(rows.shape[2], rows)
        vectors = torch.cat([rows, patches.normal[:, None]], 1)
        return cls(vectors, base, patches.values.sign(), patches.rank, 1 - slope**2)


@dataclass(frozen=True)
class ReplicaEpoch:
    """One epoch of one replica of the sign search. Its outcome depends on these fields alone."""

    signs: Tensor
    temperature: float
    flips: int  # at that temperature, before the descent
    key: tuple[int, ...]


@dataclass(frozen=True)
class EpochResult:
    """What one epoch of one replica found."""

    signs: Tensor  # where the replica ended
    energy: float
    best_signs: Tensor  # the local minimum below that
    best_energy: float


Anneal = Callable[[SignProblem, Sequence[ReplicaEpoch]], list[EpochResult]]


def search_signs(
    problem: SignProblem,
    start: Tensor,
    run: Anneal,
    replicas: int,
    epochs: int,
    key: tuple[int, ...],
    settings: SignSettings,
) -> Tensor:
    """The signs of least energy that the replicas find. Neighbours exchange states after each epoch."""
    temperatures = [
        settings.hottest / settings.cooling ** (replicas - 1 - index) for index in range(replicas)
    ]
    states, best, least = [start.cpu()] * replicas, start, torch.inf
    draws = Draws(*key)
    for epoch in range(epochs):
        flips = settings.flips_per_epoch
        ends = run(
            problem,
            [ReplicaEpoch(states[i], temperatures[i], flips, (*key, epoch, i)) for i in range(replicas)],
        )
        winner = min(ends, key=lambda end: end.best_energy)
        if winner.best_energy < least:
            best, least = winner.best_signs.to(start.device), winner.best_energy
        for cold in range(epoch % 2, replicas - 1, 2):
            gain = (ends[cold].energy - ends[cold + 1].energy) * (
                1 / temperatures[cold] - 1 / temperatures[cold + 1]
            )
            if float(draws.uniform(1).log()) < gain:
                ends[cold], ends[cold + 1] = ends[cold + 1], ends[cold]
        states = [end.signs for end in ends]
    return best


def anneal(problem: SignProblem, replica: ReplicaEpoch) -> EpochResult:
    """Run one epoch of a replica: heat-bath flips, then a descent by single and paired flips."""
    device = problem.vectors.device
    draws = Draws(*replica.key, device=device)
    with one_thread():
        state = _SignState(problem, replica.signs.to(device))
        for _ in range(replica.flips):
            changes = torch.nn.functional.pad(state.single_changes(), (0, 1))  # the last choice is to stay
            choice = int(
                (changes / replica.temperature + (-draws.uniform(len(changes)).log()).log()).argmin()
            )
            if choice < len(state.signs):
                state.flip(choice)
        signs, energy = state.signs.cpu().clone(), state.energy()
        state.descend()
        return EpochResult(signs, energy, state.signs.cpu(), state.energy())


class _SignState:
    """A guess at the signs, with K = V S⁻¹ Vᵀ for the rows and normal V, so a flip is a rank-one update."""

    def __init__(self, problem: SignProblem, signs: Tensor) -> None:
        self.problem, self.signs = problem, signs.clone()
        rows = problem.vectors[:, :-1]
        on = rows * (problem.above * signs > 0)[:, :, None]
        factor = torch.linalg.cholesky(problem.base + problem.gain * on.mT @ on)
        whitened = torch.linalg.solve_triangular(factor, problem.vectors.mT, upper=False)
        self.kernel = whitened.mT @ whitened
        self.log_det = 2 * factor.diagonal(dim1=1, dim2=2).log().sum(1)

    def energy(self) -> float:
        return float((self.problem.rank * self.kernel[:, -1, -1].log() + self.log_det).mean())

    def flip(self, row: int) -> None:
        weight, column = self._weights()[:, row], self.kernel[:, row].clone()
        pivot = 1 + weight * column[:, row]
        self.kernel.baddbmm_((column * (-weight / pivot)[:, None])[:, :, None], column[:, None])
        self.log_det += pivot.log()
        self.signs[row] *= -1

    def single_changes(self) -> Tensor:
        """How the energy would change if each row alone were flipped: (rows,)."""
        weight = self._weights()
        pivot = 1 + weight * self.kernel.diagonal(dim1=1, dim2=2)[:, :-1]
        ratio = 1 - weight * self.kernel[:, -1, :-1] ** 2 / (pivot * self.kernel[:, -1, -1:])
        return (self.problem.rank[:, None] * ratio.log() + pivot.log()).mean(0).nan_to_num(torch.inf)

    def descend(self) -> None:
        for _ in range(2 * len(self.signs)):
            changes = self.single_changes()
            if changes.min() < -1e-9:
                self.flip(int(changes.argmin()))
            elif not self._flip_a_pair(changes):
                return

    def _flip_a_pair(self, changes: Tensor) -> bool:
        """Try the two cheapest uphill flips, each followed by the best other one."""
        for first in changes.argsort()[:2].tolist():
            self.flip(first)
            following = self.single_changes()
            following[first] = torch.inf
            if changes[first] + following.min() < -1e-9:
                self.flip(int(following.argmin()))
                return True
            self.flip(first)
        return False

    def _weights(self) -> Tensor:
        """What flipping each row adds of it to S at each patch."""
        return -self.problem.gain * self.problem.above * self.signs
