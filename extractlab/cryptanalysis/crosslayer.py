"""Seeing a layer through the next one (Ito, Miura and Todo, arXiv 2510.06692).

A neuron of the next layer is described over the stacked features [outputs of this layer, its inputs].
Its weights on the inputs come from this layer's persistent neurons, and from rows with the wrong sign.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.cryptanalysis.arrays import identity


@dataclass(frozen=True)
class Folded:
    signs: Tensor  # (n,) ±1 to multiply the rows by
    span: Tensor  # (p, m) orthonormal rows that span the persistent neurons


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
    return Folded(1 - 2 * wrong, torch.linalg.svd(rest(wrong)).Vh[: rank_of(wrong)])
