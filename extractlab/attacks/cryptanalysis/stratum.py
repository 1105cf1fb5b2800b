"""The duals and segments as one layer sees them: through the layers below, and only where those are known."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, where
from extractlab.attacks.cryptanalysis.duals import Duals, Findings, Segments
from extractlab.attacks.cryptanalysis.patches import Patches
from extractlab.attacks.cryptanalysis.prefix import SURE, Layer, Local, Prefix
from extractlab.attacks.cryptanalysis.rows import Rows
from extractlab.attacks.cryptanalysis.signatures import Signatures

# Points are left out where the known layers are this many times less sure than a normal, within limits.
DOUBT_MARGIN, LEAST_DOUBT, MOST_DOUBT = 100.0, 1e-4, 1e-2
MOST_BLUR = 0.15  # radians. A dual whose plane is less sure than this would match its neighbours too
MAX_SEGMENTS = 5000
PATCHES = 384
MOST_NUMBERS = 10**8  # in the Jacobians of all duals, of which a few copies are held at once


def capacity(width: int) -> int:
    """How many duals of a network this wide can be read at once."""
    return MOST_NUMBERS // width**2


@dataclass(frozen=True)
class Stratum:
    prefix: Prefix
    numbers: Tensor  # of the duals that the layers below leave unexplained, ascending
    duals: Duals
    at_duals: Local
    segments: Segments
    at_segments: Local
    sampled: int  # how many segments there were before any layer's doubt left some out
    max_doubt: float

    @classmethod
    def first(cls, findings: Findings, retired: Tensor, draws: Draws) -> "Stratum":
        blur = findings.duals.plane_error * findings.duals.point.shape[1] ** 0.5
        numbers = where(~retired & (blur < MOST_BLUR))
        duals = findings.duals[numbers]
        segments = findings.segments[
            draws.shuffled(where(findings.segments.error > 0))[
                : min(MAX_SEGMENTS, capacity(duals.point.shape[1]))
            ]
        ]
        doubt = float((DOUBT_MARGIN * segments.error.median()).clamp(LEAST_DOUBT, MOST_DOUBT))
        at_duals, at_segments = Local.at(duals.point), Local.at(segments.middle())
        return cls(Prefix(), numbers, duals, at_duals, segments, at_segments, len(segments), doubt)

    @property
    def is_noisy(self) -> bool:
        return self.max_doubt > LEAST_DOUBT

    def signatures(self) -> Signatures:
        return Signatures.of(self.numbers, self.duals, self.at_duals)

    def ends(self) -> Tensor:
        """The features at both ends of the segments: (2, s, m)."""
        return self.prefix.features(torch.stack([self.segments.start, self.segments.end]))

    def under(self, rows: Rows) -> "Reading":
        at_duals, at_segments = self.at_duals.through(rows.layer), self.at_segments.through(rows.layer)
        # A dual that merely lies on a row's surface is taken to be a poor dual of that row.
        error = self.duals.point_error[:, None] * at_duals.gradient.norm(dim=1)
        on_surface = at_duals.value.square() < SURE**2 * (at_duals.value_variance + error.square())
        on_surface &= at_duals.value_variance < self.max_doubt**2
        unexplained = ~on_surface.any(1) & ~torch.isin(self.numbers, torch.cat(rows.members))
        known = where(at_segments.doubt() < self.max_doubt)
        return Reading(self, rows, at_duals, at_segments, unexplained, known)


@dataclass(frozen=True)
class Reading:
    """A stratum with a layer's unsigned rows laid over it."""

    stratum: Stratum
    rows: Rows
    at_duals: Local  # the rows' pre-activations
    at_segments: Local
    unexplained: Tensor  # (duals,) bool
    known: Tensor  # the segments at which all rows are known

    @property
    def coverage(self) -> float:
        return len(self.known) / self.stratum.sampled

    def unexplained_share(self) -> float:
        sure = self.at_duals.doubt() < self.stratum.max_doubt
        return int((self.unexplained & sure).sum()) / max(1, int(sure.sum()))

    def patches(self, draws: Draws) -> Patches:
        """A sample of the segments that says most about signs."""
        stratum, known = self.stratum, draws.shuffled(self.known)
        # The more features are on, the more room a normal has to contradict a wrong guess.
        room = (stratum.at_segments.value[known] != 0).sum(1) + 3 * draws.normal(len(known))
        known = known[room.argsort(descending=True)]
        # Each neuron's rarer side must be among the patches, or nothing would decide its sign.
        above = self.at_segments.value[known] > 0
        rarer = above ^ (above.double().mean(0) > 0.5)
        wanted = (rarer & (rarer.cumsum(0) <= PATCHES // (2 * above.shape[1]) + 1)).any(1)
        chosen = known[wanted.long().argsort(descending=True, stable=True)[:PATCHES]]
        values, segments = self.at_segments[chosen], stratum.segments[chosen]
        error = torch.hypot(segments.error, values.doubt())
        return Patches.of(stratum.at_segments[chosen], segments.normal, error, values.value)

    def outputs(self, layer: Layer, signs: Tensor, chosen: Tensor) -> Local:
        """At the `chosen` segments, the outputs of `layer`: these rows times `signs`, then its persistent
        units."""
        return self._outputs(layer, signs, self.at_segments[chosen], self.stratum.at_segments[chosen])

    def stacked(self, signs: Tensor, numbers: Tensor) -> tuple[Duals, Local]:
        """The duals with these `numbers`, and at them these rows' outputs beside all their inputs."""
        chosen = torch.searchsorted(self.stratum.numbers, numbers)
        values = self.at_duals[chosen]
        values = replace(values, value=values.value * signs, gradient=values.gradient * signs)
        outputs = values.activated(self.rows.layer, self.stratum.prefix.slope)
        return self.stratum.duals[chosen], outputs.beside(self.stratum.at_duals[chosen])

    def above(self, layer: Layer, signs: Tensor) -> Stratum:
        """The stratum of the next layer."""
        stratum, left = self.stratum, where(self.unexplained)
        at_duals = self._outputs(layer, signs, self.at_duals[left], stratum.at_duals[left])
        at_segments = self._outputs(layer, signs, self.at_segments, stratum.at_segments)
        duals, segments = (
            where(at_duals.doubt() < stratum.max_doubt),
            where(at_segments.doubt() < stratum.max_doubt),
        )
        return replace(
            stratum,
            prefix=replace(stratum.prefix, layers=(*stratum.prefix.layers, layer)),
            numbers=stratum.numbers[left[duals]],
            duals=stratum.duals[left[duals]],
            at_duals=at_duals[duals],
            segments=stratum.segments[segments],
            at_segments=at_segments[segments],
        )

    def _outputs(self, layer: Layer, signs: Tensor, values: Local, inputs: Local) -> Local:
        values = replace(values, value=values.value * signs, gradient=values.gradient * signs)
        if layer.persistent:
            values = values.beside(
                inputs.through(Layer(layer.rows[len(signs) :], layer.spread[len(signs) :], layer.persistent))
            )
        return values.activated(layer, self.stratum.prefix.slope)
