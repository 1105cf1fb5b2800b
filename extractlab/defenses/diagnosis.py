"""Section 5 of the ADS-C paper: how the penalty will act on a victim, with no student trained.

`Diagnosis.to_json()` has a key for each field below, nested in the same way. Shares and costs are fractions
of the rows, margins are in log-units, and a number that is infinite or undefined is null.
"""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from scipy.stats import spearmanr
from torch import Tensor

from extractlab.defenses.composition import DEFAULT_FLOOR, budgets, contrasts, flip_thresholds, margins
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.ads import Ads
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.signals import Signals
from extractlab.defenses.strengths import REGIME_QUANTILES, strength_grid
from extractlab.errors import InputError

PERCENTILES = (1, 5, 10, 25, 50, 75, 80, 90, 95, 99)
MARGIN_BINS = 30
CONTRAST_BINS = 12
DEEP_RANK = 5  # the paper's mark for a class far from the prediction. The top class has rank 0.
POINTS_PER_DECADE = 10
TEMPERATURES = (2, 4)
FLOORS = (0.01, 0.05, 0.1, 0.2)
FLOOR_STRENGTHS = (1.0, 2.0)
ONE_PERCENT = 0.01


@dataclass(frozen=True)
class Confidence:
    """How confident the victim is, as medians over the rows."""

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
    """How far the top logit leads the runner-up."""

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
    """How fast the penalty lets the most favoured rival gain on the top class."""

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


@dataclass(frozen=True)
class Regimes:
    """Strengths that divide the sweep of plain ADS (section 5-D). F is the share of labels flipped."""

    critical: float  # λ_c, the largest with F ≤ 1%
    cost_onset: float  # the largest with a predicted cost of at most one point
    inert_below: float  # F reaches 5%
    transition: float  # the median flip threshold
    saturated_above: float  # F reaches 80%


@dataclass(frozen=True)
class FlipCurve:
    """Figures 4b, 5 and 6. Every list has a value for each of `strengths`, a logarithmic grid."""

    strengths: list[float]
    flipped: list[float]  # F(λ)
    flipped_at_temperature: dict[str, list[float]]  # "2" and "4": F(τλ)
    predicted_cost: list[float | None]  # of plain ADS
    measured_cost: list[float]
    effective_strength: list[float]  # the mean of ADS-C's budgets, at the default floor


@dataclass(frozen=True)
class FloorEffect:
    """Appendix C: ADS-C at one floor and strength."""

    floor: float
    strength: float
    effective_strength: float
    served_kl: float
    measured_cost: float


@dataclass(frozen=True)
class PredictedCost:
    """The served accuracy that one setting should cost."""

    defense: str
    strength: float
    variant: str
    predicted_cost: float | None


@dataclass(frozen=True)
class Diagnosis:
    """All that diagnosis.json holds under its key `diagnosis`."""

    rows: int
    classes: int
    accuracy: float
    confidence: Confidence  # Table 1
    margins: Margins  # Figure 2
    ranks: Ranks  # Figure 3
    contrast: Contrast  # Figure 4a
    flip_thresholds: dict[str, float]  # percentiles
    regimes: Regimes
    curve: FlipCurve
    floors: list[FloorEffect]
    prices: list[PredictedCost]

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = json.loads(json.dumps(asdict(self)), parse_constant=lambda _: None)
        return document


def diagnose(signals: Signals, y: Tensor) -> Diagnosis:
    """Describe the penalty, from the signals and the labels, (n,), of rows that did not train the victim."""
    if not len(signals) or y.shape != (len(signals),):
        raise InputError(
            f"A diagnosis needs one or more rows with a label each, not {len(signals)} rows "
            f"and labels of shape {tuple(y.shape)}."
        )
    logits, penalty = signals.logits.double(), signals.require("penalty").double()
    y = y.to(logits.device)
    thresholds, correct = flip_thresholds(logits, penalty), logits.argmax(dim=1) == y
    return Diagnosis(
        rows=len(logits),
        classes=logits.shape[1],
        accuracy=float(correct.double().mean()),
        confidence=Confidence.of(logits),
        margins=Margins.of(logits),
        ranks=Ranks.of(logits, penalty),
        contrast=Contrast.of(logits, penalty),
        flip_thresholds=percentiles(thresholds),
        regimes=Regimes(
            _largest_within(thresholds, ONE_PERCENT),
            _largest_within(thresholds.where(correct, math.inf), ONE_PERCENT),
            *(quantile(thresholds, share) for share in REGIME_QUANTILES),
        ),
        curve=_curve(signals, y, thresholds),
        floors=[_floor_effect(signals, y, m, strength) for strength in FLOOR_STRENGTHS for m in FLOORS],
        prices=[
            PredictedCost(each.name, each.strength, each.variant, each.predicted_cost(signals, y))
            for each in _settings_to_price(logits, thresholds)
        ],
    )


def _largest_within(thresholds: Tensor, share: float) -> float:
    """The strength just past which more than `share` of the thresholds are crossed."""
    return float(thresholds.kthvalue(math.floor(share * len(thresholds)) + 1).values)


def _curve(signals: Signals, y: Tensor, thresholds: Tensor) -> FlipCurve:
    # Whole decades that hold the paper's sweep, 0.001 to 10, and this victim's transition.
    ends = (0.001, 10, *strength_grid(thresholds, (ONE_PERCENT, 1 - ONE_PERCENT)))
    first, last = math.floor(math.log10(min(ends) / max(TEMPERATURES))), math.ceil(math.log10(max(ends)))
    steps = range(first * POINTS_PER_DECADE, last * POINTS_PER_DECADE + 1)
    strengths = [10 ** (step / POINTS_PER_DECADE) for step in steps]
    budget = budgets(signals.logits, signals.require("penalty"), strengths[-1], DEFAULT_FLOOR)

    def flipped(temperature: float) -> list[float]:
        return [float((thresholds <= temperature * strength).double().mean()) for strength in strengths]

    return FlipCurve(
        strengths,
        flipped(1),
        {str(temperature): flipped(temperature) for temperature in TEMPERATURES},
        [Ads(strength=strength).predicted_cost(signals, y) for strength in strengths],
        [measured_cost(Ads(strength=strength), signals, y) for strength in strengths],
        [float(budget.clamp(max=strength).mean()) for strength in strengths],
    )


def _floor_effect(signals: Signals, y: Tensor, floor: float, strength: float) -> FloorEffect:
    defense, clean = AdsC(strength=strength, floor=floor), signals.logits.double().log_softmax(dim=1)
    terms = torch.where(clean.isfinite(), clean.exp() * (clean - defense(signals).log_probabilities), 0.0)
    budget = budgets(signals.logits, signals.require("penalty"), strength, floor)
    kl = max(0.0, float(terms.sum(dim=1).mean()))  # rounding can leave it a hair below zero
    return FloorEffect(floor, strength, float(budget.mean()), kl, measured_cost(defense, signals, y))


def _settings_to_price(logits: Tensor, thresholds: Tensor) -> list[Defense]:
    """The paper's variants, at strengths and margins on this victim's own scale."""
    strengths = strength_grid(thresholds)
    thin_margins = (float(f"{quantile(margins(logits), share):.2g}") for share in (0.05, 0.1))
    return [
        *(Ads(strength=each, temperature=tau) for tau in (1, *TEMPERATURES) for each in strengths),
        *(AdsC(strength=each, enforcement=q) for q in (1, 0.9, 0.7, 0.5, 0.3) for each in strengths),
        *(AdsC(strength=strengths[-1], min_strength=least) for least in (0.05, 0.2)),
        *(AdsC(strength=strengths[-1], sacrifice=thin) for thin in thin_margins if 0 < thin < math.inf),
    ]


def measured_cost(defense: Defense, signals: Signals, y: Tensor) -> float:
    """The accuracy of the logits in `signals`, less that of the answers that `defense` makes of them."""
    y = y.to(signals.logits.device)
    clean, served = (each.argmax(dim=1) == y for each in (signals.logits, defense(signals).probabilities))
    return (int(clean.sum()) - int(served.sum())) / len(y)


def quantile(values: Tensor, share: float) -> float:
    """The quantile at `share`.

    Interpolated between neighbours in `values`, (n,), and infinite if the upper one is.
    """
    upper = float(values.quantile(share, interpolation="higher"))
    return upper if math.isinf(upper) else float(values.quantile(share))


def percentiles(values: Tensor) -> dict[str, float]:
    return {str(percent): quantile(values, percent / 100) for percent in PERCENTILES}
