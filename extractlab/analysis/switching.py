"""How often each of a victim's neurons switches on its decision boundary. Only the owner can measure this."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from extractlab.models.victim import Victim
from extractlab.seeds import generator

BOUNDARY_POINTS = 30_000
# The rule of three: what was not seen in N independent draws has probability under 3/N, at 95% confidence.
UNSEEN = 3
# For one dual point. Its normal takes a bisection of about 30 steps for each feature, and the walk the rest.
QUERIES_PER_FEATURE = 40
_HALVINGS = 24  # as fine as a float32 victim can tell
_BATCH_PAIRS = 5_000
_MAX_PAIRS_PER_POINT = 20  # ends the search on a victim that gives nearly every input one label


@dataclass(frozen=True)
class LayerSwitching:
    """How often each neuron of one hidden layer is on at the boundary."""

    points: int
    on: tuple[int, ...]  # for each neuron, the boundary points at which it is on

    def rarer(self, on: int) -> int:
        """The points on the rarer side of a neuron that is on at `on` of them."""
        return min(on, self.points - on)

    @property
    def probabilities(self) -> tuple[float, ...]:
        return tuple(self.rarer(on) / self.points for on in self.on)

    @property
    def rarest(self) -> float | None:
        """The least probability among the neurons that did switch."""
        return min(filter(None, self.probabilities), default=None)

    @property
    def dead(self) -> int:
        return self.on.count(0)

    @property
    def persistent(self) -> int:
        return self.on.count(self.points)


@dataclass(frozen=True)
class PlainAttack:
    """An estimate of what it costs to see the rarest neuron switch once."""

    duals: int
    queries: int
    is_lower_bound: bool


@dataclass(frozen=True)
class Switching:
    """How often the neurons of every hidden layer switch, and what follows for an attack."""

    layers: tuple[LayerSwitching, ...]
    input_dim: int
    leaky: bool

    @property
    def points(self) -> int:
        return self.layers[0].points

    @property
    def dead(self) -> int:
        return sum(layer.dead for layer in self.layers)

    @property
    def persistent(self) -> int:
        return sum(layer.persistent for layer in self.layers)

    @property
    def bound(self) -> float:
        """1 − (n + m)ε, of Ito, Miura and Todo: the share of points at which no such neuron switches."""
        return max(0.0, 1 - (self.persistent + self.dead) * UNSEEN / self.points)

    @property
    def plain_attack(self) -> PlainAttack | None:
        """The estimated cost of seeing the rarest neuron switch.

        A dead ReLU neuron can be left out, so counting it would flatter the victim. None if all are.
        """
        unseen = bool(self.persistent or (self.leaky and self.dead))
        counts = [layer.rarer(on) for layer in self.layers for on in layer.on]
        rarest = UNSEEN if unseen else min(filter(None, counts), default=0)
        if not rarest:
            return None
        duals = math.ceil(self.points / rarest)
        return PlainAttack(duals, duals * self.input_dim * QUERIES_PER_FEATURE, unseen)


@torch.no_grad()
def measure_switching(
    victim: Victim, examples: Tensor | None, seed: int, points: int = BOUNDARY_POINTS
) -> Switching | None:
    """Count where each neuron is on, at boundary points between random inputs like `examples`, (n, d).

    None if the victim is no plain MLP, has no hidden layer, or shows no boundary.
    """
    if victim.mlp is None:
        return None
    first, rest = victim.mlp[0], nn.Sequential(*list(victim.mlp)[1:])
    counts = [torch.zeros(width, dtype=torch.int64) for width in victim.widths[1:-1]]
    if not counts:
        return None
    source, found = generator(seed, "switching"), 0
    for _ in range(0, _MAX_PAIRS_PER_POINT * points, _BATCH_PAIRS):
        x = victim.inputs.sample(2 * _BATCH_PAIRS, victim.input_dim, examples, source)
        # The first layer is linear along a segment, so its outputs can be bisected in place of wide inputs.
        values = _bisect(rest, *first(x.to(next(first.parameters()))).chunk(2))[: points - found]
        found += len(values)
        for count, activation, linear in zip(counts, rest[::2], rest[1::2], strict=True):
            count += (values > 0).sum(dim=0).cpu()
            values = linear(activation(values))
        if found == points:
            break
    layers = tuple(LayerSwitching(found, tuple(count.tolist())) for count in counts)
    return Switching(layers, victim.input_dim, bool(victim.slope)) if found else None


def _bisect(network: nn.Module, start: Tensor, end: Tensor) -> Tensor:
    """A boundary point between each pair of rows, (n, w), whose labels differ."""
    label = network(start).argmax(dim=1)
    differ = label != network(end).argmax(dim=1)
    start, end, label = start[differ], end[differ], label[differ]
    for _ in range(_HALVINGS):
        middle = (start + end) / 2
        same = (network(middle).argmax(dim=1) == label)[:, None]
        start, end = torch.where(same, middle, start), torch.where(same, end, middle)
    return (start + end) / 2
