"""Seeing a layer through the next one (Ito, Miura and Todo, arXiv 2510.06692).

A neuron of the next layer is described over the stacked features [outputs of this layer, its inputs].
Its weights on the inputs come from this layer's persistent neurons, and from rows with the wrong sign.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.cryptanalysis.arrays import identity
from extractlab.cryptanalysis.prefix import Layer


@dataclass(frozen=True)
class Folded:
    signs: Tensor  # (n,) ±1 to multiply the rows by
    span: Tensor  # (p, m) orthonormal rows that span the persistent neurons


def opened(layer: Layer) -> Layer:
    """The layer's switching rows with all of its inputs passed through: it gives the stacked features."""
    size = layer.rows.shape[1] - 1
    return with_span(layer, identity(size, layer.rows), 0.0)


def with_span(layer: Layer, span: Tensor, error: float) -> Layer:
    """The layer's switching rows, then `span` (p, m) as persistent units that are good to `error`."""
    rows, spread = layer.rows[: layer.switching], layer.spread[: layer.switching]
    blur = error * identity(rows.shape[1], rows)
    blur[-1, -1] = 0  # a persistent unit's bias is absorbed by the next layer's
    return Layer(
        torch.cat([rows, torch.nn.functional.pad(span, (0, 1))]),
        torch.cat([spread, blur.expand(len(span), -1, -1)]),
        len(span),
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
    return Folded(1 - 2 * wrong, torch.linalg.svd(rest(wrong)).Vh[: rank_of(wrong)])
