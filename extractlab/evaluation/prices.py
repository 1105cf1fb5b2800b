"""From curves to prices: the fewest queries with which any attack reached a goal, and a limit below it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from statistics import median_low

from extractlab.attacks.budgets import fine_budgets, floor_budget
from extractlab.attacks.interface import AttackerHas
from extractlab.evaluation.curves import CurveTrial, Point, Serving, guarded, has_guard, unguarded
from extractlab.evaluation.goals import CLONE_AGREEMENT, FAITHFUL_AGREEMENT, Baseline, Goal

FEWEST_ROWS = 20  # of the rarest class. With fewer, one row is more than all that a useful copy may lose


class Doubt(Enum):
    """Why the rows cannot tell whether a goal was reached."""

    NO_SKILL = auto()  # the model may be no better than a constant answer
    FEW_ROWS = auto()  # too few held-out rows, or too few of a rare class
    FEW_RANDOM_INPUTS = auto()  # the same of the random inputs


@dataclass(frozen=True)
class Crossing:
    """Where one seed's curve first reaches a goal."""

    below: int  # the queries of its last copy before that; 0 if there is none
    point: Point | None  # None if it never does

    @property
    def queries(self) -> float:
        return math.inf if self.point is None else self.point.queries


@dataclass(frozen=True)
class AttackCurve:
    """The points of one attack, from one start and against one serving, over all seeds."""

    points: tuple[Point, ...]  # by rising queries

    @property
    def first(self) -> Point:
        return self.points[0]

    def crossings(self, goal: Goal, baseline: Baseline) -> list[Crossing]:
        """One for each seed, from the cheapest."""
        found: dict[int, Crossing] = {}
        # A sweep may have several copies of one size, from different settings. The best one counts.
        for point in sorted(
            self.points, key=lambda each: (each.queries, not baseline.reaches(goal, each.scores))
        ):
            if (before := found.get(point.seed, Crossing(0, None))).point is None:
                reached = baseline.reaches(goal, point.scores)
                found[point.seed] = (
                    Crossing(before.below, point) if reached else Crossing(point.queries, None)
                )
        return sorted(found.values(), key=lambda crossing: crossing.queries)

    def crossing(self, goal: Goal, baseline: Baseline) -> Crossing:
        """That of the median seed. Of two in the middle it is the cheaper, so as not to flatter."""
        crossings = self.crossings(goal, baseline)
        return crossings[(len(crossings) - 1) // 2]

    def medians(self, goal: Goal, baseline: Baseline) -> list[tuple[int, float]]:
        """For each number of queries, the median over seeds of the figure that `goal` asks for."""
        figures = defaultdict(list)
        for point in self.points:
            if (figure := baseline.figure(goal, point.scores)) is not None:
                figures[point.queries].append(-figure)
        return [(queries, -median_low(each)) for queries, each in figures.items()]


@dataclass(frozen=True)
class Price:
    """What one goal costs against one serving."""

    serving: str
    goal: Goal
    queries: int | None  # the cheapest attack's median over seeds; None if not reached
    limit: int  # the largest budget at which no seed of any attack reached it
    tested: int  # the largest budget of any curve, or of the best if that was still rising
    point: Point | None  # the copy that sets the price, or else the closest one
    below: int = 0  # the last budget at which that attack's median seed fell short
    lowest: int | None = None  # the cheapest seed of that attack or, if not reached, of any
    highest: int | None = None  # None if a seed of that attack never reached it
    earliest: int | None = None  # the cheapest seed of any attack
    latest: int | None = None  # the fewest queries with which every seed of some attack reached it
    doubt: Doubt | None = None
    still_rising: bool = False  # not reached, and the closest copy is near the end of its curve
    # With the guard, the price is for one key. The fewest keys with which some attack pays less by not
    # padding, and its queries then. None if more keys gain nothing.
    keys: int | None = None
    queries_over_keys: int | None = None

    @property
    def at_least(self) -> int:
        """The price, or what it is known to exceed."""
        return self.limit if self.queries is None else self.queries


def readable(points: Iterable[Point], serving: str) -> list[Point]:
    """The points of the attacks that work against `serving`. All of the audit's give the model's labels."""
    if has_guard(serving):
        return [_padded(each) for each in readable(points, unguarded(serving))]
    shares_labels = serving in list(Serving)
    return [
        each
        for each in points
        if each.serving == serving or (shares_labels and each.serving == Serving.LABELS)
    ]


def _padded(point: Point) -> Point:
    """The copy at what it costs one key under the guard. That is rounded down, so that seeds compare."""
    padded = point.guard.padded(point.queries) if point.guard else point.queries
    return (
        point if padded == point.queries else replace(point, queries=max(point.queries, floor_budget(padded)))
    )


def attack_curves(points: Iterable[Point]) -> list[AttackCurve]:
    grouped = defaultdict(list)
    for point in points:
        grouped[point.curve].append(point)
    return [AttackCurve(tuple(sorted(each, key=lambda point: point.queries))) for each in grouped.values()]


def price_of(points: Sequence[Point], serving: str, goal: Goal, baseline: Baseline) -> Price:
    plain = _price(points, unguarded(serving), goal, baseline)
    # Padding makes the curves longer, which is no reason to vouch for more against a goal that none reached.
    if not has_guard(serving) or plain.queries is None:
        return replace(plain, serving=serving)
    price = _price(points, serving, goal, baseline)
    copies = (
        curve.crossing(goal, baseline).point for curve in attack_curves(readable(points, plain.serving))
    )
    spread = [
        (each.guard.keys(each.queries), each.queries)
        for each in copies
        if each and each.guard and each.queries < price.at_least
    ]
    keys, queries = min(spread, default=(None, None))
    return replace(price, keys=keys, queries_over_keys=queries)


def _price(points: Iterable[Point], serving: str, goal: Goal, baseline: Baseline) -> Price:
    curves = attack_curves(readable(points, serving))
    # One run of a costly attack vouches for no limit at its size, which no other attack was allowed.
    rising = [curve for curve in curves if curve.first.queries < curve.points[-1].queries] or curves
    budgets = {0, *(point.queries for curve in rising for point in curve.points)}
    reached = [(each, curve) for curve in curves for each in curve.crossings(goal, baseline) if each.point]

    def limit(crossing: Crossing, curve: AttackCurve) -> int:
        """Such a run is taken to fail where all the others were seen to. A curve's first point is not."""
        if crossing.below or curve.first.queries < curve.points[-1].queries:
            return crossing.below
        return max(size for size in budgets if size < max(1, crossing.queries))

    limits = (limit(*each) for each in reached)
    price = Price(serving, goal, None, min(limits, default=max(budgets)), max(budgets), None)
    slowest = (curve.crossings(goal, baseline)[-1].point for curve in curves)
    price = replace(
        price,
        earliest=min((each.point.queries for each, _ in reached if each.point), default=None),
        latest=min((point.queries for point in slowest if point), default=None),
    )
    cheapest = min(curves, key=lambda curve: _rank(curve, goal, baseline), default=None)
    if cheapest and (middle := cheapest.crossing(goal, baseline)).point:
        ends = [each.point.queries if each.point else None for each in cheapest.crossings(goal, baseline)]
        price = replace(price, queries=middle.point.queries, point=middle.point, below=middle.below)
        price = replace(price, lowest=ends[0], highest=ends[-1])
    else:
        price = replace(_closest(price, curves, baseline), lowest=price.earliest)
    return replace(price, doubt=_doubt(goal, price.point, baseline))


def _rank(curve: AttackCurve, goal: Goal, baseline: Baseline) -> tuple[float, bool, float]:
    """The cheapest first. Of equals, the one that needs no data, and then the one with the cheapest seed."""
    has_data, crossings = curve.first.attacker_has is AttackerHas.DATA, curve.crossings(goal, baseline)
    return curve.crossing(goal, baseline).queries, has_data, crossings[0].queries


def _closest(price: Price, curves: Sequence[AttackCurve], baseline: Baseline) -> Price:
    """The price of a goal that was not reached, with the best copy of any attack's median seed."""
    goal = price.goal
    figures = [(figure, -size, curve) for curve in curves for size, figure in curve.medians(goal, baseline)]
    if not figures:
        return price
    figure, size, curve = max(figures, key=lambda each: each[:2])
    point = next(
        each for each in curve.points if (each.queries, baseline.figure(goal, each.scores)) == (-size, figure)
    )
    end = curve.points[-1].queries
    if 2 * point.queries <= end:
        return replace(price, point=point)
    # The best attack was still gaining when it had to stop, so weaker ones vouch for no larger budget.
    return replace(
        price, point=point, still_rising=True, limit=min(price.limit, end), tested=min(price.tested, end)
    )


def _doubt(goal: Goal, point: Point | None, baseline: Baseline) -> Doubt | None:
    if goal is Goal.USEFUL:
        if baseline.useful_score is not None and baseline.rarest_rows < FEWEST_ROWS:
            return Doubt.FEW_ROWS
        return None if baseline.beats_constant else Doubt.NO_SKILL
    on_rows, on_random = (point.scores.agreement, point.scores.random_agreement) if point else (None, None)
    if goal is Goal.FAITHFUL:
        return Doubt.FEW_ROWS if on_rows is None or on_rows.leaves_open(FAITHFUL_AGREEMENT) else None
    may_be_faithful = on_rows is None or on_rows.interval[1] >= FAITHFUL_AGREEMENT
    if on_random is None or (may_be_faithful and on_random.leaves_open(CLONE_AGREEMENT)):
        return Doubt.FEW_RANDOM_INPUTS
    return None


def refinements(
    trials: Sequence[CurveTrial], points: Sequence[Point], baseline: Baseline
) -> list[CurveTrial]:
    """The `trials` again, at the finer budgets that could still change a price, its range or its limit."""
    curves = {each.first.curve: each for each in attack_curves(points)}
    without_data = [each for each in points if each.attacker_has is AttackerHas.NOTHING]
    finer = []
    for trial in trials:
        curve = curves.get(key := (trial.attack.name, trial.attacker_has, trial.serving))
        budgets: set[int] = set()
        if curve is None or trial.attack.incremental:
            continue
        rivals = points if trial.attacker_has is AttackerHas.DATA else without_data
        for goal in Goal:
            ceiling = max(
                price.queries if price.queries and price.point and price.point.curve != key else math.inf
                for serving in (trial.serving, guarded(trial.serving))
                for price in [price_of(rivals, serving, goal, baseline)]
            )
            for each in curve.crossings(goal, baseline):
                if each.point is not None:
                    budgets.update(
                        size for size in fine_budgets(each.below, each.point.queries) if size < ceiling
                    )
        if budgets:
            finer.append(replace(trial, budgets=tuple(sorted(budgets))))
    return finer
