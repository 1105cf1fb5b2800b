"""Sending walkers where the layers found so far have gaps, so that rare neurons need not be met by luck."""

import torch
from torch import Tensor

from extractlab.cryptanalysis.arrays import Draws, dot, reject, unit, where
from extractlab.cryptanalysis.boundary import BoundaryPoints
from extractlab.cryptanalysis.duals import Findings, Segments
from extractlab.cryptanalysis.frame import magnitude
from extractlab.cryptanalysis.geometry import Geometry
from extractlab.cryptanalysis.prefix import Local
from extractlab.cryptanalysis.walk import Aims, Terrain

SEGMENTS = 1500  # to choose starts from
VAGUE = 1e-2  # a row with this relative error at a point has an unknown weight there
NEAREST = 8  # a start is drawn from so many, so that a hopeless one is not tried in every round
SIDESTEP = 1.0  # how far beside a loose dual to aim, relative to the distance from it


def aim(
    findings: Findings,
    geometry: Geometry,
    terrain: Terrain,
    wrong: BoundaryPoints,
    count: int,
    chase: bool,
    draws: Draws,
) -> Aims | None:
    """Up to `count` starts each: towards rows with gaps, where the last copy was `wrong`, and, if `chase`,
    beside duals that no row explains."""
    basis = terrain.basis
    unmeasured = torch.full_like(wrong.point[:, 0], torch.inf)
    aims = [
        Aims(
            wrong.point,
            wrong.across,
            wrong.classes,
            unmeasured,
            draws.normal(len(wrong), basis.shape[1]) @ basis.T,
        )[:count]
    ]
    # A segment is kept in the subspace's coordinates, and its image in the whole space may lie outside a box.
    if geometry.levels and (terrain.frame.low is None or basis.shape[0] == basis.shape[1]):
        segments = findings.segments
        some = segments[draws.shuffled(where(segments.error.isfinite()))[:SEGMENTS]]
        aims.append(_aims(*_towards_gaps(some, geometry, count, draws), basis))
        if chase and geometry.loose is not None and len(geometry.loose):
            aims.append(_aims(*_beside(findings, draws.shuffled(geometry.loose)[:count], draws), basis))
    joined = Aims.join(aims)
    return joined if len(joined) else None


def _aims(starts: Segments, heading: Tensor, basis: Tensor) -> Aims:
    return Aims(
        starts.middle() @ basis.T, starts.normal @ basis.T, starts.classes, starts.error, heading @ basis.T
    )


def _towards_gaps(
    segments: Segments, geometry: Geometry, count: int, draws: Draws
) -> tuple[Segments, Tensor]:
    """Segments at which a row is unknown and close to switching, and headings that make it switch."""
    local, size = Local.at(segments.middle()), magnitude(segments.middle())
    distances, headings = [], []
    for level in geometry.levels:
        sure_below = local.gradient_variance.sum(1) < VAGUE**2 / local.gradient.shape[1]
        values = local.through(level.layer)
        length = values.gradient.norm(dim=1)
        vague = (values.gradient_variance * local.gradient.shape[1] > (VAGUE * length) ** 2) & sure_below[
            :, None
        ]
        vague[:, level.layer.switching :] = False
        distances.append(
            torch.where(vague, values.value.abs() / length / size[:, None], torch.inf).nan_to_num(
                torch.inf, torch.inf
            )
        )
        headings.append(-values.value.sign()[:, None] * values.gradient)
        local = values.activated(level.layer, geometry.slope)
    distance, heading = torch.cat(distances, 1), torch.cat(headings, 2)
    gaps = distance.isfinite().double().mean(0)
    rows = where(gaps > 0)
    if not len(rows):
        return segments[:0], segments.normal[:0]
    # Rows with larger gaps get more walkers, and none gets more than a few.
    tickets = rows.repeat(4)
    rows = tickets[(draws.uniform(len(tickets)).log() / gaps[tickets]).argsort(descending=True)[:count]]
    nearest = distance[:, rows].topk(min(NEAREST, len(segments)), dim=0, largest=False).indices
    chosen = nearest.gather(0, draws.integers(len(nearest), len(rows))[None])[0]
    usable = distance[chosen, rows].isfinite()
    chosen, rows = chosen[usable], rows[usable]
    jitter = 0.5 * unit(draws.normal(len(rows), heading.shape[1]))
    return segments[chosen], unit(heading[chosen, :, rows]) + jitter


def _beside(findings: Findings, loose: Tensor, draws: Draws) -> tuple[Segments, Tensor]:
    """Segments near loose duals, and headings that cross the same neuron a little further along its surface."""
    duals, middles = findings.duals[loose], findings.segments.middle()
    nearest = torch.cdist(duals.point, middles).topk(min(NEAREST, len(middles)), largest=False).indices
    chosen = nearest.gather(1, draws.integers(nearest.shape[1], len(duals))[:, None])[:, 0]
    bend, offset = duals.plane()[:, 1], duals.point - middles[chosen]
    aside = unit(reject(draws.normal(*offset.shape), bend))
    return findings.segments[chosen], dot(offset, bend).sign()[:, None] * bend + SIDESTEP * aside
