"""Sending walkers where the layers found so far have gaps, so that rare neurons need not be met by luck."""

from dataclasses import replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, dot, reject, unit
from extractlab.attacks.cryptanalysis.boundary.bisection import BoundaryPoints
from extractlab.attacks.cryptanalysis.boundary.duals import Observations, Segments
from extractlab.attacks.cryptanalysis.boundary.normals import Planes
from extractlab.attacks.cryptanalysis.boundary.walk import SearchSpace, WalkerStates
from extractlab.attacks.cryptanalysis.layers.geometry import Geometry
from extractlab.attacks.cryptanalysis.prefix import Prefix
from extractlab.attacks.cryptanalysis.settings import WalkSettings


def targeted_starts(
    observations: Observations,
    geometry: Geometry,
    space: SearchSpace,
    wrong: BoundaryPoints,
    count: int,
    chase: bool,
    draws: Draws,
    settings: WalkSettings,
) -> WalkerStates:
    """Choose starts for walkers, up to `count` of each kind.

    They lie where the last copy was `wrong`, towards unknown weights and, if `chase`, beside duals that no
    row explains.
    """
    basis = space.basis
    wrong = wrong[:count]
    unmeasured = Planes(
        wrong.point, wrong.across, wrong.classes, torch.full_like(wrong.point[:, 0], torch.inf)
    )
    targeted = [WalkerStates.straight(unmeasured, draws.normal(len(wrong), basis.shape[1]) @ basis.T)]
    # A segment is kept in the subspace's coordinates, and its image in the whole space may lie outside a box.
    if geometry.hidden_layers and (space.frame.low is None or basis.shape[0] == basis.shape[1]):
        targeted += _towards_gaps(observations, geometry, basis, count, draws, settings)
        if chase and geometry.unexplained is not None and len(geometry.unexplained):
            targeted.append(
                _beside(
                    observations, draws.shuffled(geometry.unexplained)[: count // 2], basis, draws, settings
                )
            )
    return WalkerStates.join(targeted)


def _towards_gaps(
    observations: Observations,
    geometry: Geometry,
    basis: Tensor,
    count: int,
    draws: Draws,
    settings: WalkSettings,
) -> list[WalkerStates]:
    """Choose starts for finding unknown weights on features that are often on.

    Each lies at that dual of the weight's row where the feature is least off.
    """
    known_neurons, segments = geometry.known_neurons(settings), observations.segments
    points = segments.start[draws.integers(len(segments), settings.sampled_segments)]
    gaps: list[tuple[float, int, int, Tensor]] = []
    for depth, hidden in enumerate(geometry.hidden_layers[1:], 1):
        gates = known_neurons.gates(depth - 1)
        on = (Prefix(known_neurons.prefix.layers[:depth]).features(points) > 0).double().mean(0) * (
            gates >= 0
        )
        spread, members = hidden.rows.layer.spread, hidden.rows.members
        rows, features = ((spread[:, :-1].norm(dim=2) > settings.unknown_error) & (on > 0)).nonzero().T
        # Each row's first few gaps come before any row's many, and low layers before high ones.
        crowd = rows.bincount(minlength=1)[rows].double()
        order = -draws.uniform(len(rows)).log() * crowd.sqrt() * 2**depth / on[features].sqrt()
        for rank, row, feature in zip(order.tolist(), rows.tolist(), features.tolist(), strict=True):
            gaps.append((rank, known_neurons.first_neuron(depth) + row, int(gates[feature]), members[row]))
    targeted, tries = [], settings.tries_per_gap if geometry.widest > settings.narrow else 1
    for _, target, gate, duals in (sorted(gaps, key=lambda gap: gap[0]) * tries)[:count]:
        at = observations.duals.point[duals[-64:]]
        closest = (
            known_neurons.neurons(at).distance(torch.full_like(duals[-64:], gate))[0].argsort(descending=True)
        )
        start = _nearby(segments, at[draws.shuffled(closest[: settings.nearest_starts])[:1]], 2, draws)
        straight = _starts(start, draws.normal(1, basis.shape[1]), basis)
        targeted.append(replace(straight, target=duals.new_tensor([target]), gate=duals.new_tensor([gate])))
    return targeted


def _beside(
    observations: Observations, unexplained: Tensor, basis: Tensor, draws: Draws, settings: WalkSettings
) -> WalkerStates:
    """Choose starts near unexplained duals, headed to cross the same neuron further along its surface."""
    duals = observations.duals[unexplained]
    starts = _nearby(observations.segments, duals.point, 2 * settings.nearest_starts, draws)
    bend, offset = duals.plane()[:, 1], duals.point - starts.middle()
    aside = unit(reject(draws.normal(*offset.shape), bend))
    return _starts(starts, dot(offset, bend).sign()[:, None] * bend + settings.sidestep * aside, basis)


def _nearby(segments: Segments, points: Tensor, among: int, draws: Draws) -> Segments:
    """Draw for each point one of the `among` segments that start nearest to it."""
    nearest = torch.cdist(points, segments.start).topk(among, largest=False).indices
    return segments[nearest.gather(1, draws.integers(among, len(points))[:, None])[:, 0]]


def _starts(starts: Segments, heading: Tensor, basis: Tensor) -> WalkerStates:
    at = Planes(starts.middle() @ basis.T, starts.normal @ basis.T, starts.classes, starts.error)
    return WalkerStates.straight(at, heading @ basis.T)
