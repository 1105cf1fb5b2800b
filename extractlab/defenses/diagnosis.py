"""Section 5 of the ADS-C paper: how the penalty will act on a victim, with no student trained.

`Diagnosis.to_json()` has a key for each field below, nested in the same way. Shares and costs are fractions
of the rows, margins are in log-units, and a number that is infinite or undefined is null.
"""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from extractlab.defenses.anatomy import Confidence, Contrast, Margins, Ranks, percentiles, quantile
from extractlab.defenses.composition import DEFAULT_FLOOR, budgets, flip_thresholds, margins
from extractlab.defenses.cost import measured_cost, predicted_cost
from extractlab.defenses.defense import Defense
from extractlab.defenses.signals import Signals
from extractlab.defenses.strengths import REGIME_QUANTILES, strength_grid
from extractlab.errors import InputError

POINTS_PER_DECADE = 10
TEMPERATURES = (2, 4)
FLOORS = (0.01, 0.05, 0.1, 0.2)
FLOOR_STRENGTHS = (1.0, 2.0)
ONE_PERCENT = 0.01


@dataclass(frozen=True)
class Regimes:
    """Strengths that divide the sweep of plain ADS (section 5-D). F is the share of labels flipped."""

    critical: float  # λ_c, the largest with F ≤ 1%
    cost_onset: float  # the largest with a predicted cost of at most one point
    inert_below: float  # F reaches 5%
    transition: float  # the median flip threshold
    saturated_above: float  # F reaches 80%


@dataclass(frozen=True)
class Curve:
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
class Price:
    defense: str
    strength: float
    variant: str
    predicted_cost: float | None


@dataclass(frozen=True)
class Diagnosis:
    rows: int
    classes: int
    accuracy: float
    confidence: Confidence  # Table 1
    margins: Margins  # Figure 2
    ranks: Ranks  # Figure 3
    contrast: Contrast  # Figure 4a
    flip_thresholds: dict[str, float]  # percentiles
    regimes: Regimes
    curve: Curve
    floors: list[FloorEffect]
    prices: list[Price]

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = json.loads(json.dumps(asdict(self)), parse_constant=lambda _: None)
        return document


def diagnose(signals: Signals, y: Tensor) -> Diagnosis:
    """From the logits and the penalty of rows that the victim did not train on, and their labels, (n,)."""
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
            Price(each.name, each.strength, each.variant, predicted_cost(each, signals, y))
            for each in _settings_to_price(logits, thresholds)
        ],
    )


def _largest_within(thresholds: Tensor, share: float) -> float:
    """The strength just past which more than `share` of the thresholds are crossed."""
    return float(thresholds.kthvalue(math.floor(share * len(thresholds)) + 1).values)


def _curve(signals: Signals, y: Tensor, thresholds: Tensor) -> Curve:
    # Whole decades that hold the paper's sweep, 0.001 to 10, and this victim's transition.
    ends = (0.001, 10, *strength_grid(thresholds, (ONE_PERCENT, 1 - ONE_PERCENT)))
    first, last = math.floor(math.log10(min(ends) / max(TEMPERATURES))), math.ceil(math.log10(max(ends)))
    steps = range(first * POINTS_PER_DECADE, last * POINTS_PER_DECADE + 1)
    strengths = [10 ** (step / POINTS_PER_DECADE) for step in steps]
    budget = budgets(signals.logits, signals.require("penalty"), strengths[-1], DEFAULT_FLOOR)

    def flipped(temperature: float) -> list[float]:
        return [float((thresholds <= temperature * strength).double().mean()) for strength in strengths]

    return Curve(
        strengths,
        flipped(1),
        {str(temperature): flipped(temperature) for temperature in TEMPERATURES},
        [predicted_cost(Defense("ads", strength), signals, y) for strength in strengths],
        [measured_cost(Defense("ads", strength), signals, y) for strength in strengths],
        [float(budget.clamp(max=strength).mean()) for strength in strengths],
    )


def _floor_effect(signals: Signals, y: Tensor, floor: float, strength: float) -> FloorEffect:
    defense, clean = Defense("ads-c", strength, floor), signals.logits.double().log_softmax(dim=1)
    terms = torch.where(clean.isfinite(), clean.exp() * (clean - defense(signals).log_probabilities), 0.0)
    budget = budgets(signals.logits, signals.require("penalty"), strength, floor)
    kl = max(0.0, float(terms.sum(dim=1).mean()))  # rounding can leave it a hair below zero
    return FloorEffect(floor, strength, float(budget.mean()), kl, measured_cost(defense, signals, y))


def _settings_to_price(logits: Tensor, thresholds: Tensor) -> list[Defense]:
    """The paper's variants, at strengths and margins on this victim's own scale."""
    strengths = strength_grid(thresholds)
    thin_margins = (float(f"{quantile(margins(logits), share):.2g}") for share in (0.05, 0.1))
    return [
        *(Defense("ads", each, temperature=tau) for tau in (1, *TEMPERATURES) for each in strengths),
        *(Defense("ads-c", each, enforcement=q) for q in (1, 0.9, 0.7, 0.5, 0.3) for each in strengths),
        *(Defense("ads-c", strengths[-1], min_strength=least) for least in (0.05, 0.2)),
        *(Defense("ads-c", strengths[-1], sacrifice=thin) for thin in thin_margins if 0 < thin < math.inf),
    ]
