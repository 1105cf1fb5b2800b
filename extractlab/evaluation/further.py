"""The runs that follow from the curves so far: past the rows, under the guard, or up to a required price."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

from extractlab.attacks.planning import Allowance, AttackerHas
from extractlab.defenses.serving import forces_padding, guarded
from extractlab.evaluation.goals import Baseline, Goal
from extractlab.evaluation.prices import AttackCurve, attack_curves, leader, price_of, readable
from extractlab.evaluation.runs import Point, Run

STEP = 4  # a curve grows at most this many times before it is judged again
# A student that chooses its variations gets so many queries to show its worth, and takes no smaller step.
TRIAL_QUERIES, LEAST_GROWTH = 640, 1.4


def untested(
    points: Iterable[Point], serving: str, goal: Goal, least: int, baseline: Baseline
) -> list[AttackCurve]:
    """The curves that may yet reach `goal` with under `least` queries, from the shortest.

    One that ended early is excused if the rows show that it has stopped rising, and it is not the best.
    """
    curves = attack_curves(readable(points, serving))
    best = leader(curves, goal, baseline)

    def is_open(curve: AttackCurve) -> bool:
        if curve.is_single:
            return not curve.stopped and curve.end < least - 1
        short = [each for each in curve.crossings(goal, baseline) if each.below < least - 1]
        if not short or any(each.point for each in short):
            return bool(short)
        return curve is best or curve.is_rising(goal, baseline, possibly=True)

    return sorted(filter(is_open, curves), key=lambda curve: curve.end)


def up_to_required(
    runs: Sequence[Run],
    points: Sequence[Point],
    serving: str,
    goal: Goal,
    least: int,
    baseline: Baseline,
) -> list[Run]:
    """The next step of those `runs` that a required price needs. There is none once a copy is cheaper."""
    if (price_of(points, serving, goal, baseline).earliest or math.inf) < least:
        return []
    planned = {run.curve: run for run in runs}
    # A curve that first reaches the goal at or past the required price is tried one query below it.
    return [
        _going_on(run, curve.end, least if curve.end < least else least - 1)
        for curve in untested(points, serving, goal, least, baseline)
        if (run := planned.get(curve.first.curve))
    ]


def past_the_rows(
    runs: Sequence[Run],
    points: Sequence[Point],
    servings: Iterable[str],
    allowance: Allowance,
    baseline: Baseline,
) -> list[Run]:
    """The next step of the best student that ran out of rows, wherever it could lower a price.

    A student that chooses its variations goes on in the place of those that it `continues`, and also for as
    long as it is ahead of the others.
    """
    planned = {
        run.curve: run
        for run in runs
        if run.attacker_has is AttackerHas.DATA
        and (run.attack.continues or not (run.attack.incremental or run.attack.makes_inputs()))
    }
    found = {}
    # A clone takes made-up inputs, which never run out.
    for serving, goal in product(servings, (Goal.USEFUL, Goal.FAITHFUL)):
        curves = [each for each in attack_curves(readable(points, serving)) if each.first.curve in planned]
        price, best = price_of(points, serving, goal, baseline), leader(curves, goal, baseline)
        if best is None or price.doubt:
            continue
        is_replaced = any(best.first.attack in planned[each.first.curve].attack.continues for each in curves)
        for curve in curves:
            run = planned[curve.first.curve]
            most = allowance.chosen if run.attack.continues else allowance.varied
            wanted = min(most, price.queries or most)
            if not run.attack.continues:
                is_due = curve is best and not is_replaced and 2 * curve.end <= wanted
            else:
                is_tried = curve.end < TRIAL_QUERIES <= wanted / STEP
                is_ahead = is_tried or is_replaced or _is_ahead(curve, curves, goal, baseline)
                is_due = is_ahead and LEAST_GROWTH * curve.end <= wanted
            if is_due and curve.is_rising(goal, baseline):
                found[run.curve] = _going_on(run, curve.end, wanted)
    return list(found.values())


def under_the_guard(runs: Sequence[Run], points: Sequence[Point], baseline: Baseline) -> list[Run]:
    """The wary `runs` whose plain attack had to pad its queries to reach a goal.

    Where a required price took that attack past its planned budget, they go on towards its padded price.
    """
    crossings = (curve.crossing(goal, baseline) for curve in attack_curves(points) for goal in Goal)
    copies = (each.point for each in crossings if each.point and forces_padding(guarded(each.point.serving)))
    found = {}
    for copy, run in product(sorted(copies, key=lambda point: point.queries), runs):
        if copy.guard is None or (run.attack.wary_variant_of, run.serving.name) != (
            copy.attack,
            copy.serving,
        ):
            continue
        if (padded := copy.guard.padded(copy.queries)) > copy.queries:
            went_on = copy.queries > run.budgets[-1]
            found[run.curve] = _going_on(run, copy.queries, padded) if went_on else run
    return list(found.values())


def _is_ahead(curve: AttackCurve, curves: Sequence[AttackCurve], goal: Goal, baseline: Baseline) -> bool:
    """Whether none of the `curves` came closer to `goal` with as few queries."""
    early = attack_curves(point for each in curves for point in each.points if point.queries <= curve.end)
    best = leader(early, goal, baseline)
    return best is not None and best.first.curve == curve.first.curve


def _going_on(run: Run, end: int, wanted: int) -> Run:
    """The `run`, whose curve has come to `end`, on its way to `wanted` queries."""
    most = min(wanted, STEP * end)
    budgets = run.attack.budgets(most)
    if not run.attack.incremental:  # or else each round builds on the last, and it starts again
        budgets = (*(each for each in budgets[:-1] if 2 * end <= each <= most / 2), most)
    return replace(run, budgets=budgets, goes_on=most > run.budgets[-1])
