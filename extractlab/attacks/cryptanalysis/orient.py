"""Turning a layer's unsigned rows into a layer: its signs, and the span of what it still lacks."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis import signs as sign_search
from extractlab.attacks.cryptanalysis import span as spans
from extractlab.attacks.cryptanalysis.arrays import identity, unit, where
from extractlab.attacks.cryptanalysis.patches import Leftover, Patches
from extractlab.attacks.cryptanalysis.prefix import Layer

MAX_RANK = 10
SEARCHED_RANKS = (1, 3, 6)  # at the others, a wrong sign costs one more rank, which is taken out afterwards
# A row that lies this close to the fitted span was only added to it to make up for its wrong sign.
INSIDE_SPAN = 1e-2


@dataclass(frozen=True)
class Orientation:
    signs: Tensor  # (n,) ±1
    span: Tensor  # (p, m)
    complete: bool = False  # the normals show that the layer lacks nothing
    explained: float = 0.0  # the share of them that it explains
    error: float = 0.0  # of the span

    @classmethod
    def opened(cls, signs: Tensor, inputs: int) -> "Orientation":
        """The layer passes all its inputs through beside its rows, so it lacks nothing."""
        return cls(signs, identity(inputs, signs), True)

    def without_span(self) -> "Orientation":
        return Orientation(self.signs, self.span[:0])

    def applied(self, unsigned: Layer) -> Layer:
        """The rows with their signs, then the span as persistent units."""
        # A persistent unit needs no bias: the next layer's absorbs it.
        blur = self.error * torch.nn.functional.pad(identity(self.span.shape[1], self.span), (0, 1, 0, 1))
        return Layer(
            torch.cat([unsigned.rows * self.signs[:, None], torch.nn.functional.pad(self.span, (0, 1))]),
            torch.cat([unsigned.spread, blur.expand(len(self.span), -1, -1)]),
            len(self.span),
        )


@dataclass(frozen=True)
class Orienter:
    patches: Patches
    weights: Tensor  # (n, m)
    usually_on: Tensor  # (n,) bool, for the rows as they are
    slope: float
    run: sign_search.Anneal
    replicas: int
    epochs: int
    key: tuple[int, ...]

    def judged(self, signs: Tensor, span: Tensor | None = None) -> Orientation:
        """Fit `span` to these signs and test the two together."""
        if self.slope:  # no row is ever off, so there is no span to test
            return Orientation(signs, self.weights[:0])
        leftover = Leftover.of(self.patches, self.weights, signs)
        span = self.weights[:0] if span is None else spans.refine(leftover, span)
        if not spans.is_complete(leftover, span):
            explained = leftover.explained(span)
            return Orientation(
                signs, span, False, int(explained.sum()) / max(len(explained), spans.MIN_PATCHES)
            )
        error = float(leftover[leftover.spare > len(span)].miss(span).median())
        return Orientation(signs, span, True, float(leftover.explained(span).double().mean()), error)

    def plain(self, earlier: Tensor | None) -> Orientation:
        """Signs on the assumption that no neuron is persistent. `earlier` ones stand if they still fit."""
        if earlier is not None and (kept := self.judged(earlier)).explained == 1:
            return kept
        voted = sign_search.vote(self.patches, self.weights)
        searched = self._search(voted, self.weights[:0], sign_search.SLACK)
        if (found := self.judged(searched)).explained == 1 or self.slope:
            return found
        candidates = [searched, voted, self._search(searched, self.weights[:0], sign_search.TIGHT_SLACK)]
        return max(
            map(self.judged, candidates), key=lambda found: (found.complete, found.complete * found.explained)
        )

    def with_persistent(self) -> Orientation | None:
        """Signs and the smallest span that completes the layer, fitted in turn. None if there is none.

        It starts from the vote, because a search that ignores persistent neurons spoils right signs.
        """
        signs, span = sign_search.vote(self.patches, self.weights), self.weights[:0]
        while len(span) < MAX_RANK and not self.slope:
            leftover = Leftover.of(self.patches, self.weights, signs)
            if not spans.can_tell(leftover, len(span) + 1):
                break
            span = spans.widen(leftover, span)
            if spans.is_complete(leftover, span):
                return self._narrowed(self.judged(signs, span))
            if len(span) in SEARCHED_RANKS:
                searched = self._search(signs, span, sign_search.SLACK)
                if not searched.equal(signs) and (found := self.judged(searched, span)).complete:
                    return self._narrowed(found)
        return None

    def opened(self) -> Orientation:
        """Where no span can be fitted: pass all inputs through, which needs neither signs nor a span.

        Each row is turned to be off on its commoner side, so that few features are on at once.
        """
        return Orientation.opened(torch.where(self.usually_on, -1.0, 1.0).double(), self.weights.shape[1])

    def _narrowed(self, found: Orientation) -> Orientation:
        """Take out of the span what a flipped sign explains. Then add its blind spots, which the next layer
        can see."""
        rows = unit(self.weights)
        for _ in range(len(found.span)):
            span = found.span
            inside = where((rows - rows @ span.T @ span).norm(dim=1) < INSIDE_SPAN)
            for row in inside.tolist():
                signs = found.signs.clone()
                signs[row] *= -1
                others = torch.linalg.svd((span @ rows[row])[None]).Vh[1:] @ span
                if (smaller := self.judged(signs, others)).complete:
                    found = smaller
                    break
            else:
                break
        if not len(found.span):
            return found
        blind = spans.blind_spots(Leftover.of(self.patches, self.weights, found.signs), found.span)
        span = torch.cat([found.span, blind])
        return self.opened() if len(span) >= span.shape[1] else replace(found, span=span)

    def _search(self, start: Tensor, span: Tensor, slack: float) -> Tensor:
        problem = sign_search.SignProblem.of(self.patches, self.weights, span, self.slope, slack)
        return sign_search.search(
            problem, start, self.run, self.replicas, self.epochs, (*self.key, len(span))
        )
