"""The audit of any target: it lists the runs, carries them out, and goes on where a price needs that."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from extractlab.analysis.findings import Findings, Page
from extractlab.analysis.price_list import GuardCheck, PriceList
from extractlab.attacks.interface import Attack
from extractlab.attacks.planning import Allowance, AttackerHas, Situation
from extractlab.defenses.guard.detectors import Guard
from extractlab.defenses.guard.watch import GuardTally
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.serving import AS_IT_IS, LABELS, Serving
from extractlab.evaluation.experiment import Experiment, ScoredCopy
from extractlab.evaluation.further import past_the_rows, under_the_guard, up_to_required
from extractlab.evaluation.prices import refinements
from extractlab.evaluation.runs import Point, Run
from extractlab.evaluation.store import Store
from extractlab.progress import Progress
from extractlab.tracking.runs import TrackedRun
from extractlab.workflows.arguments import AttackOptions
from extractlab.workflows.audit.effort import Effort
from extractlab.workflows.audit.measurement import Measurement
from extractlab.workflows.audit.options import PriceOptions
from extractlab.workflows.audit.planning import Planner, choose_servings
from extractlab.workflows.backbone import NONE, open_backbone
from extractlab.workflows.runner import Ended, Runner

# For a required price, a curve goes on to at most this many queries, or values in all, which fill 256 MiB.
MOST_QUERIES, MOST_VALUES = 327_680, 2**25


@dataclass(frozen=True)
class AuditJob:
    """What the user asked for, and where it is recorded."""

    effort: Effort
    options: AttackOptions
    pricing: PriceOptions
    folder: Path
    tracked: TrackedRun
    progress: Progress

    @property
    def seeds(self) -> tuple[int, ...]:
        return tuple(range(self.options.seed, self.options.seed + self.effort.seeds))


@dataclass
class Auditor(ABC):
    """A subclass says how runs are carried out against its kind of target, and what they may spend."""

    page: ClassVar[Page]

    job: AuditJob
    experiment: Experiment
    thresholds: Tensor | None  # (n,): the flip thresholds of the attackers' rows. None without probabilities
    compared: Sequence[Defense] = (UNDEFENDED,)  # every student has trials against each
    guard: Guard | None = None
    guard_check: GuardCheck | None = None
    takes_variations: bool = True  # the target answers new rows like the attackers' own
    # Filled in by `measure`
    servings: Sequence[Serving] = ()
    copies: list[ScoredCopy] = field(default_factory=list)  # of the attacks that recover weights
    untested: dict[str, str] = field(default_factory=dict)  # why each other such attack was not run

    @abstractmethod
    def situation(self, planner: Planner) -> Situation:
        """What every attack is told."""

    @abstractmethod
    def trial_name(self, attack: Attack, defense: Defense, seed: int, budget: int) -> str: ...

    @abstractmethod
    def carry_out(self, runner: Runner, runs: Sequence[Run]) -> Ended: ...

    @abstractmethod
    def extract(self) -> None:
        """Run the attacks that recover weights, and fill in `copies` and `untested`."""

    def with_marks(self, prices: PriceList, curves: Sequence[Run], store: Store) -> PriceList:
        """The price list with what a mark does to the cheapest of those `curves`, where that can be tried."""
        return prices

    def guard_tally(self, copy: ScoredCopy) -> GuardTally | None:
        """What the guard sees of the extraction that made `copy`."""
        return None

    def runner(self, experiment: Experiment) -> Runner:
        return Runner(
            Store(experiment, self.job.folder, self.page.columns), self.job.tracked, self.job.progress
        )

    def measure(self) -> Findings:
        """The results and the price list. The caller adds what it knows of the target."""
        job, knowledge = self.job, self.experiment.knowledge
        rows, pricing = knowledge.rows, job.pricing
        assert rows is not None
        opened = open_backbone(pricing.backbone, knowledge.inputs, rows, job.progress)
        knowledge = replace(knowledge, backbone=opened.backbone)
        experiment = replace(self.experiment, knowledge=knowledge, backbone=opened.name)
        menu = choose_servings(experiment, self.thresholds, self.guard)
        self.servings = menu.servings
        planner = Planner(experiment, menu.servings, self.compared, job.seeds, self.trial_name)
        situation = self.situation(planner)
        runs = planner.runs(situation)
        planned = {run.curve for run in runs if run.budgets}
        # Attackers who know the defense, to be added if a required price rests on one.
        knowing = [] if situation.is_endpoint else planner.runs(replace(situation, adaptive=True))
        undoing = [replace(run, trials=()) for run in knowing if run.budgets and run.curve not in planned]
        most = max(len(rows), min(MOST_QUERIES, MOST_VALUES // rows.shape[1]) * self.takes_variations)
        unpriced = PriceList(
            points=(),
            baseline=experiment.baseline,
            servings=tuple(serving.name for serving in menu.servings),
            rows=len(rows),
            costs=menu.costs,
            settings={
                each.name: each.defense.description for each in menu.servings if each.defense != UNDEFENDED
            },
            backbone=opened.name,
            public_data=pricing.public.name if pricing.public else "",
            missing=opened.missing,
            not_run=planner.not_run(situation),
            terms=pricing.terms,
            guard=self.guard_check,
            is_endpoint=situation.is_endpoint,
            required=pricing.required,
            most_queries=most,
            gaps=() if (pricing.backbone or "").lower() == NONE else opened.missing,
            earlier=pricing.earlier,
        )
        for goal in (goal for goal, least in pricing.required.items() if least > most):
            job.progress.note(
                f"Warning: --require {goal} cannot pass: attacks run to at most {most:,} queries"
            )
        so_far = Measurement(self.runner(experiment), opened, self.carry_out, menu.servings, unpriced)
        curves = [replace(run, trials=()) for run in runs if run.budgets]
        so_far.measure((run for run in runs if not run.attack.wary_variant_of), "Pricing copies with")
        allowance = replace(situation.allowance, varied=min(most, situation.allowance.varied))
        so_far.go_on(partial(_further, curves, undoing, allowance))
        self.extract()
        so_far.add(self._point(copy) for copy in self.copies if not copy.result.variant)
        so_far.measure(refinements(curves + undoing, so_far.prices.points, experiment.baseline), "Refining")
        so_far.recall(curves + undoing)
        # The recommended serving may have changed.
        so_far.go_on(partial(_further, curves, undoing, Allowance(0, 0)))
        students = (so_far.results[name] for name in planner.in_order(runs) if name in so_far.results)
        return Findings(
            page=self.page,
            results=(*students, *(copy.result for copy in self.copies)),
            price_list=self.with_marks(so_far.prices, curves + undoing, so_far.store),
            seed=job.options.seed,
            student=knowledge.student.architecture,
            copies={
                each.result.attack: each.record
                for each in self.copies
                if each.record and not each.result.variant
            },
            untested=self.untested,
        )

    def _point(self, copy: ScoredCopy) -> Point:
        """An attack that runs once is one point, at the queries that it needed."""
        result, record = copy.result, copy.record
        assert copy.model is not None
        serving = AS_IT_IS if result.attack_kind.reads_probabilities() else LABELS
        seen = self.experiment.scorer(precise=True)(copy.model), self.guard_tally(copy) if record else None
        queries = record.needed if record else result.queries
        stopped = record is not None and (record.status == "exact" or not record.modelled)
        return Point(result.attack, AttackerHas.DATA, serving.name, result.seed, queries, *seen, stopped)


def _further(curves: list[Run], undoing: list[Run], allowance: Allowance, prices: PriceList) -> list[Run]:
    """The next steps: of the best students within the `allowance`, for the guard, and for required prices."""
    points, baseline = prices.points, prices.baseline
    if prices.has_failed:
        return []
    found = past_the_rows(curves, points, prices.servings, allowance, baseline)
    found += under_the_guard(curves, points, baseline)
    for goal, least in prices.required.items():
        if least <= prices.most_queries and (prices.price(prices.judged, goal).earliest or least) >= least:
            found += (run for run in undoing if run.serving.name == prices.judged)
            found += up_to_required(curves + undoing, points, prices.judged, goal, least, baseline)
    return found
