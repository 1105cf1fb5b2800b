"""From dual points to layers, first to last. It makes no query, and starts afresh in every round.

Only the clusters' memberships carry over, so a layer that was wrong is mended when more duals arrive.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws
from extractlab.attacks.cryptanalysis.clustering import PARTNERS
from extractlab.attacks.cryptanalysis.crosslayer import consistency, recover_span
from extractlab.attacks.cryptanalysis.duals import Findings
from extractlab.attacks.cryptanalysis.gating import gated
from extractlab.attacks.cryptanalysis.geometry import Geometry, Level, Memo
from extractlab.attacks.cryptanalysis.last_layer import GOOD_FIT, MIN_FIT, Ending, find_ending, linear_head
from extractlab.attacks.cryptanalysis.orient import Orientation, Orienter
from extractlab.attacks.cryptanalysis.rows import FREQUENT, Rows, find_rows
from extractlab.attacks.cryptanalysis.signs import Anneal
from extractlab.attacks.cryptanalysis.slope import find_slope
from extractlab.attacks.cryptanalysis.stratum import Reading, Stratum
from extractlab.models.training import one_thread

MAX_DEPTH = 24
MIN_SEGMENTS = 32
SETTLED = 0.995  # the share of the normals that a layer explains when no more rows are sought
WHOLE = 0.98  # ... and when it is built on as it is, although passing its inputs through is an option
SAMPLED = 0.35  # duals per weight that the median row needs before the layer can count as stable
STABLE_GROWTH = 0.15  # of the number of frequent rows, from one round to the next
EXPANSIVE = 1.5  # with more rows than this many times its inputs, the normals cannot show a layer's signs
LAST_LAYER = 0.4  # with a smaller share of its duals unexplained, a layer may be the last
TESTED_DUALS = 96
BROAD = 0.5  # the share of the boundary on which a layer must be known for a copy to start from it
NOISY_FIT = 0.5  # of the segments, for an output layer when faint neurons are missing below it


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
    first = Stratum.first(findings, retired, descent.draws)
    stratum: Stratum | None = first
    # Duals that belong to no ReLU network can make a factorisation fail. The layers below that point still
    # stand.
    with one_thread(), suppress(torch.linalg.LinAlgError):
        while stratum is not None and len(descent.geometry.levels) < MAX_DEPTH:
            stratum = descent.add_level(stratum)
        if not descent.geometry.levels:
            head, fit = linear_head(first, descent.classes)
            return Geometry(head=head, fit=fit) if fit >= GOOD_FIT else Geometry()
    return descent.geometry


@dataclass(frozen=True)
class _Draft:
    """A layer whose signs are still to be found."""

    rows: Rows  # all that the duals give
    chosen: Rows  # those of them to build on
    filled: Rows  # the same, with their unknown weights gated
    stable: bool

    def level(self, found: Orientation, coverage: float) -> Level:
        rows, count = self.rows, len(self.chosen.members)
        kept = count + sum(len(members) > 2 for members in rows.members[count:])
        # A span also explains a neuron that was merely missed, so the search for rows goes on beside one.
        settled = found.complete and found.explained >= SETTLED and not len(found.span)
        memo = Memo(rows.members[:kept], found.signs, settled, self.stable)
        return Level(found.applied(self.filled.layer), memo, rows, found.complete, coverage)


class _Descent:
    def __init__(self, findings: Findings, earlier: tuple[Memo, ...], options: Options) -> None:
        self.findings, self.earlier, self.options = findings, earlier, options
        self.draws = Draws(*options.key, device=findings.duals.point.device)
        self.classes = int(findings.segments.classes.max()) + 1
        self.geometry, self.least_miss = Geometry(), torch.inf
        self.below: tuple[_Draft, Reading, Orientation] | None = None  # the last level, if it has a span

    def add_level(self, stratum: Stratum) -> Stratum | None:
        """Read one more layer. Returns the next one's stratum, if it is worth reading."""
        depth = len(self.geometry.levels)
        before = self.earlier[depth] if depth < len(self.earlier) else None
        if len(stratum.numbers) < 2 or len(stratum.segments) < MIN_SEGMENTS:
            return None
        draft = self._draft(stratum, before)
        if not draft.rows.members:
            return None
        if narrower := self._seen_through(draft):
            return narrower
        if slope := None if depth else find_slope(draft.rows, self.findings.duals):
            self.geometry = replace(self.geometry, slope=slope)
            stratum = replace(stratum, prefix=replace(stratum.prefix, slope=slope))
        reading = stratum.under(draft.filled) if draft.filled.members else None
        if reading is None or len(reading.known) < MIN_SEGMENTS:
            rows = draft.filled.layer.rows
            unsigned = Orientation(torch.ones_like(rows[:, 0]), rows[:0, :-1])
            self.geometry = self.geometry.with_level(draft.level(unsigned, 0.0))
            return None
        self.geometry = replace(self.geometry, loose=stratum.numbers[reading.unexplained])

        orienter = self._orienter(reading)
        found = orienter.plain(
            before.signs if before and len(before.signs) == len(orienter.weights) else None
        )
        if (reading.unexplained_share() < LAST_LAYER or self.options.last) and self._end(
            draft, reading, found
        ):
            return None
        # Under Leaky ReLU no row is ever off, so there is no span to test. With noise, faint neurons leave
        # normals unexplained, and a span or all inputs in their place would drown the next layer.
        expansive = len(orienter.weights) > EXPANSIVE * orienter.weights.shape[1]
        if (stratum.prefix.slope or stratum.is_noisy) and not expansive:
            found = replace(found, complete=bool(slope) or draft.stable)
        elif not (found.complete and found.explained >= WHOLE) and draft.stable and self.options.cross_layer:
            wider = None if found.complete else orienter.with_persistent()
            found = wider if wider and wider.explained >= WHOLE else orienter.opened()
        level = draft.level(found, reading.coverage)
        self.geometry = self.geometry.with_level(level)
        self.below = (draft, reading, found) if len(found.span) else None
        return reading.above(level.layer, found.signs) if found.complete or draft.stable else None

    def _seen_through(self, above: _Draft) -> Stratum | None:
        """Test the span of the level below on the clusters `above` it. If they show a smaller one, and the
        signs that go with it, put that in its place and return the stratum to read again."""
        if self.below is None:
            return None
        (draft, reading, found), self.below = self.below, None
        clusters = [members[:TESTED_DUALS] for members in above.rows.members if len(members) >= FREQUENT]
        tests = [consistency(*reading.stacked(found.signs, members)) for members in clusters]
        weights = reading.rows.layer.rows[:, :-1] * found.signs[:, None]
        folded = recover_span(
            tests, float(reading.stratum.duals.plane_error.median()), weights, self.geometry.slope
        )
        if folded is None or len(folded.span) >= len(found.span):
            return None
        found = Orientation(found.signs * folded.signs, folded.span, True, error=folded.error)
        level = draft.level(found, reading.coverage)
        self.geometry = replace(self.geometry, levels=(*self.geometry.levels[:-1], level))
        return reading.above(level.layer, found.signs)

    def _draft(self, stratum: Stratum, before: Memo | None) -> _Draft:
        effort, count, first = self.options.effort, len(stratum.numbers), not self.geometry.levels
        # The newest duals first, since every new pair has one. When that stalls, older ones get a turn too.
        age = (
            torch.arange(count, device=stratum.numbers.device)
            + effort * count * self.draws.uniform(count) / 2
        )
        searched = before is not None and (self.options.last or (before.settled and not effort))
        seeds = age.argsort(descending=True)[: 0 if searched else count]
        ends, earlier = stratum.ends(), before.members if before else ()
        partners = PARTNERS * 2 ** min(effort, 2)
        rows, solid = find_rows(
            stratum.signatures(),
            ends,
            earlier,
            seeds,
            first=first,
            noisy=stratum.is_noisy,
            partners=partners,
            stacked=any(layer.is_open for layer in stratum.prefix.layers),
        )
        stable = _is_stable(rows, before)
        # The first layer has no unknown weights. A row that is vague there is only imprecise.
        if not stable or not self.options.cross_layer or first:
            chosen = rows.first(solid).weighed()
            return _Draft(rows, chosen, chosen, stable)
        chosen = rows.first(solid + _frequent(rows.members[solid:]))
        filled = replace(chosen, layer=gated(chosen.layer, ends, stratum.segments.chain))
        return _Draft(rows, chosen.weighed(), filled.weighed(), stable)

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

    def _end(self, draft: _Draft, reading: Reading, found: Orientation) -> bool:
        """Try the layer as the last one. If it is not, remember it in case no later one comes closer."""
        ending = self._ending(draft, reading, found)
        ended = self.geometry.with_level(draft.level(ending.orientation, reading.coverage))
        ended = replace(ended, head=ending.head, fit=ending.fit * reading.coverage, rough=None)
        # On a corner of the boundary, any layer passes for the last. Only more duals could widen that corner.
        broad = reading.coverage >= BROAD
        if ending.fit >= (NOISY_FIT if reading.stratum.is_noisy else MIN_FIT) and (
            broad or not self.options.last
        ):
            self.geometry = ended
            return True
        if broad and ending.miss < self.least_miss / 2:
            self.geometry, self.least_miss = replace(self.geometry, rough=ended), ending.miss
        return False

    def _ending(self, draft: _Draft, reading: Reading, found: Orientation) -> Ending:
        classes = self.classes
        ending = find_ending(reading, found, classes, self.options.cross_layer, self.draws)
        if not len(ending.orientation.span) or ending.fit < MIN_FIT or draft.filled is draft.chosen:
            return ending
        # The span may only be making up for gated weights. If none is needed where the rows are really known,
        # the layer lacks no neuron, and fitting those weights will give the victim's own.
        bare = reading.stratum.under(draft.chosen)
        if len(bare.known) < 3 * MIN_SEGMENTS:
            return ending
        plain = find_ending(bare, ending.orientation.without_span(), classes, False, self.draws)
        if plain.fit < GOOD_FIT:
            return ending
        return replace(find_ending(reading, plain.orientation, classes, False, self.draws), fit=ending.fit)


def _is_stable(rows: Rows, before: Memo | None) -> bool:
    """Whether what the layer still lacks will be slow to come."""
    if before is not None and before.stable:
        return True
    frequent = _frequent(rows.members)
    if not frequent or sorted(map(len, rows.members))[-1 - frequent // 2] < max(
        1.5 * FREQUENT, SAMPLED * rows.layer.rows.shape[1]
    ):
        return False
    if frequent == len(rows.members):
        return True
    return before is not None and frequent <= (1 + STABLE_GROWTH) * _frequent(before.members)


def _frequent(clusters: Sequence[Tensor]) -> int:
    return sum(len(members) >= FREQUENT for members in clusters)
