"""From dual points to layers, first to last. It makes no query, and starts afresh in every round.

Only the clusters' memberships carry over, so a layer that was wrong is mended when more duals arrive.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.cryptanalysis.arrays import Draws
from extractlab.cryptanalysis.clustering import PARTNERS
from extractlab.cryptanalysis.duals import Findings
from extractlab.cryptanalysis.gating import gated
from extractlab.cryptanalysis.geometry import Geometry, Level, Memo
from extractlab.cryptanalysis.last_layer import MIN_FIT, find_ending
from extractlab.cryptanalysis.orient import Orientation, Orienter
from extractlab.cryptanalysis.rows import Rows, find_rows
from extractlab.cryptanalysis.signs import Anneal
from extractlab.cryptanalysis.slope import find_slope
from extractlab.cryptanalysis.stratum import Reading, Stratum

MAX_DEPTH = 24
MIN_SEGMENTS = 32
SETTLED = 0.995  # the share of the normals that a layer explains when no more rows are sought
WHOLE = 0.98  # ... and when it is built on as it is, although passing its inputs through is an option
FREQUENT = 8  # duals, from which on a cluster is unlikely to be a piece of a deeper neuron
STABLE_GROWTH = 0.15  # of the number of frequent rows, from one round to the next
LAST_LAYER = 0.4  # with a smaller share of its duals unexplained, a layer may be the last


@dataclass(frozen=True)
class Options:
    anneal: Anneal
    key: tuple[int, ...]
    replicas: int
    cross_layer: bool
    effort: int  # grows with the rounds that made no progress
    last: bool = False  # no more duals will come, so every layer is tried as the last one


def recover(findings: Findings, retired: Tensor, earlier: tuple[Memo, ...], options: Options) -> Geometry:
    if len(findings.segments) < MIN_SEGMENTS:
        return Geometry()
    descent = _Descent(findings, earlier, options)
    stratum: Stratum | None = Stratum.first(findings, retired, descent.draws)
    while stratum is not None and len(descent.geometry.levels) < MAX_DEPTH:
        stratum = descent.add_level(stratum)
    return descent.geometry


class _Descent:
    def __init__(self, findings: Findings, earlier: tuple[Memo, ...], options: Options) -> None:
        self.findings, self.earlier, self.options = findings, earlier, options
        self.draws = Draws(*options.key, device=findings.duals.point.device)
        self.geometry, self.least_miss = Geometry(), torch.inf

    def add_level(self, stratum: Stratum) -> Stratum | None:
        """Read one more layer. Returns the next one's stratum, if it is worth reading."""
        depth = len(self.geometry.levels)
        before = self.earlier[depth] if depth < len(self.earlier) else None
        if len(stratum.numbers) < 2 or len(stratum.segments) < MIN_SEGMENTS:
            return None
        rows, solid = self._rows(stratum, before)
        if not rows.members:
            return None
        slope = None if depth else find_slope(rows, self.findings.duals)
        if slope:
            self.geometry = replace(self.geometry, slope=slope)
            stratum = replace(stratum, prefix=replace(stratum.prefix, slope=slope))
        stable = _is_stable(rows, before)
        used = rows.first(solid)
        if stable and self.options.cross_layer:
            used = rows.first(solid + _frequent(rows.members[solid:]))
            used = replace(used, layer=gated(used.layer, stratum.ends(), stratum.segments.chain))
        used = used.weighed()
        found = Orientation(torch.ones_like(used.layer.rows[:, 0]), rows.layer.rows[:0, :-1])
        if not used.members:
            return self._add(rows, used, found, stable, 0.0)
        reading = stratum.under(used)
        self.geometry = replace(self.geometry, loose=stratum.numbers[reading.unexplained])
        if len(reading.known) < MIN_SEGMENTS:
            return self._add(rows, used, found, stable, reading.coverage)

        orienter = self._orienter(reading)
        found = orienter.plain(before.signs if before and len(before.signs) == len(used.members) else None)
        if reading.unexplained_share() < LAST_LAYER or self.options.last:
            classes = int(self.findings.segments.classes.max()) + 1
            ending = find_ending(reading, found, classes, self.options.cross_layer, self.draws)
            below = self.geometry
            self._add(rows, used, ending.orientation, stable, reading.coverage)
            self.geometry = replace(self.geometry, head=ending.head, fit=ending.fit * reading.coverage, rough=None)
            if ending.fit >= MIN_FIT:
                return None
            closer = ending.miss < self.least_miss / 2
            self.least_miss = ending.miss if closer else self.least_miss
            self.geometry = replace(below, rough=self.geometry if closer else below.rough)
        if stratum.prefix.slope:
            found = replace(found, complete=bool(slope) or stable)
        elif stratum.is_noisy and orienter.can_tell(found.signs):
            # Faint neurons leave normals unexplained, and a span or all inputs in their place would drown the next layer.
            found = found if found.explained > 0.5 or not self.options.cross_layer or not stable else orienter.with_persistent() or found
        elif not (found.complete and found.explained >= WHOLE) and stable and self.options.cross_layer:
            wider = None if found.complete else orienter.with_persistent()
            found = wider if wider and wider.explained >= WHOLE else orienter.opened()
        self._add(rows, used, found, stable, reading.coverage)
        return reading.above(self.geometry.levels[-1].layer, found.signs) if found.complete or stable else None

    def _rows(self, stratum: Stratum, before: Memo | None) -> tuple[Rows, int]:
        effort, count = self.options.effort, len(stratum.numbers)
        # The newest duals first, since every new pair has one. When that stalls, older ones get a turn too.
        seeds = (torch.arange(count, device=stratum.numbers.device) + effort * count * self.draws.uniform(count) / 2)
        seeds = seeds.argsort(descending=True)[: 0 if before and before.settled and not effort else count]
        earlier, partners = before.members if before else (), PARTNERS * 2 ** min(effort, 2)
        first = not self.geometry.levels
        return find_rows(stratum.signatures(), stratum.ends(), earlier, seeds, first=first, noisy=stratum.is_noisy, partners=partners)

    def _orienter(self, reading: Reading) -> Orienter:
        options = self.options
        return Orienter(
            reading.patches(self.draws),
            reading.rows.layer.rows[:, :-1],
            reading.at_segments.value[reading.known].median(0).values > 0,
            self.geometry.slope,
            options.anneal,
            options.replicas,
            epochs=1 + min(options.effort, 2),
            key=(*options.key, len(self.geometry.levels)),
        )

    def _add(self, rows: Rows, used: Rows, found: Orientation, stable: bool, coverage: float) -> None:
        kept = len(used.members) + sum(len(members) > 2 for members in rows.members[len(used.members) :])
        memo = Memo(rows.members[:kept], found.signs, found.complete and found.explained >= SETTLED, stable)
        level = Level(found.applied(used.layer), memo, rows, found.complete, coverage)
        self.geometry = replace(self.geometry, levels=(*self.geometry.levels, level))


def _is_stable(rows: Rows, before: Memo | None) -> bool:
    if before is not None and before.stable:
        return True
    frequent = _frequent(rows.members)
    if sorted(map(len, rows.members))[-1 - frequent // 2] < 1.5 * FREQUENT:
        return False
    if frequent == len(rows.members):
        return True
    return before is not None and 0 < frequent <= (1 + STABLE_GROWTH) * _frequent(before.members)


def _frequent(clusters: Sequence[Tensor]) -> int:
    return sum(len(members) >= FREQUENT for members in clusters)
