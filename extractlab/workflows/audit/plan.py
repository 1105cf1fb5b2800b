"""What an audit tries at each level of effort."""

from dataclasses import dataclass, replace
from itertools import product

from torch import Tensor

from extractlab.attacks.interface import Attack, Family
from extractlab.attacks.registry import attacks_of
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.ads import Ads
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.methods.none import UNDEFENDED, NoDefense
from extractlab.defenses.registry import usual_defenses
from extractlab.defenses.strengths import REGIME_QUANTILES, strength_grid
from extractlab.errors import InputError
from extractlab.models.architectures.mlp import feature_scales
from extractlab.targets.offers import Offer, Offers
from extractlab.workflows.subject import Networks

# The paper's shallowest relaxations, and its most telling softeners.
ENFORCEMENT, TEMPERATURE, GATE, SACRIFICE = 0.9, 4.0, 0.5, 1.0
FLIPPED = 0.01  # the share of the labels that the minimum strength is chosen to change
# Inputs are rounded to about this share of a narrow feature's spread, which leaves most labels alone.
ROUNDING_SHARE, NARROW = 0.25, 0.25
SCALE_ROWS = 2000


@dataclass(frozen=True)
class Effort:
    """How much an audit tries."""

    name: str
    seeds: int
    quantiles: tuple[float, ...]  # of the flip thresholds; a saturating strength is always added
    max_queries: int  # for each extraction of a local model, unless the user sets a budget
    queries_per_row: int = 1  # the students' budget. Only those that make inputs have a use for more than one
    thorough: bool = False  # also the adaptive students, the other defenses, and the relaxations of ADS-C
    # An endpoint has one defense, so adaptive students are cheap, but the inputs that they make are paid for.
    adaptive_at_endpoint: bool = True
    made_inputs_per_row: int = 3
    made_up_queries: int = 20_480  # for each curve of an attacker that makes up its own inputs
    fitting_queries: int = 327_680  # or that fits weights
    varied_queries: int = 5120  # with its own rows, for the best student that has used those up
    networks: Networks = Networks()  # noqa: RUF009 (it is frozen)


QUICK = Effort(
    "quick",
    seeds=2,
    quantiles=(),
    max_queries=3_000_000,
    adaptive_at_endpoint=False,
    made_up_queries=2560,
    fitting_queries=2560,
)
STANDARD = Effort("standard", seeds=3, quantiles=REGIME_QUANTILES, max_queries=10_000_000)
THOROUGH = replace(
    STANDARD,
    name="thorough",
    queries_per_row=4,
    thorough=True,
    made_inputs_per_row=15,
    made_up_queries=81_920,
    fitting_queries=1_310_720,
    varied_queries=20_480,
)


def choose_effort(quick: bool, thorough: bool, student: str | None, proxy: str | None) -> Effort:
    if quick and thorough:
        raise InputError("Give --quick or --thorough, not both.")
    effort = QUICK if quick else THOROUGH if thorough else STANDARD
    return replace(effort, networks=replace(effort.networks, student=student, proxy=proxy))


def students(adaptive: bool) -> list[Attack]:
    """The students that compare defenses, with the adaptive ones or without."""
    compared = (attack for attack in attacks_of(Family.STUDENT) if attack.compares_defenses)
    return [attack for attack in compared if adaptive or not attack.adaptive]


def not_run(attack: Attack, reason: str) -> str:
    """A report's sentence on a student that does not apply."""
    return f"The {attack.title.lower()} was not run: {reason}."


@dataclass(frozen=True)
class Servings:
    """The ways in which a local audit serves the model."""

    defenses: tuple[Defense, ...]  # every student meets each
    shifting: tuple[Defense, ...]  # those that move the decision boundary, and so meet the extractions too
    strongest: AdsC  # the one on the price list


def choose_servings(effort: Effort, thresholds: Tensor, pool: Tensor, offers: Offers) -> Servings:
    """Choose the defenses and their strengths.

    `thresholds`, (n,), are the flip thresholds of the attackers' rows, `pool`.
    """
    strengths = strength_grid(thresholds, effort.quantiles)
    defenses = (UNDEFENDED, *(kind(strength=strength) for kind, strength in product((Ads, AdsC), strengths)))
    if not effort.thorough:
        return Servings(defenses, (), AdsC(strength=strengths[-1]))
    strongest, least = strengths[-1], strength_grid(thresholds, (FLIPPED,))[0]
    shifting: list[Defense] = [AdsC(strength=strongest, min_strength=least)]
    if Offer.NEARBY_INPUTS in offers and Offer.CONTINUOUS in offers:
        shifting.append(NoDefense(input_step=_input_step(pool)))
    variants = (
        NoDefense(temperature=TEMPERATURE),
        AdsC(strength=strongest, gate=GATE),
        AdsC(strength=strongest, enforcement=ENFORCEMENT),
        AdsC(strength=strongest, sacrifice=SACRIFICE),
    )
    return Servings(
        (*defenses, *variants, *shifting, *usual_defenses()), tuple(shifting), AdsC(strength=strongest)
    )


def _input_step(pool: Tensor) -> float:
    """A power of two, so that whole numbers and binary fractions on a coarser grid pass unchanged."""
    return 2.0 ** float(
        (ROUNDING_SHARE * feature_scales(pool[:SCALE_ROWS].double()).quantile(NARROW)).log2().round()
    )
