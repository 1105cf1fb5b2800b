"""Seeing a layer through the next one (Ito, Miura and Todo, arXiv 2510.06692).

A neuron of the next layer is described over the stacked features [outputs of this layer, its inputs].
Its weights on the inputs come from this layer's persistent neurons, and from rows with the wrong sign.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import identity, unit
from extractlab.attacks.cryptanalysis.duals import Duals
from extractlab.attacks.cryptanalysis.prefix import Local, with_bias

MARGIN = 10.0  # standard errors
ISOLATION = 1e4  # between the smallest eigenvalue and the next
UNSEEN = 1e-4  # a direction this much weaker than the strongest has not been seen
SPARE_READERS = 3  # any q rows span q dimensions, so a span needs this many more to vouch for it


@dataclass(frozen=True)
class Folded:
    signs: Tensor  # (n,) ±1 to multiply the rows by
    span: Tensor  # (p, m) orthonormal rows that span the persistent neurons
    error: float = 0.0


@dataclass(frozen=True)
class Consistency:
    row: Tensor  # (features + 1,) of length 1, the best fit
    misfit: (
        float  # the smallest generalised eigenvalue: the squared share of the row's gradients that is amiss
    )
    runner_up: float
    determined: bool  # every feature has been seen on, and every recovered neuron off

    def holds(self, error: float) -> bool:
        """Whether the duals belong to one neuron: one eigenvalue is zero, to within `error`, and only one."""
        return self.misfit < (MARGIN * error) ** 2 and self.runner_up > ISOLATION * self.misfit


def consistency(duals: Duals, local: Local) -> Consistency:
    """The paper's test: minimise vᵀLv / vᵀMv, where M sums all of the duals' Jacobians and L their parts
    outside the plane of the two normals. Each dual's position is one more row of both."""
    gradient, plane = torch.nn.functional.pad(local.gradient, (0, 1)), duals.plane()
    position = unit(with_bias(local.value))
    everything = torch.cat([gradient.flatten(0, 1), position])
    outside = torch.cat([(gradient - plane.mT @ (plane @ gradient)).flatten(0, 1), position])
    # Singular values of the two factors give the eigenvalues without squaring the condition number.
    _, sizes, axes = torch.linalg.svd(everything, full_matrices=False)
    seen = sizes > UNSEEN * sizes[0]
    whitening = axes[seen].T / sizes[seen]
    _, roots, vectors = torch.linalg.svd(outside @ whitening, full_matrices=False)
    determined = int(seen.sum()) == gradient.shape[2]
    return Consistency(
        unit(whitening @ vectors[-1]), float(roots[-1] ** 2), float(roots[-2:][0] ** 2), determined
    )


def recover_span(tests: Sequence[Consistency], error: float, weights: Tensor, slope: float) -> Folded | None:
    """The paper's span recovery, from the next layer's clusters on stacked features. None if too few pass."""
    passed = [test for test in tests if test.determined and test.holds(error)]
    if len(passed) < SPARE_READERS:
        return None
    # A row's error is its misfit, magnified by how weakly the next best row is ruled out.
    blur = max((test.misfit / test.runner_up) ** 0.5 for test in passed)
    folded = fold(torch.stack([test.row[:-1] for test in passed]), weights, slope, max(MARGIN * blur, 1e-9))
    return (
        Folded(folded.signs, folded.span, blur) if len(folded.span) + SPARE_READERS <= len(passed) else None
    )


def fold(readers: Tensor, weights: Tensor, slope: float, tolerance: float) -> Folded:
    """Explain next-layer rows over stacked features, (q, n + m), by signs and the smallest persistent span.

    `weights` are this layer's rows, (n, m). Since act(−z) = act(z) − (1 + slope) z, a wrong sign adds a known
    multiple of its row to every reader's input block. The rest of those blocks spans the persistent rows.
    `tolerance` is the readers' relative error.
    """
    outputs, inputs = readers[:, : len(weights)], readers[:, len(weights) :]
    effects = -(1 + slope) * outputs.T[:, :, None] * weights[:, None]  # (n, q, m)
    floor = tolerance * readers.norm()
    wrong = torch.zeros_like(weights[:, 0])

    def rest(wrong: Tensor) -> Tensor:
        return inputs - (wrong[:, None, None] * effects).sum(0)

    def rank_of(wrong: Tensor) -> int:
        return int((torch.linalg.svdvals(rest(wrong)) > floor).sum())

    for rank in range(rank_of(wrong)):
        guess = torch.zeros_like(wrong)
        for _ in range(20 if rank else 1):
            left, _, right = torch.linalg.svd(rest(guess))
            design = (left[:, rank:].T @ effects @ right[rank:].T).flatten(1)
            target = (left[:, rank:].T @ inputs @ right[rank:].T).flatten()
            guess = torch.linalg.solve(
                design @ design.T + floor**2 * identity(len(design), design), design @ target
            )
        guess = (guess > 0.5).double()
        if rank_of(guess) <= rank:
            wrong = guess
            break
    # The alternation can settle with a wrong sign hidden in the span, where it costs one rank.
    for flip in identity(len(wrong), wrong):
        wrong = min(wrong, (wrong - flip).abs(), key=rank_of)
    return Folded(1 - 2 * wrong, torch.linalg.svd(rest(wrong)).Vh[: rank_of(wrong)])
