"""Describes a victim's confidence and its penalty, from logits and penalties of shape (n, K)."""

import math
from dataclasses import dataclass

import torch
from scipy.stats import spearmanr
from torch import Tensor

from extractlab.defenses.composition import contrasts, margins

PERCENTILES = (1, 5, 10, 25, 50, 75, 80, 90, 95, 99)
MARGIN_BINS = 30
CONTRAST_BINS = 12
DEEP_RANK = 5  # the paper's mark for a class far from the prediction. The top class has rank 0.


@dataclass(frozen=True)
class Confidence:
    """Medians over the rows."""

    top_probability: float
    non_target_mass: float
    entropy: float  # in nats
    margin: float

    @classmethod
    def of(cls, logits: Tensor) -> "Confidence":
        p = logits.softmax(dim=1).sort(dim=1, descending=True).values
        columns = (p[:, 0], p[:, 1:].sum(dim=1), torch.special.entr(p).sum(dim=1), margins(logits))
        return cls(*(quantile(column, 0.5) for column in columns))


@dataclass(frozen=True)
class Margins:
    percentiles: dict[str, float]  # "1", "5", "10", "25", "50", "75", "80", "90", "95" and "99"
    share_below_one: float
    edges: list[float]  # of bins that are equally wide on a logarithmic axis
    shares: list[float]  # of all rows, in each bin. Ties and infinite margins are in none.

    @classmethod
    def of(cls, logits: Tensor) -> "Margins":
        margin = margins(logits).cpu()
        logs = margin[(margin > 0) & margin.isfinite()].log10()
        counts, edges = logs.histogram(MARGIN_BINS)
        below_one = float((margin < 1).double().mean())
        return cls(percentiles(margin), below_one, (10**edges).tolist(), (counts / len(margin)).tolist())


@dataclass(frozen=True)
class Ranks:
    """The penalty by the victim's ranking of the classes, from its top class down."""

    mean_penalty: list[float]
    most_boosted: list[float]  # the share of rows whose largest penalty is at each rank
    share_boosted_deep: float  # at rank 5 or beyond

    @classmethod
    def of(cls, logits: Tensor, penalty: Tensor) -> "Ranks":
        ranked = penalty.gather(1, logits.argsort(dim=1, descending=True, stable=True))
        shares = ranked.argmax(dim=1).bincount(minlength=ranked.shape[1]).double() / len(ranked)
        return cls(ranked.mean(dim=0).tolist(), shares.tolist(), float(shares[DEEP_RANK:].sum()))


@dataclass(frozen=True)
class ContrastBin:
    """Rows of similar margin, as many in each bin: their median margin, and their contrast's quartiles."""

    margin: float
    low: float
    median: float
    high: float


@dataclass(frozen=True)
class Contrast:
    percentiles: dict[str, float]
    spearman: float  # with the margin. NaN if either is constant.
    bins: list[ContrastBin]

    @classmethod
    def of(cls, logits: Tensor, penalty: Tensor) -> "Contrast":
        margin, contrast = margins(logits).cpu(), contrasts(logits, penalty).cpu()
        varies = all(len(each.unique()) > 1 for each in (margin, contrast))
        bins = [
            ContrastBin(
                quantile(margin[rows], 0.5), *(quantile(contrast[rows], q) for q in (0.25, 0.5, 0.75))
            )
            for rows in margin.argsort(stable=True).tensor_split(min(CONTRAST_BINS, len(margin)))
        ]
        spearman = float(spearmanr(margin.numpy(), contrast.numpy()).statistic) if varies else math.nan
        return cls(percentiles(contrast), spearman, bins)


def quantile(values: Tensor, share: float) -> float:
    """Interpolated between neighbours in `values`, (n,), and infinite if the upper one is."""
    upper = float(values.quantile(share, interpolation="higher"))
    return upper if math.isinf(upper) else float(values.quantile(share))


def percentiles(values: Tensor) -> dict[str, float]:
    return {str(percent): quantile(values, percent / 100) for percent in PERCENTILES}
