"""A cheap guess at which duals belong to one neuron, so that the exact test sees only a shortlist."""

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TINY
from extractlab.attacks.cryptanalysis.signatures import Signatures, along_a_normal

# Two planes in three shared coordinates always meet, so only coordinates beyond these carry evidence.
FREE_COORDINATES = 3


class Shortlist:
    """Scores pairs by how nearly their planes meet on the coordinates that both see.

    That is exact where the layers below have full rank, and a fair guess elsewhere. It needs only matrix
    products: a lifted plane is zero outside its support, so every masked inner product is a plain one.
    """

    def __init__(self, signatures: Signatures) -> None:
        self._half_angle = signatures.half_angle
        self._mean, self._bend = signatures.lifted.unbind(1)
        self._support = (self._bend != 0).double()
        self._squares = torch.stack([self._mean**2, self._mean * self._bend, self._bend**2])

    def partners(self, seeds: Tensor, others: Tensor, count: int) -> Tensor:
        """For each of the `seeds`, the `count` likeliest of the `others`: (seeds, count)."""
        # m and b are a plane's mean and bend. Lower case belongs to the seed, upper case to the other.
        mm, mb, bb = self._squares[:, seeds] @ self._support[others].T
        MM, MB, BB = self._support[seeds] @ self._squares[:, others].mT
        ours = torch.stack([self._mean[seeds], self._bend[seeds]])
        (mM, bM), (mB, bB) = ours @ self._mean[others].T, ours @ self._bend[others].T

        # Take the other's plane out of the seed's, one direction after the other.
        ratio = MB / (MM + TINY)
        BB, mB, bB = BB - ratio * MB + TINY, mB - ratio * mM, bB - ratio * bM
        left_mm = mm - mM * mM / (MM + TINY) - mB * mB / BB
        left_mb = mb - mM * bM / (MM + TINY) - mB * bB / BB
        left_bb = bb - bM * bM / (MM + TINY) - bB * bB / BB
        mix = -left_mb / left_mm  # the row bend + mix * mean comes closest
        miss = (left_bb + mix * left_mb) / (bb + mix * (2 * mb + mix * mm))

        spare = (self._support[seeds] @ self._support[others].T - FREE_COORDINATES).clamp_min(0)
        score = (spare * miss.clamp(1e-14, 1).log()).nan_to_num(0.0)
        void = along_a_normal(mix, torch.ones_like(mix), self._half_angle[seeds, None]) | (
            seeds[:, None] == others
        )
        return others[score.masked_fill(void, torch.inf).topk(min(count, len(others)), largest=False).indices]

    def likeness(self, row: Tensor, known: Tensor) -> Tensor:
        """The same score, lower for likelier, between every dual and a row that is `known` on some
        coordinates."""
        mm, mb, bb = self._squares @ known
        m, b = self._mean @ (row * known), self._bend @ (row * known)
        inside = (bb * m * m - 2 * mb * m * b + mm * b * b) / (mm * bb - mb * mb)
        miss = 1 - inside / (self._support @ (row * row * known))
        spare = (self._support @ known - FREE_COORDINATES + 1).clamp_min(0)
        return (spare * miss.clamp(1e-14, 1).log()).nan_to_num(0.0)
