"""Which curves must go on, past the attacker's rows or up to a required price, and at which budgets."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from extractlab.attacks.budgets import FIRST, fine_budgets, rising_budgets
from extractlab.attacks.interface import AttackerHas
from extractlab.evaluation.curves import CurveTrial, Point
from extractlab.evaluation.goals import Baseline, Goal
from extractlab.evaluation.prices import AttackCurve, attack_curves, leader, price_of, readable

STEP = 4  # a curve grows at most this many times before it is judged again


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
    trials: Sequence[CurveTrial],
    points: Sequence[Point],
    serving: str,
    goal: Goal,
    least: int,
    baseline: Baseline,
) -> list[CurveTrial]:
    """The next step of those `trials` that a required price needs. There is none once a copy is cheaper."""
    if (price_of(points, serving, goal, baseline).earliest or math.inf) < least:
        return []
    planned = {trial.curve: trial for trial in trials}
    # A curve that first reaches the goal at or past the required price is tried one query below it.
    return [
        _going_on(trial, curve.end, least if curve.end < least else least - 1)
        for curve in untested(points, serving, goal, least, baseline)
        if (trial := planned.get(curve.first.curve))
    ]


def past_the_rows(
    trials: Sequence[CurveTrial],
    points: Sequence[Point],
    servings: Iterable[str],
    most: int,
    baseline: Baseline,
) -> list[CurveTrial]:
    """The next step of the best student that ran out of rows, wherever it could lower a price."""
    planned = {
        trial.curve: trial
        for trial in trials
        if trial.attacker_has is AttackerHas.DATA
        and not (trial.attack.incremental or trial.attack.makes_inputs())
    }
    found = {}
    for serving in servings:
        curves = [each for each in attack_curves(readable(points, serving)) if each.first.curve in planned]
        for goal in (Goal.USEFUL, Goal.FAITHFUL):  # a clone takes made-up inputs, which never run out
            price, best = price_of(points, serving, goal, baseline), leader(curves, goal, baseline)
            wanted = min(most, price.queries or most)
            if best and 2 * best.end <= wanted and not price.doubt and best.is_rising(goal, baseline):
                found[best.first.curve] = _going_on(planned[best.first.curve], best.end, wanted)
    return list(found.values())


def _going_on(trial: CurveTrial, end: int, wanted: int) -> CurveTrial:
    """The `trial`, whose curve has come to `end`, on its way to `wanted` queries."""
    most = min(wanted, STEP * end)
    if trial.attack.incremental:  # each round builds on the last, so it starts again
        budgets = [*fine_budgets(FIRST - 1, most), most]
    else:
        steps = rising_budgets(most, trial.attack.budget_growth)[:-1]
        budgets = [*(each for each in steps if 2 * end <= each <= most / 2), most]
    return replace(trial, budgets=tuple(budgets), goes_on=most > trial.budgets[-1])
