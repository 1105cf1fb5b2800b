"""The price list of an endpoint. Most attackers use the answers that were bought, at no further query."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from extractlab.analysis.price_list import PriceList
from extractlab.attacks.budgets import FIRST
from extractlab.attacks.interface import Attack, AttackerHas, Family, Knowledge
from extractlab.data.splits import Splits
from extractlab.defenses.composition import flip_thresholds
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.strengths import strength_grid
from extractlab.evaluation.curves import CurveStore, CurveTrial, Point
from extractlab.evaluation.evaluate import ScoredCopy
from extractlab.evaluation.task import Task
from extractlab.targets.endpoint.client import InputsRejected
from extractlab.targets.endpoint.target import EndpointTarget
from extractlab.targets.offers import Offer
from extractlab.targets.oracle import BudgetSpent
from extractlab.targets.probabilities import finite_logits
from extractlab.workflows.audit import pricing
from extractlab.workflows.audit.plan import Effort
from extractlab.workflows.subject import penalty_for
from extractlab.workflows.trials import Runner

# Of the budget, for all the curves of students that choose inputs of their own, and of weight fitting.
STUDENT_SHARE, FITTING_SHARE = 0.1, 0.2
VARIED_SHARE = 0.05  # for the new rows that students share once they have used up their own


def price_endpoint(
    target: EndpointTarget,
    knowledge: Knowledge,
    splits: Splits,
    task: Task,
    effort: Effort,
    options: pricing.PriceOptions,
    runner: Runner,
    extract: Callable[[], Sequence[ScoredCopy]],
) -> PriceList:
    """The prices. `extract` is called after the curves have gone on, since it takes all the queries left."""
    spare, budget, missing = target.session.samples.spare, target.session.endpoint.budget, {}
    rejected: list[CurveTrial] = []
    target, ads_c = _with_ads_c(target, knowledge, splits, runner)
    attacks = pricing.curve_attacks(effort.adaptive_at_endpoint)
    attacks = [each for each in attacks if _is_affordable(each) and not each.evades_guard]
    own = _own_inputs(attacks, effort, task, knowledge, budget.max_queries)

    def run(store: CurveStore, trials: Sequence[CurveTrial]) -> list[Point]:
        points: list[Point] = []
        for trial in trials:
            if (
                trial.attacker_has is AttackerHas.NOTHING
                and trial.attack.reads_probabilities()
                and spare.scores is None
            ):
                continue
            cost = len(trial.seeds) * trial.budgets[-1] * trial.attack.makes_inputs()
            try:
                # A curve that the budget might not see through gets only the answers that are paid for.
                with budget.closed() if cost > budget.remaining else nullcontext():
                    points += runner.curve_here(store, trial)
            except (BudgetSpent, InputsRejected) as error:
                if not trial.goes_on:
                    missing[trial.attack.name] = (
                        f"The {trial.attack.title.lower()} is missing, so these prices may be too high: its "
                        "own inputs were not all answered. A larger --max-queries may add it."
                    )
                elif isinstance(error, InputsRejected):
                    rejected.append(trial)
        return points

    made_up = (
        spare.x[: pricing.RANDOM_QUERIES]
        if len(spare) >= FIRST and Offer.ANY_INPUT in target.offers
        else None
    )
    seeds = range(knowledge.seed, knowledge.seed + effort.seeds)
    pricer = pricing.Pricer(target, knowledge, task, options, made_up, runner.progress, is_endpoint=True)
    prices = pricer.price_list(attacks, ads_c, seeds, own, extract, runner.store.folder, run)
    return replace(
        prices,
        missing=(*prices.missing, *missing.values()),
        gaps=(*prices.gaps, *missing.values()),
        most_queries=prices.rows if rejected else prices.most_queries,
    )


def _own_inputs(
    attacks: Sequence[Attack], effort: Effort, task: Task, knowledge: Knowledge, max_queries: int
) -> pricing.OwnInputs:
    """As for a local model, or less, so that each kind of attack keeps to its share of `max_queries`."""
    students = fits = 0
    for attack in (each for each in attacks if each.makes_inputs()):
        curves = len(attack.starts_from) * (
            2 if attack.reads_probabilities() or task.threshold is not None else 1
        )
        students, fits = (
            (students, fits + curves) if attack.fits_weights else (students + effort.seeds * curves, fits)
        )
    local = pricing.OwnInputs.of(effort, knowledge.input_dim)
    rows = 0 if knowledge.rows is None else len(knowledge.rows)
    return pricing.OwnInputs(
        min(local.student, int(STUDENT_SHARE * max_queries) // max(1, students)),
        min(local.fitting, int(FITTING_SHARE * max_queries) // max(1, fits)),
        min(local.varied, rows + int(VARIED_SHARE * max_queries)),
    )


def _is_affordable(attack: Attack) -> bool:
    """Whether its curve needs no query twice. One that makes up inputs would pay for each finer step."""
    return attack.family is Family.STUDENT and (attack.incremental or not attack.makes_inputs())


def _with_ads_c(
    target: EndpointTarget, knowledge: Knowledge, splits: Splits, runner: Runner
) -> tuple[EndpointTarget, AdsC | None]:
    """The target with a penalty, and the strongest ADS-C, if it serves probabilities."""
    pool, scores = target.session.samples.pool, target.pool_probabilities
    if Offer.PROBABILITIES not in target.offers or scores is None:
        return target, None
    runner.progress.step("Building ADS-C, to try it on the endpoint's answers")
    # The holdout is the first of the pool's rows, which are answered in order.
    places = pool.places[: len(pool)]
    splits = replace(splits, holdout=splits.holdout.take(places[places < len(splits.holdout)]))
    holdout_logits = finite_logits(scores[: len(splits.holdout)])
    target = replace(
        target, penalty=penalty_for(knowledge.student, splits, holdout_logits, knowledge.seed).penalty
    )
    signals = target.signals(pool.x, scores, frozenset({"penalty"}))
    return target, AdsC(
        strength=strength_grid(flip_thresholds(signals.logits, signals.require("penalty")), ())[-1]
    )
