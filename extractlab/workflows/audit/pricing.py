"""The curves behind an audit's price list: which attacks run, at which budgets, and the user's options."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from pathlib import Path

from torch import Tensor
from torch.nn.functional import one_hot

from extractlab.analysis.defense_cost import TaskCost
from extractlab.analysis.price_list import GuardCheck, PriceList, Terms
from extractlab.attacks.budgets import FIRST, fine_budgets, rising_budgets
from extractlab.attacks.interface import Attack, AttackerHas, Knowledge
from extractlab.attacks.registry import ATTACKS
from extractlab.defenses.guard.watch import GuardTally
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.errors import InputError
from extractlab.evaluation.curves import CurveExperiment, CurveStore, CurveTrial, Point, Serving
from extractlab.evaluation.evaluate import ScoredCopy
from extractlab.evaluation.further import past_the_rows, up_to_required
from extractlab.evaluation.goals import Goal, Scorer
from extractlab.evaluation.prices import refinements
from extractlab.evaluation.task import Task
from extractlab.progress import Progress
from extractlab.targets.interface import Target
from extractlab.targets.offers import Offer
from extractlab.targets.random_inputs import fitting_in_memory
from extractlab.workflows.arguments import checked_count
from extractlab.workflows.audit.measurement import Measurement, RunCurves
from extractlab.workflows.audit.plan import Effort
from extractlab.workflows.backbone import NONE, open_backbone

# The made-up inputs of one curve hold at most this many values, since wide models are slow to ask.
MADE_UP_VALUES, FEWEST_MADE_UP = 2**21, 160
FITTED_FEATURES = 100  # up to this many, weight fitting gets its whole budget
RANDOM_QUERIES = 2560  # for attackers that neither have data nor choose inputs, and so gain little from more
# For a required price, a curve goes on to at most this many queries, or values in all, which fill 256 MiB.
MOST_QUERIES, MOST_VALUES = 327_680, 2**25


@dataclass(frozen=True)
class PriceOptions:
    """The flags of `audit` that concern the price list."""

    backbone: str | None = None  # a timm name or a folder. None tries the defaults
    terms: Terms = Terms()  # noqa: RUF009 (it is frozen)
    required: Mapping[Goal, int] = field(default_factory=dict)  # the least price of each

    @classmethod
    def parse(
        cls, backbone: object, price_per_1000: object, client_queries: object, require: object
    ) -> "PriceOptions":
        """`require` is None, a mapping from goals to queries, or one or more texts such as "useful=1000"."""
        money = float(price_per_1000) if isinstance(price_per_1000, Real) else None
        if price_per_1000 is not None and not (money is not None and 0 <= money < math.inf):
            raise InputError(f"--price-per-1000 must be a number from 0, not {price_per_1000!r}.")
        needed = None if client_queries is None else checked_count("client_queries", client_queries, 1)
        return cls(None if backbone is None else str(backbone), Terms(money, needed), _required(require))


def _required(require: object) -> dict[Goal, int]:
    if isinstance(require, Mapping):
        require = [f"{goal}={queries}" for goal, queries in require.items()]
    texts = require if isinstance(require, list | tuple) else [] if require is None else [require]
    required: dict[Goal, int] = {}
    for text in texts:
        name, _, number = str(text).partition("=")
        try:
            goal, queries = Goal(name.strip().lower()), checked_count("N", float(number), 1)
        except ValueError as error:
            raise InputError(
                f"--require takes GOAL=N, such as faithful=10000, not {text!r}. The goals are "
                f"{', '.join(Goal)}, and N is a whole number from 1, without commas."
            ) from error
        required[goal] = max(queries, required.get(goal, 0))
    return required


def curve_attacks(adaptive: bool) -> list[Attack]:
    """The attacks that have curves. One that resumes from checkpoints takes too long for each seed."""
    return [kind() for kind in ATTACKS.values() if not kind.resumes and (adaptive or not kind.adaptive)]


@dataclass(frozen=True)
class OwnInputs:
    """The most inputs that an attacker makes up for one curve."""

    student: int
    fitting: int
    varied: int = 0  # with its own rows, for the best student that has used those up

    @classmethod
    def of(cls, effort: Effort, input_dim: int) -> "OwnInputs":
        student = min(
            effort.made_up_queries, max(FEWEST_MADE_UP, effort.queries_per_row * MADE_UP_VALUES // input_dim)
        )
        student = fitting_in_memory(student, input_dim)
        # A wide model has more weights than these queries could fix, and each step on it takes longer.
        fitting = round(effort.fitting_queries * min(1, FITTED_FEATURES / input_dim) ** 2)
        return cls(student, max(student, fitting), min(student, effort.varied_queries))

    def of_attack(self, attack: Attack) -> int:
        return self.fitting if attack.fits_weights else self.student


def plan_curves(
    experiment: CurveExperiment,
    attacks: Iterable[Attack],
    defenses: Mapping[Serving, Defense | None],
    seeds: Iterable[int],
    own: OwnInputs,
) -> list[CurveTrial]:
    """A trial for each attack that applies, each start, and each serving of probabilities in `defenses`."""
    trials: list[CurveTrial] = []
    seeds = tuple(seeds)
    for attack in attacks:
        servings = defenses if attack.reads_probabilities() else {Serving.LABELS: None}
        if attack.evades_guard:  # clean probabilities need no question near the boundary
            wanted = experiment.target.guard_unit is not None and Serving.ADS_C in defenses
            servings = {Serving.ADS_C: defenses[Serving.ADS_C]} if wanted else {}
        elif attack.incremental and experiment.baseline.task.threshold is not None and defenses:
            servings = {Serving.PROBABILITIES: None, **servings}  # it can aim its questions at the threshold
        for has in attack.starts_from:
            knowledge = experiment.knowledge_for(attack, has)
            rows = 0 if knowledge.rows is None else len(knowledge.rows)
            most = own.of_attack(attack) + (rows if attack.adaptive else 0) if attack.makes_inputs() else rows
            if not most or attack.applies(experiment.target.offers, knowledge):
                continue
            budgets = [*fine_budgets(FIRST - 1, most), most]
            budgets = budgets if attack.incremental else rising_budgets(most, attack.budget_growth)
            trials += (
                CurveTrial(
                    attack, has, serving, seeds[:1] if attack.fits_weights else seeds, tuple(budgets), defense
                )
                for serving, defense in servings.items()
                if not attack.adaptive
                or serving is not Serving.PROBABILITIES
                or experiment.target.defense is None
            )
    return sorted(trials, key=lambda trial: not trial.attack.fits_weights)  # the longest start first


@dataclass(frozen=True)
class Pricer:
    """Measures the price list of a local model or of an endpoint."""

    target: Target
    knowledge: Knowledge  # of the attacker with data
    task: Task
    options: PriceOptions
    made_up: Tensor | None  # (n, d): random inputs that the target answers, for attackers without data
    progress: Progress
    watch: Callable[[ScoredCopy], GuardTally] | None = None  # meters an extraction, if a guard watches
    guard: GuardCheck | None = None
    is_endpoint: bool = False
    takes_variations: bool = True  # the target answers new rows like the attacker's own
    undoers: Sequence[Attack] = ()  # attackers who know ADS-C, to add if a required price rests on it

    def price_list(
        self,
        attacks: Sequence[Attack],
        ads_c: AdsC | None,
        seeds: Sequence[int],
        own: OwnInputs,
        extract: Callable[[], Sequence[ScoredCopy]],
        folder: Path,
        run: RunCurves,
    ) -> PriceList:
        """`run` the curves of the `attacks`, then those that must go on, then finer steps where a price lies.

        Before those steps, `extract` gives the copies of the attacks that run once, as one point each.
        """
        rows, scorer = self.knowledge.rows, Scorer(self.target.reference(None, precise=False), self.task)
        assert rows is not None
        image = self.knowledge.student.image if any(each.uses_backbone for each in attacks) else None
        opened = open_backbone(self.options.backbone, image, rows, self.progress)
        knowledge = replace(self.knowledge, backbone=opened.backbone)
        experiment = CurveExperiment(self.target, knowledge, scorer.baseline(), self.made_up, opened.name)
        defenses: dict[Serving, Defense | None] = {}
        if Offer.PROBABILITIES in self.target.offers:
            defenses = {Serving.PROBABILITIES: None, **({Serving.ADS_C: ads_c} if ads_c else {})}

        trials = plan_curves(experiment, attacks, defenses, seeds, own)
        undoing = plan_curves(experiment, self.undoers, defenses, seeds, own)
        most = max(len(rows), min(MOST_QUERIES, MOST_VALUES // rows.shape[1]) * self.takes_variations)
        unpriced = PriceList(
            points=(),
            baseline=experiment.baseline,
            servings=(*defenses, Serving.LABELS),
            rows=len(rows),
            costs=self._costs(scorer, ads_c) if defenses else {},
            strength=ads_c.strength if ads_c else None,
            backbone=opened.name,
            missing=(*opened.missing, *self._not_continuous()),
            terms=self.options.terms,
            guard=self.guard,
            is_endpoint=self.is_endpoint,
            required=self.options.required,
            most_queries=most,
            gaps=() if (self.options.backbone or "").lower() == NONE else opened.missing,
        )
        curves = Measurement(CurveStore(experiment, folder), opened, run, self.progress, unpriced)
        for goal in (goal for goal, least in self.options.required.items() if least > most):
            self.progress.step(
                f"Warning: --require {goal} cannot pass: attacks run to at most {most:,} queries"
            )
        curves.measure(trials, "Pricing copies with")
        curves.go_on(partial(_further, trials, undoing, min(most, own.varied)))
        curves.add(filter(None, map(self._point, extract())))
        curves.measure(refinements(trials + undoing, curves.prices.points, experiment.baseline), "Refining")
        curves.recall(trials + undoing)
        curves.go_on(partial(_further, trials, undoing, 0))  # the recommended serving may have changed
        return curves.prices

    def _not_continuous(self) -> tuple[str, ...]:
        if Offer.CONTINUOUS in self.target.offers:
            return ()
        return (
            "Weight fitting and the attackers that search for the model's boundary do not apply: they need "
            "continuous inputs, and this table has categories or missing values.",
        )

    def _point(self, copy: ScoredCopy) -> Point | None:
        if copy.model is None or copy.record is None:
            return None
        result = copy.result
        serving = Serving.PROBABILITIES if result.attack_kind.reads_probabilities() else Serving.LABELS
        scores = Scorer(self.target.reference(None, precise=True), self.task)(copy.model)
        tally = self.watch(copy) if self.watch else None
        queries, stopped = copy.record.needed, copy.record.status == "exact" or not copy.record.modelled
        return Point(result.attack, AttackerHas.DATA, serving, result.seed, queries, scores, tally, stopped)

    def _costs(self, scorer: Scorer, ads_c: AdsC | None) -> dict[str, TaskCost]:
        """What honest clients lose by each other serving."""
        before, held_out = scorer.probabilities, scorer.reference.held_out
        after: dict[str, Tensor] = {}
        if ads_c and (served := self.target.behind(ads_c).reference(None, precise=False).served):
            after[Serving.ADS_C] = served.probabilities
        after[Serving.LABELS] = one_hot(scorer.reference.labels, before.shape[1]).double()
        assert held_out.y is not None
        return {
            serving: TaskCost.of(self.task, before, each, held_out.y, held_out.class_names)
            for serving, each in after.items()
        }


def _further(
    trials: list[CurveTrial], undoing: list[CurveTrial], varied: int, prices: PriceList
) -> list[CurveTrial]:
    """The next steps: of the best students up to `varied` queries, and for the required prices."""
    points, baseline = prices.points, prices.baseline
    if prices.has_failed:
        return []
    found = past_the_rows(trials, points, prices.servings, varied, baseline)
    for goal, least in prices.required.items():
        if least <= prices.most_queries and (prices.price(prices.judged, goal).earliest or least) >= least:
            found += undoing if prices.judged == Serving.ADS_C else []
            found += up_to_required(trials + undoing, points, prices.judged, goal, least, baseline)
    return found
