"""A cheap guess at which duals share a neuron, so that the exact test sees only a few pairs.

Each dual's plane is lifted from the subspace to the layer's features. A pair is scored by how nearly its
planes meet on the features that both see. That is exact where the layers below have full rank, and a fair
guess elsewhere. It needs only matrix products: a lifted plane is zero outside its support, so every masked
inner product is a plain one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TINY, Draws, TensorTable, batches
from extractlab.attacks.cryptanalysis.prefix import BIAS
from extractlab.attacks.cryptanalysis.signatures.constraints import Signatures, along_a_normal, solved
from extractlab.attacks.cryptanalysis.workers import Workers
from extractlab.models.training import one_thread

# Two planes in three shared coordinates always meet, so only coordinates beyond these carry evidence.
FREE_COORDINATES = 3
RIDGE = 1e-11  # relative to a Jacobian's squared size. It stands in for the directions that one lacks
BLUR_MARGIN = 30.0  # planes that miss each other by more than this many errors cannot be one neuron's
# A row's "known" weights may still be well off, so it rules a dual out only by a wide miss on many features.
ROW_MISS, ROW_FEATURES = 0.2, 8
EXACT_PARTNERS, MANY_FEATURES = 2, 40
TASK_NUMBERS = 2**23  # of the Gram matrices that one task factorises


@dataclass(frozen=True)
class LiftedPlanes(TensorTable):
    """For each of n duals, the smallest rows whose gradients are its mean normal and its bend."""

    mean: Tensor  # (n, m + 1)
    bend: Tensor
    blur: Tensor  # (n,) their relative error, which is infinite where other rows have those gradients too

    @classmethod
    def of(cls, signatures: Signatures, workers: Workers) -> "LiftedPlanes":
        each = signatures.constraint_numbers if signatures.jacobian.weights else 1
        parts = batches(len(signatures), each, TASK_NUMBERS)
        return cls.join(workers.compute(_lift_share, None, [_own(signatures, part) for part in parts]))


def _own(signatures: Signatures, part: slice) -> Signatures:
    """A copy of some signatures. A slice would take all the others with it to a worker."""
    return signatures[torch.arange(part.start, part.stop, device=signatures.dual.device)]


@one_thread()
def _lift_share(_: None, signatures: Signatures) -> LiftedPlanes:
    each = signatures.constraint_numbers if signatures.jacobian.weights else 1
    return LiftedPlanes.join([_lifted(signatures[part]) for part in batches(len(signatures), each)])


def _lifted(signatures: Signatures) -> LiftedPlanes:
    rows, size, features = signatures.plane[:, :, :-1], signatures.size, signatures.jacobian.features
    magnified = torch.full_like(size, features**0.5)  # the length to which lifting takes unit noise
    if signatures.jacobian.weights:
        gram = signatures.jacobian.grams()
        gram.diagonal(dim1=1, dim2=2).add_(RIDGE * size[:, None] ** 2)
        noise = Draws(0, device=size.device).normal(1, 2, features) * (signatures.weight > 0)[:, None]
        both = solved(torch.linalg.cholesky_ex(gram.mT).L, torch.cat([rows, noise], 1).mT).mT
        rows, magnified = both[:, :2], (both[:, 2:] * noise).sum(2).mean(1).sqrt()
    values = BIAS * signatures.position[:, :-1] / signatures.position[:, -1:]
    rows = torch.cat([rows, -(rows @ values[:, :, None]) / BIAS], 2)
    blur = signatures.plane_error / size * magnified / rows[:, 1, :-1].norm(dim=1)
    blur = blur * (1 + values.square().mean(1) / BIAS**2).sqrt()
    full_rank = (magnified * size).square() < 1e-3 / RIDGE
    return LiftedPlanes(rows[:, 0], rows[:, 1], torch.where(full_rank, blur, torch.inf))


@dataclass(frozen=True)
class Candidates:
    """The likeliest partners of each of s seeds, best first."""

    duals: Tensor  # (s, c)
    possible: Tensor  # (s, c) bool
    certain: Tensor  # (s, c) bool: the score is exact, and says that the planes meet


@dataclass(frozen=True)
class Shortlist:
    """Scores pairs of duals, and duals against a row."""

    planes: LiftedPlanes
    half_angle: Tensor  # (n,)

    def partners(self, seeds: Tensor, others: Tensor, count: int) -> Candidates:
        """The `count` likeliest partners among the `others` for each of the `seeds`."""
        seed, other = self.planes[seeds], self.planes[others]
        seed_support, other_support = _support(seed), _support(other)
        # m and b are a plane's mean and bend. Lower case belongs to the seed, upper case to the other.
        mm, mb, bb = _squares(seed) @ other_support.T
        MM, MB, BB = seed_support @ _squares(other).mT
        ours = torch.stack([seed.mean, seed.bend])
        (mM, bM), (mB, bB) = ours @ other.mean.T, ours @ other.bend.T

        # Take the other's plane out of the seed's, one direction after the other.
        ratio = MB / (MM + TINY)
        BB, mB, bB = BB - ratio * MB + TINY, mB - ratio * mM, bB - ratio * bM
        left_mm = mm - mM * mM / (MM + TINY) - mB * mB / BB
        left_mb = mb - mM * bM / (MM + TINY) - mB * bB / BB
        left_bb = bb - bM * bM / (MM + TINY) - bB * bB / BB
        mix = -left_mb / left_mm  # the row bend + mix * mean comes closest
        miss = (left_bb + mix * left_mb) / (bb + mix * (2 * mb + mix * mm))

        spare = (seed_support @ other_support.T - FREE_COORDINATES).clamp_min(0)
        score = (spare * miss.clamp(1e-14, 1).log()).nan_to_num(0.0)
        allowed = (BLUR_MARGIN * (seed.blur[:, None] + other.blur)).square()
        void = along_a_normal(mix, torch.ones_like(mix), self.half_angle[seeds, None])
        void |= (seeds[:, None] == others) | (miss > allowed)
        scores, best = score.masked_fill(void, torch.inf).topk(min(count, len(others)), largest=False)
        certain = ((allowed < 1e-3) & (spare >= ROW_FEATURES)).gather(1, best)
        # Where the scores are exact but for their errors, a true partner is among the very first.
        late = torch.arange(best.shape[1], device=best.device) >= EXACT_PARTNERS
        outranked = late & allowed.gather(1, best).isfinite() & (spare.gather(1, best) >= MANY_FEATURES)
        return Candidates(others[best], scores.isfinite() & ~outranked, certain)

    def likeness(self, row: Tensor, known: Tensor, duals: Tensor) -> Tensor:
        """Score `duals` against a row that is `known` on some features: low if likely, inf if ruled out."""
        planes = self.planes[duals]
        (mm, mb, bb), support = _squares(planes) @ known, _support(planes)
        m, b = planes.mean @ (row * known), planes.bend @ (row * known)
        inside = (bb * m * m - 2 * mb * m * b + mm * b * b) / (mm * bb - mb * mb)
        miss = 1 - inside / (support @ (row * row * known))
        spare = (support @ known - FREE_COORDINATES + 1).clamp_min(0)
        ruled_out = (miss > (BLUR_MARGIN * planes.blur).square().clamp_min(ROW_MISS)) & (
            spare >= ROW_FEATURES
        )
        return (spare * miss.clamp(1e-14, 1).log()).nan_to_num(0.0).masked_fill(ruled_out, torch.inf)


def _support(planes: LiftedPlanes) -> Tensor:
    return (planes.bend != 0).double()


def _squares(planes: LiftedPlanes) -> Tensor:
    return torch.stack([planes.mean**2, planes.mean * planes.bend, planes.bend**2])
