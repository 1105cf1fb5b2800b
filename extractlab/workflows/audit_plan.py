"""What an audit tries at each level of effort."""

from dataclasses import dataclass, replace
from itertools import product

from torch import Tensor

from extractlab.attacks.students.attackers import ATTACKERS
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import make_defense, usual_defenses
from extractlab.defenses.strengths import REGIME_QUANTILES, strength_grid
from extractlab.errors import InputError
from extractlab.models.blueprint import Blueprint
from extractlab.models.image import Image
from extractlab.models.mlp import feature_scales
from extractlab.models.training import Recipe
from extractlab.workflows.trials import Trial

PENALISED: tuple[DefenseName, ...] = ("ads", "ads-c")
# The paper's shallowest relaxations, and its most telling softeners.
ENFORCEMENT, TEMPERATURE, GATE, SACRIFICE = 0.9, 4.0, 0.5, 1.0
FLIPPED = 0.01  # the share of the labels that the minimum strength is chosen to change
# Inputs are rounded to about this share of a narrow feature's spread, which leaves most labels alone.
ROUNDING_SHARE, NARROW = 0.25, 0.25
SCALE_ROWS = 2000


@dataclass(frozen=True)
class Effort:
    name: str
    seeds: int
    quantiles: tuple[float, ...]  # of the flip thresholds; a saturating strength is always added
    max_queries: int  # for each extraction, unless the user sets a budget
    attacks: tuple[str, ...] = ("soft", "hard")
    queries_per_row: int = 1  # the students' budget. Only smoothing has a use for more than one
    rivals: bool = False  # also the other defenses, and the relaxations of ADS-C
    student: str | None = None  # an architecture; None picks one for the data
    proxy: str | None = None  # None: the student's, as in the paper
    recipe: Recipe | None = None  # of both; None picks one for the architecture
    on_data_only: bool = False  # the victim refuses changed rows, which smoothing and input rounding make

    def blueprints(self, image: Image | None) -> tuple[Blueprint, Blueprint]:
        """The student and the proxy."""
        student = self.student or ("mlp" if image is None else "cnn")
        return Blueprint(student, image, self.recipe), Blueprint(self.proxy or student, image, self.recipe)


QUICK = Effort("quick", seeds=2, quantiles=(), max_queries=3_000_000)
STANDARD = Effort("standard", seeds=3, quantiles=REGIME_QUANTILES, max_queries=10_000_000)
THOROUGH = Effort(
    "thorough", 3, REGIME_QUANTILES, 10_000_000, tuple(ATTACKERS), queries_per_row=4, rivals=True
)


def choose_effort(quick: bool, thorough: bool, student: str | None, proxy: str | None) -> Effort:
    if quick and thorough:
        raise InputError("Give --quick or --thorough, not both.")
    return replace(QUICK if quick else THOROUGH if thorough else STANDARD, student=student, proxy=proxy)


@dataclass(frozen=True)
class Plan:
    students: tuple[Trial, ...]
    shifting: tuple[Defense, ...]  # they move the decision boundary, so each gets an extraction of its own


def plan(effort: Effort, thresholds: Tensor, pool: Tensor, seed: int) -> Plan:
    """`thresholds`, (n,), are the flip thresholds of the attackers' rows, `pool`."""
    strengths = strength_grid(thresholds, effort.quantiles)
    defenses = [
        UNDEFENDED,
        *(make_defense(name, strength) for name, strength in product(PENALISED, strengths)),
    ]
    shifting: tuple[Defense, ...] = ()
    if effort.rivals:
        strongest, least = strengths[-1], strength_grid(thresholds, (FLIPPED,))[0]
        shifting = (
            make_defense("ads-c", strongest, min_strength=least),
            make_defense(input_step=_input_step(pool)),
        )
        shifting = shifting[:1] if effort.on_data_only else shifting
        defenses += [
            make_defense(temperature=TEMPERATURE),
            make_defense("ads-c", strongest, gate=GATE),
            make_defense("ads-c", strongest, enforcement=ENFORCEMENT),
            make_defense("ads-c", strongest, sacrifice=SACRIFICE),
            *shifting,
            *usual_defenses(),
        ]
    budget = None if effort.queries_per_row == 1 else effort.queries_per_row * len(pool)
    attacks = [attack for attack in effort.attacks if not (effort.on_data_only and attack == "smoothing")]
    grid = product(defenses, attacks, range(seed, seed + effort.seeds))
    return Plan(tuple(Trial(attack, defense, each, budget) for defense, attack, each in grid), shifting)


def _input_step(pool: Tensor) -> float:
    """A power of two, so that whole numbers and binary fractions on a coarser grid pass unchanged."""
    return 2.0 ** float(
        (ROUNDING_SHARE * feature_scales(pool[:SCALE_ROWS].double()).quantile(NARROW)).log2().round()
    )
