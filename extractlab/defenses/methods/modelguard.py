"""ModelGuard-W (Tang et al. 2024): a linear program for each row, solved for a whole batch at once.

It minimises Σ q·log(p + 1e-6) over the simplex, with ‖q − p‖₁ ≤ ε and q_top ≥ q_rival + 1e-4. Once q_top is
fixed, the best q is greedy: mass goes from the likeliest rivals to the least likely, each filled to just
under q_top. The cost of that q is convex in q_top, so a golden-section search finds the optimum.
"""

import math

import torch
from pydantic import Field
from torch import Tensor

from extractlab.defenses.composition import keep_top_class
from extractlab.defenses.interface import Defense
from extractlab.defenses.signals import Served, Signals

LOG_OFFSET = 1e-6
LEAD = 1e-4
TOLERANCE = 1e-11  # on q_top. Linear-programming solvers stop near 1e-7.
_GOLDEN = (math.sqrt(5) - 1) / 2
_CHUNK_VALUES = 2**16  # keeps the search in the processor's cache


class ModelGuardW(Defense):
    name = "modelguard-w"
    title = "ModelGuard-W"
    priced = "never"
    keeps_top_class = True
    strength_phrase = "with ε = {:g}"
    usual_strengths = (1.0,)

    strength: float = Field(default=0.0, ge=0, le=2, description="an ℓ1 distance, from 0 to 2")

    def serve(self, signals: Signals) -> Served:
        clean, top = signals.logits.double().softmax(dim=1), signals.logits.argmax(dim=1)
        return Served.from_probabilities(keep_top_class(modelguard_w(clean, top, self.strength), top))


def modelguard_w(probabilities: Tensor, top: Tensor, epsilon: float) -> Tensor:
    """ModelGuard-W's answers.

    (n, K), (n,) -> (n, K). A row too near a tie for `epsilon` to open the lead is served as it is.
    """
    order = probabilities.scatter(1, top[:, None], math.inf).argsort(dim=1, descending=True, stable=True)
    chunks = probabilities.gather(1, order).split(max(1, _CHUNK_VALUES // probabilities.shape[1]))
    return probabilities.scatter(1, order, torch.cat([_solve(chunk, epsilon / 2) for chunk in chunks]))


def _solve(p: Tensor, movable: float) -> Tensor:
    """The optimum for rows, (n, K), in falling order, of whose mass `movable` may change class."""
    price = (p + LOG_OFFSET).log()

    def cost(height: Tensor) -> Tensor:
        return (_greedy(p, height, movable) * price).sum(dim=1, keepdim=True)

    low, high = _lowest_height(p, movable), (p[:, :1] + movable).clamp(max=1)
    feasible = low <= high
    best = high - _GOLDEN * (high - low)
    least = cost(best)
    for _ in range(math.ceil(math.log(TOLERANCE, _GOLDEN))):
        upwards = high - best > best - low
        probe = best + (1 - _GOLDEN) * (torch.where(upwards, high, low) - best)
        value = cost(probe)
        better = value < least
        loser, above = torch.where(better, best, probe), better != upwards
        low, high = torch.where(above, low, loser), torch.where(above, loser, high)
        best, least = torch.where(better, probe, best), least.minimum(value)
    q = _greedy(p, best, movable)
    # What the search leaves in a class that the optimum empties would make an infinite KL look finite.
    q = torch.where((q < p) & (q < TOLERANCE * p.shape[1]), 0.0, q)
    return torch.where(feasible, q / q.sum(dim=1, keepdim=True), p)


def _lowest_height(p: Tensor, movable: float) -> Tensor:
    """The least q_top, (n, 1), under which all the mass fits and above which at most `movable` stands."""
    classes = p.shape[1]
    needed = torch.cat([p[:, :1], p[:, 1:] + LEAD], dim=1).sort(dim=1, descending=True).values
    levels = (needed.cumsum(dim=1) - movable) / torch.arange(1, classes + 1, device=p.device)
    return levels.amax(dim=1, keepdim=True).clamp(min=(1 + (classes - 1) * LEAD) / classes)


def _greedy(p: Tensor, height: Tensor, movable: float) -> Tensor:
    """The cheapest q whose top class has `height`, (n, 1)."""
    first, rivals, cap = p[:, :1], p[:, 1:], height - LEAD
    capped = rivals.minimum(cap)
    cheaper = torch.arange(rivals.shape[1] - 1, -1, -1, device=p.device)
    wanted = (1 - height - cap * cheaper).clamp(min=0).minimum(cap) - capped  # if all mass could move
    may_take = movable - (first - height).clamp(min=0) - (rivals - capped).sum(dim=1, keepdim=True)
    may_give = movable - (height - first).clamp(min=0)
    taken = _in_turn((-wanted).clamp(min=0), may_take)
    given = _in_turn(wanted.clamp(min=0).flip(1), may_give).flip(1)
    return torch.cat([height, capped - taken + given], dim=1)


def _in_turn(claims: Tensor, total: Tensor) -> Tensor:
    """Meet `claims`, (n, m), from left to right until `total`, (n, 1), runs out."""
    return (total - (claims.cumsum(dim=1) - claims)).clamp(min=0).minimum(claims)
