"""Seeing a layer through the next one (Ito, Miura and Todo, arXiv 2510.06692).

A neuron of the next layer is described over the stacked features [outputs of this layer, its inputs].
Its weights on the inputs come from this layer's persistent neurons, and from rows with the wrong sign.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import identity, unit
from extractlab.attacks.cryptanalysis.boundary.duals import Duals
from extractlab.attacks.cryptanalysis.prefix import LocalFeatures, with_bias
from extractlab.attacks.cryptanalysis.settings import PersistentSettings


@dataclass(frozen=True)
class SignsAndSpan:
    """A layer's signs and the span of its persistent neurons, as the next layer shows them."""

    signs: Tensor  # (n,) ±1 to multiply the rows by
    span: Tensor  # (p, m) orthonormal rows that span the persistent neurons
    error: float = 0.0


@dataclass(frozen=True)
class Consistency:
    """The outcome of testing whether a set of duals belongs to one neuron."""

    row: Tensor  # (features + 1,) of length 1, the best fit
    misfit: float  # the smallest eigenvalue: the squared share of the row's gradients that is amiss
    runner_up: float  # the next smallest
    determined: bool  # every feature has been seen on, and every recovered neuron off

    def holds(self, error: float, settings: PersistentSettings) -> bool:
        """Whether the duals belong to one neuron: one eigenvalue is zero, to within `error`, and only one."""
        return (
            self.misfit < (settings.margin * error) ** 2 and self.runner_up > settings.isolation * self.misfit
        )


def consistency(duals: Duals, local: LocalFeatures, settings: PersistentSettings) -> Consistency:
    """Test whether the duals belong to one neuron, by the paper's generalised eigenproblem.

    It minimises vᵀLv / vᵀMv, where M sums all of the duals' Jacobians and L their parts outside the plane of
    the two normals. Each dual's position is one more row of both.
    """
    gradient, plane = torch.nn.functional.pad(local.jacobian.dense(), (0, 1)), duals.plane()
    position = unit(with_bias(local.value))
    everything = torch.cat([gradient.flatten(0, 1), position])
    outside = torch.cat([(gradient - plane.mT @ (plane @ gradient)).flatten(0, 1), position])
    # Singular values of the two factors give the eigenvalues without squaring the condition number.
    _, sizes, axes = torch.linalg.svd(everything, full_matrices=False)
    seen = sizes > settings.unseen * sizes[0]
    whitening = axes[seen].T / sizes[seen]
    _, roots, vectors = torch.linalg.svd(outside @ whitening, full_matrices=False)
    determined = int(seen.sum()) == gradient.shape[2]
    return Consistency(
        unit(whitening @ vectors[-1]), float(roots[-1] ** 2), float(roots[-2:][0] ** 2), determined
    )


def recover_span(
    tests: Sequence[Consistency], error: float, weights: Tensor, slope: float, settings: PersistentSettings
) -> SignsAndSpan | None:
    """Recover the persistent span from tests of the next layer's clusters. None if too few pass."""
    passed = [test for test in tests if test.determined and test.holds(error, settings)]
    if len(passed) < settings.spare_rows:
        return None
    # A row's error is its misfit, magnified by how weakly the next best row is ruled out.
    blur = max((test.misfit / test.runner_up) ** 0.5 for test in passed)
    solved = solve_signs_and_span(
        torch.stack([test.row[:-1] for test in passed]), weights, slope, max(settings.margin * blur, 1e-9)
    )
    return (
        SignsAndSpan(solved.signs, solved.span, blur)
        if len(solved.span) + settings.spare_rows <= len(passed)
        else None
    )


def solve_signs_and_span(next_rows: Tensor, weights: Tensor, slope: float, tolerance: float) -> SignsAndSpan:
    """Explain next-layer rows over stacked features, (q, n + m), by signs and the smallest persistent span.

    `weights` are this layer's rows, (n, m). Since act(−z) = act(z) − (1 + slope) z, a wrong sign adds a known
    multiple of its row to the input block of each of them. What is left spans the persistent rows.
    `tolerance` is the relative error of `next_rows`.
    """
    # It factorises hundreds of small matrices in turn, at which a GPU is far slower than the CPU.
    device, next_rows, weights = weights.device, next_rows.cpu(), weights.cpu()
    outputs, inputs = next_rows[:, : len(weights)], next_rows[:, len(weights) :]
    effects = -(1 + slope) * outputs.T[:, :, None] * weights[:, None]  # (n, q, m)
    floor = tolerance * next_rows.norm()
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
    span = torch.linalg.svd(rest(wrong)).Vh[: rank_of(wrong)]
    return SignsAndSpan((1 - 2 * wrong).to(device), span.to(device))
