"""The defenses that an audit tries: those that it may recommend, and those that the ADS-C paper compares."""

from collections.abc import Iterator, Sequence
from itertools import product

from torch import Tensor

from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.ads import Ads
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.methods.none import UNDEFENDED, NoDefense
from extractlab.defenses.registry import DEFENSES, usual_defenses
from extractlab.defenses.strengths import strength_grid
from extractlab.rows.numbers import feature_scales

# The paper's shallowest relaxations, and its most telling softeners.
ENFORCEMENT, TEMPERATURE, GATE, SACRIFICE = 0.9, 4.0, 0.5, 1.0
FLIPPED = 0.01  # the share of the labels that the minimum strength is chosen to change
# Inputs are rounded to about this share of a narrow feature's spread, which leaves most labels alone.
ROUNDING_SHARE, NARROW = 0.25, 0.25
SCALE_ROWS = 2000


def candidates(thresholds: Tensor) -> Iterator[list[Defense]]:
    """Each defense that an audit prices, at the strengths to try in turn.

    `thresholds`, (n,), are the flip thresholds of the attackers' rows.
    """
    for kind in DEFENSES.values():
        if kind.priced != "never":
            strengths = strength_grid(thresholds, ())[-1:] if kind.saturates else kind.usual_strengths
            yield [kind(strength=each) for each in strengths] or [kind()]


def compared(thresholds: Tensor, quantiles: Sequence[float]) -> list[Defense]:
    """No defense, and then ADS and ADS-C at those quantiles of the flip thresholds and beyond them."""
    strengths = strength_grid(thresholds, quantiles)
    return [UNDEFENDED, *(kind(strength=strength) for kind, strength in product((Ads, AdsC), strengths))]


def further(thresholds: Tensor, shifting: Sequence[Defense]) -> list[Defense]:
    """What a thorough audit adds: variants of ADS-C, the `shifting` defenses, and the rivals."""
    strongest = strength_grid(thresholds, ())[-1]
    return [
        NoDefense(temperature=TEMPERATURE),
        AdsC(strength=strongest, gate=GATE),
        AdsC(strength=strongest, enforcement=ENFORCEMENT),
        AdsC(strength=strongest, sacrifice=SACRIFICE),
        *shifting,
        *usual_defenses(),
    ]


def shifting(thresholds: Tensor, rows: Tensor | None) -> list[Defense]:
    """The defenses that move the decision boundary. Inputs are rounded only if `rows`, (n, d), are given."""
    least, strongest = strength_grid(thresholds, (FLIPPED,))[0], strength_grid(thresholds, ())[-1]
    found: list[Defense] = [AdsC(strength=strongest, min_strength=least)]
    if rows is not None:
        # A power of two, so that whole numbers and binary fractions on a coarser grid pass unchanged.
        scale = feature_scales(rows[:SCALE_ROWS].double()).quantile(NARROW)
        found.append(NoDefense(input_step=2.0 ** float((ROUNDING_SHARE * scale).log2().round())))
    return found
