"""Adds the ADS penalty to a victim's logits: at full strength (ADS), or within each row's margin (ADS-C).

Equation numbers are those of the ADS-C paper, arXiv 2607.15467. Everything here is float64, because
float32 probabilities underflow to zero at useful strengths.
"""

import math

import torch
from torch import Tensor

from extractlab.errors import InputError
from extractlab.models.threshold import DecisionThreshold

DEFAULT_FLOOR = 0.05


def ads_c(logits: Tensor, penalty: Tensor, strength: float = 3.0, floor: float = DEFAULT_FLOOR) -> Tensor:
    """The probabilities that ADS-C serves: (n, K), (n, K) -> (n, K) float64.

    Each row gets as much of `penalty` as it can take, up to `strength`, while every rival stays `floor`
    log-units behind the top class, or as far behind as it was. The argmax is that of `logits`, ties included.
    """
    return keep_top_class(
        ads_c_log_probabilities(logits, penalty, strength, floor).exp(), logits.argmax(dim=1)
    )


def ads_log_probabilities(logits: Tensor, penalty: Tensor, strength: float | Tensor) -> Tensor:
    """Equation 4, which may change the top class: (n, K), (n, K), a number or (n, 1) -> (n, K)."""
    gap, rate = _gaps_and_rates(logits, penalty)
    return (strength * rate - gap).log_softmax(dim=1)


def ads_c_log_probabilities(logits: Tensor, penalty: Tensor, strength: float, floor: float) -> Tensor:
    """Algorithm 1: (n, K), (n, K) -> (n, K)."""
    _check_setting("strength", strength)
    _check_setting("floor", floor)
    # Stored class by class, because work along short rows is several times slower.
    gap, rate = (each.T.contiguous().T for each in _gaps_and_rates(logits, penalty))
    served_gap = gap - _budgets(gap, rate, strength, floor)[:, None] * rate
    # Already true in exact arithmetic. With huge gaps, rounding can swallow the floor.
    scores = -served_gap.maximum(gap.clamp(max=floor))
    return scores.T.log_softmax(dim=0).T.contiguous()


def ads_clipped_log_probabilities(logits: Tensor, penalty: Tensor, strength: float, floor: float) -> Tensor:
    """Equation 4, with every rival at least `floor` behind the clean top class: (n, K), (n, K) -> (n, K)."""
    gap, rate = _gaps_and_rates(logits, penalty)
    served_gap = (gap - strength * rate).clamp(min=floor).scatter(1, logits.argmax(dim=1, keepdim=True), 0.0)
    return (-served_gap).log_softmax(dim=1)


def budgets(logits: Tensor, penalty: Tensor, strength: float, floor: float) -> Tensor:
    """Equation 9: the strength that ADS-C gives each row. (n, K), (n, K) -> (n,)."""
    return _budgets(*_gaps_and_rates(logits, penalty), strength, floor)


def flip_thresholds(logits: Tensor, penalty: Tensor) -> Tensor:
    """Equation 6: the strength at which ADS changes each row's label, or infinity. (n, K), (n, K) -> (n,)."""
    return _first_crossing(*_gaps_and_rates(logits, penalty))


def contrasts(logits: Tensor, penalty: Tensor) -> Tensor:
    """Equation 5: how fast the most favoured rival gains on the top class. (n, K), (n, K) -> (n,)."""
    _, rate = _gaps_and_rates(logits, penalty)
    return rate.scatter(1, logits.argmax(dim=1, keepdim=True), -math.inf).amax(dim=1)


def margins(logits: Tensor, threshold: DecisionThreshold | None = None) -> Tensor:
    """The top logit less the runner-up, or the distance to a nearer `threshold`: (n, K) -> (n,)."""
    logits = logits.double()
    top, place = logits.max(dim=1, keepdim=True)
    gaps = top[:, 0] - logits.scatter(1, place, -torch.inf).amax(dim=1)
    return gaps.minimum(threshold.margins(logits)) if threshold else gaps


def keep_top_class(probabilities: Tensor, top: Tensor) -> Tensor:
    """Where rounding has made a rival level with `top`, (n,), and argmax would pick it, add one last bit."""
    lost = probabilities.argmax(dim=1) != top
    if not lost.any():
        return probabilities
    highest = probabilities.amax(dim=1).detach()
    is_top = torch.arange(probabilities.shape[1], device=top.device) == top[:, None]
    return torch.where(is_top & lost[:, None], highest.nextafter(highest + 1)[:, None], probabilities)


def _gaps_and_rates(logits: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
    """How far each class is behind the top one, and how fast the penalty closes that gap."""
    if not (isinstance(logits, Tensor) and isinstance(penalty, Tensor)):
        raise InputError("logits and penalty must be torch tensors.")
    if logits.ndim != 2 or logits.shape != penalty.shape or logits.shape[1] == 0:
        raise InputError(
            f"logits and penalty must share one shape (n, K), "
            f"not {tuple(logits.shape)} and {tuple(penalty.shape)}."
        )
    logits, penalty = logits.double(), penalty.double()
    highest, top = logits.max(dim=1, keepdim=True)
    gap, rate = highest - logits, penalty - penalty.gather(1, top)
    # A logit of minus infinity is fine: it is the logarithm of a probability of exactly zero.
    if (gap.sum() + (0 * rate).sum()).isnan():
        raise InputError(
            "logits or penalty hold NaN or infinity. Only a rival's logit may be minus infinity."
        )
    return gap, rate


def _budgets(gap: Tensor, rate: Tensor, strength: float, floor: float) -> Tensor:
    return _first_crossing(gap - floor, rate).clamp(0, strength)


def _first_crossing(gap: Tensor, rate: Tensor) -> Tensor:
    return torch.where(rate > 0, gap / rate, math.inf).amin(dim=1)


def _check_setting(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise InputError(f"{name} must be a finite number, 0 or more, not {value}.")
