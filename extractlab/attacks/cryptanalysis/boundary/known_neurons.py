"""The neurons that walkers know already, which make normals cheaper and let them head for a target."""

from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TINY, dot, identity, reject, unit, where
from extractlab.attacks.cryptanalysis.frame import magnitude
from extractlab.attacks.cryptanalysis.jacobians import Jacobians
from extractlab.attacks.cryptanalysis.prefix import Prefix, gains, with_bias
from extractlab.attacks.cryptanalysis.settings import WalkSettings

# Directions in which a Jacobian is weaker than this share of its strongest are rounding errors.
RANK_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Preactivations:
    """The pre-activations of all u known neurons at n points: layer by layer, each with its tentative rows
    last."""

    value: Tensor  # (n, u)
    layers: tuple[Jacobians, ...]  # of those values
    complete: Jacobians | None  # of the outputs of the last complete layer
    points: Tensor  # (n, r)

    def gradient(self, shares: Tensor) -> Tensor:
        """The gradient, (n, r), of the sum of the values, each times its share, (n, u)."""
        parts = zip(
            self.layers, shares[:, None].split([x.features for x in self.layers] + [0], 2), strict=False
        )
        return sum((layer.gradients(own)[:, 0] for layer, own in parts), torch.zeros_like(self.points))

    def distance(self, neuron: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's signed distance to the surface of its own `neuron`, and that surface's normal."""
        own = torch.zeros_like(self.value).scatter_(1, neuron[:, None], 1.0)
        gradient = self.gradient(own)
        return dot(self.value, own) / gradient.norm(dim=1).clamp_min(TINY), unit(gradient)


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
        features, jacobian, complete = points, Jacobians(points), None
        values, layers = [points[:, :0]], []
        for depth, (layer, tentative) in enumerate(zip(self.prefix.layers, self.tentative, strict=True)):
            rows = torch.cat([layer.rows[: layer.switching], tentative])
            values.append(with_bias(features) @ rows.T)
            layers.append(jacobian.through(rows[:, :-1]))
            features = with_bias(features) @ layer.rows.T
            gain = gains(features, layer, self.prefix.slope)
            features, jacobian = features * gain, jacobian.through(layer.rows[:, :-1]).scaled(gain)
            complete = jacobian if depth < self.complete else complete
        return Preactivations(torch.cat(values, 1), tuple(layers), complete, points)

    def active_space(self, at: Preactivations, wanted: Tensor) -> Tensor:
        """Orthonormal rows that should span the normal at each `wanted` point, padded with zeros: (n, r, r).

        Behind complete layers, only their active neurons count. Other points get the whole subspace.
        """
        count, rank = at.points.shape
        space = identity(rank, at.points).repeat(count, 1, 1)
        if at.complete is None or self.prefix.slope or not len(rows := where(wanted)):
            return space
        jacobian = at.complete[rows].dense()
        on = jacobian.any(1)
        active = on.long().argsort(descending=True, stable=True)[:, : max(1, int(on.sum(1).max()))]
        jacobian = jacobian.gather(2, active[:, None].expand(-1, rank, -1))
        # CUDA takes such a batch one matrix at a time, and each takes longer than on the CPU.
        directions, strengths, _ = torch.linalg.svd(jacobian.cpu(), full_matrices=False)
        directions = directions.mT * (strengths > RANK_TOLERANCE * strengths[:, :1])[:, :, None]
        directions = torch.nn.functional.pad(directions, (0, 0, 0, rank - directions.shape[1]))
        space[rows] = torch.where(on.any(1)[:, None, None], directions.to(space), space[rows])
        return space

    def hints(self, before: Tensor, after: Tensor, normal: Tensor) -> BendHints:
        """What is known of the bends between the points `before`, which have this `normal`, and `after`. All
        are (n, r).

        A known neuron's bend leaves one number to find.
        """
        rank, there = after.shape[1], self.neurons(after)
        switched = (self.neurons(before).value * there.value < 0).double()
        gradient = there.gradient(switched)
        known = (switched.sum(1) == 1) & gradient.any(1) & (rank > 1)
        space = self.active_space(there, ~known)
        pair = torch.stack([normal, unit(reject(gradient, normal))], 1)
        space = torch.where(known[:, None, None], torch.nn.functional.pad(pair, (0, 0, 0, rank - 2)), space)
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
