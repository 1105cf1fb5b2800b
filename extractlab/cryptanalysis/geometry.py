"""From dual points to layers, first to last. It makes no query, and starts afresh in every round.

Only the clusters' memberships carry over, so a layer that was wrong is mended when more duals arrive.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from extractlab.cryptanalysis import crosslayer
from extractlab.cryptanalysis.arrays import Draws, where
from extractlab.cryptanalysis.clustering import PARTNERS
from extractlab.cryptanalysis.duals import Findings, Segments
from extractlab.cryptanalysis.guide import Guide
from extractlab.cryptanalysis.head import Head, fit_head
from extractlab.cryptanalysis.network import NEVER, Network
from extractlab.cryptanalysis.orient import Orientation, Orienter
from extractlab.cryptanalysis.patches import Patches
from extractlab.cryptanalysis.prefix import SURE, Layer, Local, Prefix, with_bias
from extractlab.cryptanalysis.rows import Rows, find_rows
from extractlab.cryptanalysis.signatures import Signatures
from extractlab.cryptanalysis.signs import Anneal
from extractlab.cryptanalysis.slope import find_slope

import os

DEBUG = os.environ.get("XD")
MAX_DEPTH = 24
# Points are left out where the known layers are this many times less sure than a normal, within limits.
DOUBT_MARGIN, LEAST_DOUBT, MOST_DOUBT = 100.0, 1e-4, 1e-2
SETTLED = 0.995
MIN_SEGMENTS = 32
MAX_SEGMENTS = 6000
PATCHES = 384
HEAD_SEGMENTS = 1500
HEAD_FIT = 0.75  # the share of segments that an output layer must reproduce
WELL_SAMPLED = 4  # duals per row, from which on it is unlikely that a frequent neuron is still missing


@dataclass(frozen=True)
class Level:
    """One hidden layer, and how it was found."""

    layer: Layer
    memo: "Memo"
    complete: bool
    coverage: float  # the share of all segments at which this layer and those below are known


@dataclass(frozen=True)
class Memo:
    """What the next round is told of a layer."""

    members: tuple[Tensor, ...]  # the duals of each row
    signs: Tensor
    settled: bool  # hardly a normal is unexplained, so there is no need to look for more rows


@dataclass(frozen=True)
class Geometry:
    levels: tuple[Level, ...] = ()
    slope: float = 0.0
    head: Tensor | None = None  # (K, m + 1), once the last hidden layer has been reached
    fit: float = 0.0  # the share of all segments that the head reproduces
    loose: Tensor | None = None  # the numbers of the duals that no row explains

    @property
    def prefix(self) -> Prefix:
        return Prefix(tuple(level.layer for level in self.levels), self.slope)

    @property
    def memos(self) -> tuple[Memo, ...]:
        return tuple(level.memo for level in self.levels)

    @property
    def score(self) -> float:
        """Grows by at least 1 with every neuron found, and also as rows are filled in."""
        return sum(level.layer.switching * (1 + level.coverage) for level in self.levels) + 20 * self.fit

    def network(self) -> Network | None:
        if self.head is None:
            return None
        layers = [level.layer for level in self.levels]
        return Network(
            (*(x.rows for x in layers), self.head), tuple(x.persistent for x in layers), self.slope
        )

    def guide(self) -> Guide:
        complete = 0
        while (
            complete < len(self.levels)
            and self.levels[complete].complete
            and self.levels[complete].coverage > 0.85
        ):
            complete += 1
        return Guide(self.prefix.to("cpu"), complete)


@dataclass(frozen=True)
class Options:
    anneal: Anneal
    key: tuple[int, ...]
    replicas: int
    cross_layer: bool
    effort: int  # rounds without progress


def recover(findings: Findings, retired: Tensor, earlier: tuple[Memo, ...], options: Options) -> Geometry:
    if len(findings.segments) < MIN_SEGMENTS:
        return Geometry()
    descent = _Descent(findings, retired, earlier, options)
    while len(descent.geometry.levels) < MAX_DEPTH and descent.next_layer():
        pass
    return descent.geometry


class _Descent:
    def __init__(
        self, findings: Findings, retired: Tensor, earlier: tuple[Memo, ...], options: Options
    ) -> None:
        self.findings, self.earlier, self.options = findings, earlier, options
        self.draws = Draws(*options.key, device=findings.duals.point.device)
        self.geometry = Geometry()
        self.max_doubt = float(
            (DOUBT_MARGIN * findings.segments.error.median()).clamp(LEAST_DOUBT, MOST_DOUBT)
        )
        self.duals = where(~retired)
        self.at_duals = Local.at(findings.duals.point[self.duals])
        every = torch.arange(len(findings.segments), device=retired.device)
        self.segments = findings.segments[self.draws.shuffled(every)[:MAX_SEGMENTS]]
        self.sampled = len(self.segments)
        self.at_segments = Local.at(self.segments.middle())

    def next_layer(self) -> bool:
        """Add a level. Returns whether to look for another."""
        depth = len(self.geometry.levels)
        if len(self.duals) < 2 or len(self.segments) < MIN_SEGMENTS:
            return False
        before = self.earlier[depth] if depth < len(self.earlier) else None
        rows = self._rows(before)
        if rows is None:
            return False
        slope_known = False
        if depth == 0:
            slope = find_slope(rows, self.findings.duals)
            slope_known = slope is not None
            self.geometry = replace(self.geometry, slope=slope or 0.0)
        slope = self.geometry.slope
        values = self.at_segments.through(rows.layer)
        known = where(values.doubt() < self.max_doubt)
        at_duals = self.at_duals.through(rows.layer)
        unexplained = self._unexplained(rows, at_duals)
        self.geometry = replace(self.geometry, loose=self.duals[unexplained])
        stable = before is not None and len(rows.members) <= len(before.members)
        stable = stable or min(map(len, rows.members)) >= WELL_SAMPLED
        if DEBUG:
            print(
                "  L",
                depth + 1,
                "duals",
                len(self.duals),
                "segs",
                len(self.segments),
                "rows",
                len(rows.members),
                "members",
                sorted(map(len, rows.members))[:6],
                "known",
                len(known),
                "unexpl",
                int(unexplained.sum()),
                "doubt %.1e" % values.doubt().median(),
                "slope",
                slope,
            )
        if len(known) < MIN_SEGMENTS:
            self._add(rows, Orientation(torch.ones_like(values.value[0]), rows.layer.rows[:0, :-1]), 0.0)
            return False
        coverage = len(known) / self.sampled
        orienter = self._orienter(rows, values, known)
        same = before is not None and len(before.signs) == len(rows.members) and before.settled
        found = orienter.plain(before.signs if before and same else None)
        sure = at_duals.doubt() < self.max_doubt
        if (unexplained & sure).sum() < 0.5 * sure.sum() and self._finish(rows, found, known, coverage):
            return False
        if slope:
            found = replace(found, complete=slope_known or stable)
        if not found.complete and stable and self.options.cross_layer:
            found = orienter.with_persistent() or found
        if DEBUG:
            print("    complete", found.complete, "span", len(found.span), found.error)
        layer = self._add(rows, found, coverage)
        if not (found.complete or stable):
            return False
        self._advance(layer, unexplained)
        return True

    def _rows(self, before: Memo | None) -> Rows | None:
        signatures = Signatures.of(self.duals, self.findings.duals[self.duals], self.at_duals)
        ends = self.geometry.prefix.features(torch.stack([self.segments.start, self.segments.end]))
        partners = PARTNERS * 2 ** min(self.options.effort, 2)
        return find_rows(
            signatures,
            ends,
            before.members if before else (),
            first=not self.geometry.levels,
            partners=partners,
            seek=not (before and before.settled) or self.options.effort > 0,
        )

    def _unexplained(self, rows: Rows, at_duals: Local) -> Tensor:
        """Which duals belong to no row. One that merely lies on a row's surface is taken to be a poor dual of it."""
        error = self.findings.duals.point_error[self.duals, None] * at_duals.gradient.norm(dim=1)
        on_surface = at_duals.value.square() < SURE**2 * (at_duals.value_variance + error.square())
        sharp = at_duals.value_variance < self.max_doubt**2
        return ~(on_surface & sharp).any(1) & ~torch.isin(self.duals, torch.cat(rows.members))

    def _orienter(self, rows: Rows, values: Local, known: Tensor) -> Orienter:
        # Each neuron's rarer side must be among the patches, or nothing would decide its sign.
        known = self.draws.shuffled(known)
        above = values.value[known] > 0
        rarer = above ^ (above.double().mean(0) > 0.5)
        wanted = (rarer & (rarer.cumsum(0) <= PATCHES // (2 * above.shape[1]) + 1)).any(1)
        chosen = known[wanted.long().argsort(descending=True, stable=True)[:PATCHES]]
        error = torch.hypot(self.segments.error[chosen], values[chosen].doubt())
        patches = Patches.of(
            self.at_segments[chosen], self.segments.normal[chosen], error, values.value[chosen]
        )
        options = self.options
        key = (*options.key, len(self.geometry.levels))
        return Orienter(
            patches, rows.layer.rows[:, :-1], self.geometry.slope, options.anneal, options.replicas, key
        )

    def _add(self, rows: Rows, found: Orientation, coverage: float) -> Layer:
        layer = _signed(rows.layer, found)
        level = Level(
            layer, Memo(rows.members, found.signs, found.explained >= SETTLED), found.complete, coverage
        )
        self.geometry = replace(self.geometry, levels=(*self.geometry.levels, level))
        return layer

    def _advance(self, layer: Layer, unexplained: Tensor) -> None:
        slope = self.geometry.slope
        at_duals = self.at_duals[unexplained].through(layer).activated(layer, slope)
        sure = at_duals.doubt() < self.max_doubt
        self.duals, self.at_duals = self.duals[unexplained][sure], at_duals[sure]
        at_segments = self.at_segments.through(layer).activated(layer, slope)
        sure = at_segments.doubt() < self.max_doubt
        self.segments, self.at_segments = self.segments[sure], at_segments[sure]

    def _finish(self, rows: Rows, found: Orientation, known: Tensor, coverage: float) -> bool:
        """Try this layer as the last one."""
        pairs = self.segments.classes[known]
        frequency = pairs.flatten().bincount()
        chance = frequency[pairs].amin(1).double() ** -1
        chosen = known[
            (self.draws.uniform(len(known)).log() / chance).argsort(descending=True)[:HEAD_SEGMENTS]
        ]
        head = self._head(_signed(rows.layer, found), chosen)
        if head.fits.double().mean() < HEAD_FIT:
            stacked = crosslayer.opened(_signed(rows.layer, found))
            head = self._head(stacked, chosen)
            if DEBUG:
                print("    stacked head", head.fits.double().mean(), head.miss)
            if head.fits.double().mean() < HEAD_FIT:
                return False
            support = self.segments.classes[chosen][head.fits].flatten().bincount(minlength=len(head.rows))
            readers = head.rows[support >= min(30, int(support.topk(2).values[1])), :-1]
            folded = crosslayer.fold(
                readers - readers.mean(0),
                stacked.rows[: stacked.switching, :-1],
                self.geometry.slope,
                max(1e-5, 10 * head.miss),
            )
            if len(folded.span) and not self.options.cross_layer:
                return False
            found = Orientation(found.signs * folded.signs, folded.span, True, error=head.miss)
            head = self._head(_signed(rows.layer, found), chosen)
        fit = float(head.fits.double().mean()) * coverage
        if DEBUG:
            print("    head", head.fits.double().mean(), head.miss, "span", len(found.span))
        self._add(rows, replace(found, complete=True, explained=0.0), coverage)
        unseen = ~head.rows.any(1)
        head.rows[unseen, -1] = NEVER
        self.geometry = replace(self.geometry, head=head.rows, fit=fit)
        return True

    def _head(self, layer: Layer, chosen: Tensor) -> Head:
        segments = self.segments[chosen]
        local = self.at_segments[chosen].through(layer).activated(layer, self.geometry.slope)
        ridge = torch.ones_like(with_bias(local.value)[0])
        ridge[layer.switching : -1] = 100.0
        error = torch.hypot(segments.error, local.doubt().nan_to_num(1.0, 1.0))
        count = int(self.findings.segments.classes.max()) + 1
        return fit_head(local, segments.normal, error, segments.classes, count, ridge)


def _signed(layer: Layer, found: Orientation) -> Layer:
    return crosslayer.with_span(
        replace(layer, rows=layer.rows * found.signs[:, None]), found.span, found.error
    )
