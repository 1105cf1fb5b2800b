"""The neurons that walkers know already, which make normals cheaper and let them head for a target."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TINY, dot, identity, reject, unit, where
from extractlab.attacks.cryptanalysis.frame import magnitude
from extractlab.attacks.cryptanalysis.prefix import Prefix, gains, with_bias
from extractlab.attacks.cryptanalysis.settings import WalkSettings

# Directions in which a Jacobian is weaker than this share of its strongest are rounding errors.
RANK_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Preactivations:
    """The pre-activations of all u known neurons at n points: layer by layer, each with its tentative rows
    last."""

    value: Tensor  # (n, u)
    gradient: Tensor  # (n, r, u)
    jacobian: Tensor | None  # (n, r, m) of the outputs of the last complete layer

    def distance(self, neuron: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's signed distance to the surface of its own `neuron`, and that surface's normal."""
        rows = torch.arange(len(neuron), device=neuron.device)
        gradient = self.gradient[rows, :, neuron]
        return self.value[rows, neuron] / gradient.norm(dim=1).clamp_min(TINY), unit(gradient)


@dataclass(frozen=True)
class BendHints:
    """What the known neurons say about each of n bends, in the subspace's coordinates."""

    known: Tensor  # (n,) bool: exactly one known neuron switched
    space: Tensor  # (n, k, r) orthonormal rows that should span the next normal, padded with zeros


@dataclass(frozen=True)
class KnownNeurons:
    """The layers recovered so far, as walkers use them.

    A wrong one costs queries but no accuracy, since every normal that it suggests is checked.
    """

    prefix: Prefix
    tentative: tuple[Tensor, ...]  # per layer, rows known in too few places to build on
    complete: int = 0  # how many leading layers are believed to lack no neuron

    def to(self, device: torch.device | str) -> "KnownNeurons":
        return replace(
            self, prefix=self.prefix.to(device), tentative=tuple(t.to(device) for t in self.tentative)
        )

    def first_neuron(self, depth: int) -> int:
        """Where the layer's neurons start among `neurons`."""
        return sum(
            x.switching + len(t) for x, t in zip(self.prefix.layers[:depth], self.tentative, strict=False)
        )

    def gates(self, depth: int) -> Tensor:
        """The neuron that turns each output of a layer on, or −1 if none does: (outputs,)."""
        layer = self.prefix.layers[depth]
        gates = torch.arange(len(layer.rows), device=layer.rows.device) + self.first_neuron(depth)
        gates[layer.switching :] = self.gates(depth - 1) if depth and layer.is_open else -1
        return gates

    def neurons(self, points: Tensor) -> Preactivations:
        count, rank = points.shape
        features, jacobian, kept = points, identity(rank, points).expand(count, -1, -1), None
        values, gradients = [points[:, :0]], [jacobian[:, :, :0]]
        for depth, (layer, tentative) in enumerate(zip(self.prefix.layers, self.tentative, strict=True)):
            rows = torch.cat([layer.rows, tentative])
            value, gradient = with_bias(features) @ rows.T, jacobian @ rows[:, :-1].T
            values += [value[:, : layer.switching], value[:, len(layer.rows) :]]
            gradients += [gradient[:, :, : layer.switching], gradient[:, :, len(layer.rows) :]]
            gain = gains(value[:, : len(layer.rows)], layer, self.prefix.slope)
            features = value[:, : len(layer.rows)] * gain
            jacobian = gradient[:, :, : len(layer.rows)] * gain[:, None]
            kept = jacobian if depth < self.complete else kept
        return Preactivations(torch.cat(values, 1), torch.cat(gradients, 2), kept)

    def hints(self, before: Tensor, after: Tensor, normal: Tensor) -> BendHints:
        """What is known of the bends between the points `before`, which have this `normal`, and `after`. All
        are (n, r).

        A known neuron's bend leaves one number to find. Behind complete layers, only their active neurons
        count.
        """
        count, rank = after.shape
        there = self.neurons(after)
        switched = (self.neurons(before).value * there.value < 0).double()
        gradient = (there.gradient @ switched[:, :, None])[:, :, 0]
        known = (switched.sum(1) == 1) & gradient.any(1) & (rank > 1)
        space = identity(rank, after).repeat(count, 1, 1)
        if there.jacobian is not None and not self.prefix.slope:
            rows = where(~known & there.jacobian.flatten(1).any(1))
            directions, strengths, _ = torch.linalg.svd(there.jacobian[rows], full_matrices=False)
            directions = directions.mT * (strengths > RANK_TOLERANCE * strengths[:, :1])[:, :, None]
            space[rows] = torch.nn.functional.pad(directions, (0, 0, 0, rank - directions.shape[1]))
        if known.any():
            pair = torch.stack([normal, unit(reject(gradient, normal))], 1)[known]
            space[known] = torch.nn.functional.pad(pair, (0, 0, 0, rank - 2))
        return BendHints(known, space)

    def heading_to_target(
        self, points: Tensor, normals: Tensor, target: Tensor, gate: Tensor, settings: WalkSettings
    ) -> tuple[Tensor, Tensor]:
        """Headings that make the neuron `target` switch while `gate` is on, and whether the gate is on
        already.

        That is how a target's weight on a gate is found when none of its duals so far had the gate on.
        """
        neurons, standoff = self.neurons(points), settings.standoff * magnitude(points)
        (to_target, across), (to_gate, opening) = neurons.distance(target), neurons.distance(gate)
        is_open = to_gate > 0
        wanted_across = torch.where(is_open, -to_target.sign(), to_target.sign() * standoff - to_target)
        wanted_opening = torch.where(is_open, settings.opening_rate, standoff - to_gate)
        across, opening = reject(across, normals), reject(opening, normals)
        aa, ao, oo = dot(across, across) + 1e-3, dot(across, opening), dot(opening, opening) + 1e-3
        heading = (oo * wanted_across - ao * wanted_opening)[:, None] * across
        return unit(heading + (aa * wanted_opening - ao * wanted_across)[:, None] * opening), is_open
