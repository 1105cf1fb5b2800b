"""Turning a layer's unsigned rows into a layer: its signs, and the span of what it still lacks."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import identity, unit, where
from extractlab.attacks.cryptanalysis.cross_layer.span import (
    blind_spots,
    can_tell,
    is_complete,
    refine_span,
    widen_span,
)
from extractlab.attacks.cryptanalysis.prefix import EstimatedLayer
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.attacks.cryptanalysis.signs.patches import Patches, ResidualPatches
from extractlab.attacks.cryptanalysis.signs.search import Anneal, SignProblem, search_signs, vote


@dataclass(frozen=True)
class Orientation:
    """The signs of a layer's n rows, and the span of its p persistent neurons."""

    signs: Tensor  # (n,) ±1
    span: Tensor  # (p, m)
    complete: bool = False  # the normals show that the layer lacks nothing
    explained: float = 0.0  # the share of them that it explains
    error: float = 0.0  # of the span

    @classmethod
    def opened(cls, signs: Tensor, inputs: int) -> "Orientation":
        """The orientation that passes all inputs through beside the rows, so that the layer lacks nothing."""
        return cls(signs, identity(inputs, signs), True)

    def without_span(self) -> "Orientation":
        return Orientation(self.signs, self.span[:0])

    def applied(self, unsigned: EstimatedLayer) -> EstimatedLayer:
        """The layer of these rows with their signs, followed by the span as persistent units."""
        # A persistent unit needs no bias: the next layer's absorbs it.
        blur = self.error * torch.nn.functional.pad(identity(self.span.shape[1], self.span), (0, 1, 0, 1))
        return EstimatedLayer(
            torch.cat([unsigned.rows * self.signs[:, None], torch.nn.functional.pad(self.span, (0, 1))]),
            torch.cat([unsigned.spread, blur.expand(len(self.span), -1, -1)]),
            len(self.span),
        )


@dataclass(frozen=True)
class SignRecovery:
    """Finds the signs of one layer's rows from the normals, with or without persistent neurons."""

    patches: Patches
    weights: Tensor  # (n, m)
    usually_on: Tensor  # (n,) bool, for the rows as they are
    slope: float
    run: Anneal
    epochs: int
    key: tuple[int, ...]
    settings: CryptanalysisSettings

    def judged(self, signs: Tensor, span: Tensor | None = None) -> Orientation:
        """Fit `span` to these signs and test the two together."""
        if self.slope:  # no row is ever off, so there is no span to test
            return Orientation(signs, self.weights[:0])
        residuals, settings = self._residuals(signs), self.settings.persistent
        span = self.weights[:0] if span is None else refine_span(residuals, span, settings)
        if not is_complete(residuals, span, settings):
            explained = residuals.explained(span)
            return Orientation(
                signs, span, False, int(explained.sum()) / max(len(explained), settings.min_patches)
            )
        error = float(residuals.miss(span)[residuals.spare > len(span)].median())
        return Orientation(signs, span, True, float(residuals.explained(span).double().mean()), error)

    def plain(self, earlier: Tensor | None, needed: bool = True) -> Orientation:
        """Find the signs, assuming that no neuron is persistent. `earlier` ones stand if they still fit.

        Unless they are `needed` in any case, they are not searched for in a layer that is far from complete.
        """
        settings = self.settings.signs
        if earlier is not None and (kept := self.judged(earlier)).explained == 1 and self._is_tested(earlier):
            return kept
        voted = self.judged(vote(self.patches, self.weights, settings))
        if not needed and voted.explained in (0, 1):
            return voted
        searched = self.judged(self._search(voted.signs, self.weights[:0], settings.slack))
        if searched.explained == 1 or self.slope:
            return searched
        tight = self._search(searched.signs, self.weights[:0], settings.tight_slack)
        candidates = [searched, voted, *([] if tight.equal(searched.signs) else [self.judged(tight)])]
        return max(candidates, key=lambda found: (found.complete, found.complete * found.explained))

    def with_persistent(self) -> Orientation | None:
        """Signs and the smallest span that completes the layer, fitted in turn. None if there is none.

        It starts from the vote, because a search that ignores persistent neurons spoils right signs.
        """
        settings = self.settings.persistent
        signs, span = vote(self.patches, self.weights, self.settings.signs), self.weights[:0]
        while len(span) < settings.max_rank and not self.slope:
            residuals = self._residuals(signs)
            if not can_tell(residuals, len(span) + 1, settings):
                break
            span = widen_span(residuals, span, settings)
            if is_complete(residuals, span, settings):
                return self._narrowed(self.judged(signs, span))
            if len(span) in settings.searched_ranks:
                searched = self._search(signs, span, self.settings.signs.slack)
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
        rows, settings = unit(self.weights), self.settings.persistent
        for _ in range(len(found.span)):
            span = found.span
            inside = where((rows - rows @ span.T @ span).norm(dim=1) < settings.inside_span)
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
        blind = blind_spots(self._residuals(found.signs), found.span, settings)
        span = torch.cat([found.span, blind])
        return self.opened() if len(span) >= span.shape[1] else replace(found, span=span)

    def _is_tested(self, signs: Tensor) -> bool:
        """Whether each row is off at a patch with room to disagree. A wrong sign shows nowhere else."""
        return bool((~self.patches.active(signs))[self._residuals(signs).spare > 0].any(0).all())

    def _search(self, start: Tensor, span: Tensor, slack: float) -> Tensor:
        problem = SignProblem.of(self.patches, self.weights, span, self.slope, slack)
        replicas, key = self.settings.replicas, (*self.key, len(span))
        return search_signs(problem, start, self.run, replicas, self.epochs, key, self.settings.signs)

    def _residuals(self, signs: Tensor) -> ResidualPatches:
        return ResidualPatches.of(self.patches, self.weights, signs, self.settings.signs)
