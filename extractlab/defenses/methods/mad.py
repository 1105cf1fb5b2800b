"""Maximising angular deviation (Orekondy et al. 2020), in the variant that keeps the top class.

Training a surrogate with softmax s on a target y gives its last layer the gradient (s − y) ⊗ features. The
features cancel in a cosine, so serving y for p turns that gradient by the angle between s − y and s − p.
The candidates for y are uniform on the top class and some of its rivals, and that angle then depends only
on how many rivals there are and on their sums of s and of s − p.
"""

import torch
from pydantic import Field
from torch import Tensor

from extractlab.defenses.composition import keep_top_class
from extractlab.defenses.interface import Defense
from extractlab.defenses.signals import Served, Signals

EXHAUSTIVE_RIVALS = 10  # up to 1,024 sets are all tried
SEARCH_ROUNDS = 4
_CHUNK_ROWS = 256  # keeps the tables of sums in the processor's cache


class Mad(Defense):
    name = "mad"
    title = "MAD"
    priced = "never"
    needs = frozenset({"surrogate"})
    keeps_top_class = True
    strength_phrase = "with ε = {:g}"
    usual_strengths = (1.0,)

    strength: float = Field(default=0.0, ge=0, le=2, description="an ℓ1 distance, from 0 to 2")

    def serve(self, signals: Signals) -> Served:
        clean, top = signals.logits.double().softmax(dim=1), signals.logits.argmax(dim=1)
        moved = mad(clean, signals.require("surrogate"), top, self.strength)
        return Served.from_probabilities(keep_top_class(moved, top))


def mad(probabilities: Tensor, surrogate: Tensor, top: Tensor, epsilon: float) -> Tensor:
    """Move each row towards its target, by at most `epsilon` in ℓ1: (n, K), (n, K), (n,) -> (n, K)."""
    step = mad_targets(probabilities, surrogate, top) - probabilities
    distance = step.abs().sum(dim=1, keepdim=True)
    return probabilities + torch.where(distance > epsilon, epsilon / distance, 1.0) * step


def mad_targets(probabilities: Tensor, surrogate: Tensor, top: Tensor) -> Tensor:
    """The candidate that turns the gradient most: (n, K), (n, K), (n,) -> (n, K)."""
    places = torch.arange(probabilities.shape[1] - 1, device=top.device)
    rivals = places + (places >= top[:, None])
    s, v = surrogate.gather(1, rivals), (surrogate - probabilities).gather(1, rivals)
    choose = _best_of_all if len(places) <= EXHAUSTIVE_RIVALS else _best_prefix
    chosen = torch.cat(list(map(choose, s.split(_CHUNK_ROWS), v.split(_CHUNK_ROWS))))
    members = torch.ones_like(probabilities).scatter(1, rivals, chosen.to(probabilities))
    return members / members.sum(dim=1, keepdim=True)


def _best_of_all(s: Tensor, v: Tensor) -> Tensor:
    """Which rivals are in the best set, given s and v = s − p on them: (n, K − 1) each."""
    terms = torch.stack([torch.ones_like(s), s, v])
    sums = terms.new_zeros(3, len(s), 1)
    # Bit j of a column's number says whether rival j is in its set. A matrix product would round
    # differently from batch to batch, and so choose differently among near ties.
    for term in terms.split(1, dim=2):
        sums = torch.cat([sums, sums + term], dim=2)
    best = _alignment(s, v, *sums)[0].argmin(dim=1, keepdim=True)
    return (best >> torch.arange(s.shape[1], device=s.device)) & 1 == 1


def _best_prefix(s: Tensor, v: Tensor) -> Tensor:
    """The best set of rivals as in `_best_of_all`, but found by local search.

    To first order, the best set of any size holds the rivals with the most v + weight · s. Each round tries
    every size, and takes the next weight from the winner.
    """
    weight, least = s.new_zeros(len(s), 1), s.new_full((len(s), 1), torch.inf)
    chosen = torch.zeros_like(s, dtype=torch.bool)
    sizes = torch.arange(s.shape[1] + 1, device=s.device)
    for _ in range(SEARCH_ROUNDS):
        order = (v + weight * s).argsort(dim=1, descending=True, stable=True)
        sums = (torch.nn.functional.pad(each.gather(1, order).cumsum(dim=1), (1, 0)) for each in (s, v))
        alignment, length = _alignment(s, v, sizes.to(s), *sums)
        value, size = alignment.min(dim=1, keepdim=True)
        chosen = torch.where(value < least, chosen.scatter(1, order, sizes[:-1] < size), chosen)
        least, weight = least.minimum(value), -value / length.gather(1, size)
    return chosen


def _alignment(s: Tensor, v: Tensor, count: Tensor, s_sum: Tensor, v_sum: Tensor) -> tuple[Tensor, Tensor]:
    """‖v‖ cos(s − y, v) and ‖s − y‖, (n, sets), for sets of `count` rivals with these sums."""
    # The top class's entries come from the rivals'. On a confident row, 1 − s_top is all rounding.
    s_top, v_top = -s.sum(dim=1, keepdim=True), -v.sum(dim=1, keepdim=True)
    share = 1 / (count + 1)
    dot = (s * v).sum(dim=1, keepdim=True) + v_top * (s_top + (1 - share)) - share * v_sum
    square = s.square().sum(dim=1, keepdim=True) + (s_top + (1 - share)).square()
    length = (square + share * (count * share - 2 * s_sum)).clamp(min=torch.finfo(s.dtype).tiny).sqrt()
    return dot / length, length
