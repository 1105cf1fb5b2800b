"""Sending walkers where the layers found so far have gaps, so that rare neurons need not be met by luck."""

from dataclasses import replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, dot, reject, unit
from extractlab.attacks.cryptanalysis.boundary import BoundaryPoints
from extractlab.attacks.cryptanalysis.duals import Findings, Segments
from extractlab.attacks.cryptanalysis.geometry import Geometry
from extractlab.attacks.cryptanalysis.normals import Planes
from extractlab.attacks.cryptanalysis.prefix import Prefix
from extractlab.attacks.cryptanalysis.walk import Aims, Terrain

SEGMENTS = 1000  # on which it is judged how often a feature is on
UNKNOWN = 0.05  # a weight with this error, in a row whose gradient has length 1, has not been seen
NEAREST = 4  # a start is drawn from so many, so that a hopeless one is not tried in every round
SIDESTEP = 1.0  # how far beside a loose dual to head, per unit of distance towards its surface


def aim(
    findings: Findings,
    geometry: Geometry,
    terrain: Terrain,
    wrong: BoundaryPoints,
    count: int,
    chase: bool,
    draws: Draws,
) -> Aims:
    """Up to `count` starts each: where the last copy was `wrong`, towards unknown weights and, if `chase`,
    beside duals that no row explains."""
    basis = terrain.basis
    wrong = wrong[:count]
    unmeasured = Planes(
        wrong.point, wrong.across, wrong.classes, torch.full_like(wrong.point[:, 0], torch.inf)
    )
    aims = [Aims.straight(unmeasured, draws.normal(len(wrong), basis.shape[1]) @ basis.T)]
    # A segment is kept in the subspace's coordinates, and its image in the whole space may lie outside a box.
    if geometry.levels and (terrain.frame.low is None or basis.shape[0] == basis.shape[1]):
        aims += _towards_gaps(findings, geometry, basis, count, draws)
        if chase and geometry.loose is not None and len(geometry.loose):
            aims.append(_beside(findings, draws.shuffled(geometry.loose)[: count // 2], basis, draws))
    return Aims.join(aims)


def _towards_gaps(
    findings: Findings, geometry: Geometry, basis: Tensor, count: int, draws: Draws
) -> list[Aims]:
    """For unknown weights on features that are often on: start at the row's dual where the feature is least
    off."""
    guide, segments = geometry.guide().to(basis.device), findings.segments
    points = segments.start[draws.integers(len(segments), SEGMENTS)]
    gaps: list[tuple[float, int, int, Tensor]] = []
    for depth, level in enumerate(geometry.levels[1:], 1):
        gates = guide.gates(depth - 1)
        on = (Prefix(guide.prefix.layers[:depth]).features(points) > 0).double().mean(0) * (gates >= 0)
        spread, members = level.rows.layer.spread, level.rows.members
        rows, features = ((spread[:, :-1].norm(dim=2) > UNKNOWN) & (on > 0)).nonzero().T
        # Each row's first few gaps come before any row's many, and low layers before high ones.
        crowd = rows.bincount(minlength=1)[rows].double()
        order = -draws.uniform(len(rows)).log() * crowd.sqrt() * 2**depth / on[features].sqrt()
        for rank, row, feature in zip(order.tolist(), rows.tolist(), features.tolist(), strict=True):
            gaps.append((rank, guide.first_neuron(depth) + row, int(gates[feature]), members[row]))
    aims = []
    for _, target, gate, duals in sorted(gaps, key=lambda gap: gap[0])[:count]:
        at = findings.duals.point[duals[-64:]]
        closest = guide.neurons(at).distance(torch.full_like(duals[-64:], gate))[0].argsort(descending=True)
        start = _nearby(segments, at[draws.shuffled(closest[:NEAREST])[:1]], 2, draws)
        straight = _aims(start, draws.normal(1, basis.shape[1]), basis)
        aims.append(replace(straight, target=duals.new_tensor([target]), gate=duals.new_tensor([gate])))
    return aims


def _beside(findings: Findings, loose: Tensor, basis: Tensor, draws: Draws) -> Aims:
    """Starts near loose duals, with headings that cross the same neuron a little further along its
    surface."""
    duals = findings.duals[loose]
    starts = _nearby(findings.segments, duals.point, 2 * NEAREST, draws)
    bend, offset = duals.plane()[:, 1], duals.point - starts.middle()
    aside = unit(reject(draws.normal(*offset.shape), bend))
    return _aims(starts, dot(offset, bend).sign()[:, None] * bend + SIDESTEP * aside, basis)


def _nearby(segments: Segments, points: Tensor, among: int, draws: Draws) -> Segments:
    """For each point, one of the segments that start nearest to it."""
    nearest = torch.cdist(points, segments.start).topk(among, largest=False).indices
    return segments[nearest.gather(1, draws.integers(among, len(points))[:, None])[:, 0]]


def _aims(starts: Segments, heading: Tensor, basis: Tensor) -> Aims:
    at = Planes(starts.middle() @ basis.T, starts.normal @ basis.T, starts.classes, starts.error)
    return Aims.straight(at, heading @ basis.T)
