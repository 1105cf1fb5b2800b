"""From curves to prices: the fewest queries with which any attack reached a goal, and a limit below it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from functools import cache, partial
from statistics import median_low

from extractlab.attacks.budgets import fine_budgets, floor_budget
from extractlab.attacks.planning import AttackerHas
from extractlab.defenses.serving import forces_padding, guarded, unguarded
from extractlab.evaluation.goals import CLONE_AGREEMENT, FAITHFUL_AGREEMENT, Baseline, CopyScores, Goal
from extractlab.evaluation.runs import Point, Run

FEWEST_ROWS = 20  # of the rarest class. With fewer, one row is more than all that a useful copy may lose
LIMIT_MARGIN, LIMIT_FIGURES = 2, 2
# A curve has stopped rising if this many times the queries left it with this share of its distance to a goal.
# Before the fewest queries, a rare class may not have been seen at all.
RISING_GROWTH, RISING_SHARE, FEWEST_FOR_STALL = 16, 0.8, 1000
MOST_STRETCHES = 10  # of that growth, over which a curve is extrapolated. No budget lies further


class Doubt(Enum):
    """Why the rows cannot tell whether a goal was reached."""

    NO_SKILL = auto()  # the model may be no better than a constant answer
    FEW_ROWS = auto()  # too few held-out rows, or too few of a rare class
    FEW_RANDOM_INPUTS = auto()  # the same of the random inputs


class Ending(StrEnum):
    """Why a curve ends."""

    GOAL = "goal"
    STOPPED_RISING = "stopped-rising"
    BUDGET = "budget"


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

    @property
    def end(self) -> int:
        return self.points[-1].queries

    @property
    def is_single(self) -> bool:
        """Whether it is one run of a costly attack, which made no smaller copy."""
        return self.first.queries == self.end

    @property
    def stopped(self) -> bool:
        """Whether the attack ended by its own signals."""
        return any(point.stopped for point in self.points)

    def crossings(self, goal: Goal, baseline: Baseline) -> list[Crossing]:
        """One for each seed, from the cheapest."""
        return self._crossings(partial(baseline.reaches, goal))

    def approaches(self, goal: Goal, baseline: Baseline) -> list[Crossing]:
        """The same for each seed's first copy that is not clearly short of `goal`."""
        return self._crossings(lambda scores: not baseline.is_clearly_short(goal, scores))

    def _crossings(self, is_there: Callable[[CopyScores], bool]) -> list[Crossing]:
        found: dict[int, Crossing] = {}
        # A sweep may have several copies of one size, from different settings. The best one counts.
        for point in sorted(self.points, key=lambda each: (each.queries, not is_there(each.scores))):
            if (before := found.get(point.seed, Crossing(0, None))).point is None:
                there = is_there(point.scores)
                found[point.seed] = Crossing(before.below, point) if there else Crossing(point.queries, None)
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

    def is_rising(self, goal: Goal, baseline: Baseline, *, possibly: bool = False) -> bool:
        """Whether its last queries still brought it closer to `goal`, or it is too short to tell.

        It is `possibly` rising if that holds for the top of its best copy's interval.
        """
        medians, needed = self.medians(goal, baseline), baseline.needed(goal)
        if self.stopped or not medians or needed is None:
            return False
        before = [figure for queries, figure in medians if RISING_GROWTH * queries <= self.end]
        if self.end < FEWEST_FOR_STALL or not before:
            return True
        tops = (baseline.top(goal, each.scores) for each in self.points)
        best = max(tops if possibly else (figure for _, figure in medians))
        return needed - best < RISING_SHARE * (needed - max(before))

    def on_course(self, goal: Goal, baseline: Baseline) -> float:
        """The queries at which it would reach `goal`, if its errors went on falling as a power of them."""
        medians, needed = self.medians(goal, baseline), baseline.needed(goal)
        before = [(figure, queries) for queries, figure in medians if RISING_GROWTH * queries <= self.end]
        if self.stopped or needed is None or not before:
            return math.inf
        best, first, since = max(each for _, each in medians), max(before)[0], before[-1][1]
        if not (since and first < best < needed < 1):
            return math.inf
        stretches = math.log((1 - best) / (1 - needed)) / math.log((1 - first) / (1 - best))
        return self.end * (self.end / since) ** min(stretches, MOST_STRETCHES)

    def ending(self, baseline: Baseline, goals: Iterable[Goal] = Goal) -> Ending:
        """Why it ends, as far as these `goals` go."""
        if not (left := [goal for goal in goals if self.crossing(goal, baseline).point is None]):
            return Ending.GOAL
        unknown = not self.stopped and all(baseline.needed(goal) is None for goal in left)
        rising = unknown or any(self.is_rising(goal, baseline) for goal in left)
        return Ending.BUDGET if rising else Ending.STOPPED_RISING


@dataclass(frozen=True)
class Price:
    """What one goal costs against one serving."""

    serving: str
    goal: Goal
    queries: int | None  # the cheapest attack's median over seeds; None if not reached
    limit: int | None  # None if no seed of any attack reached it, or the rows cannot tell
    tested: int  # the largest budget of any curve or, if not reached, of the best that could go on
    point: Point | None  # the copy that sets the price, or else the closest one
    below: int = 0  # the last budget at which that attack's median seed fell short
    lowest: int | None = None  # the cheapest seed of that attack or, if not reached, of any
    highest: int | None = None  # None if a seed of that attack never reached it
    earliest: int | None = None  # the cheapest seed of any attack
    latest: int | None = None  # the fewest queries with which every seed of some attack reached it
    doubt: Doubt | None = None
    ending: Ending = Ending.GOAL  # of the curve of `point`
    # With the guard, the price is for one key. The fewest keys with which some attack pays less by not
    # padding, and its queries then. None if more keys gain nothing.
    keys: int | None = None
    queries_over_keys: int | None = None

    @property
    def still_rising(self) -> bool:
        return self.ending is Ending.BUDGET

    @property
    def is_past_the_others(self) -> bool:
        """Whether the price lies beyond the tested range, as an extraction's or a padded attack's may."""
        return (self.queries or 0) > self.tested


def readable(points: Iterable[Point], serving: str) -> list[Point]:
    """The points of the attacks that work against `serving`."""
    name = unguarded(serving)
    found = [each for each in points if each.serving == name or name in each.also_against]
    return [_padded(each) for each in found] if forces_padding(serving) else found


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
    # Padding adds queries to a curve, but does not extend the tested range of a goal that was not reached.
    if not forces_padding(serving) or plain.queries is None:
        return replace(plain, serving=serving)
    price = _price(points, serving, goal, baseline)
    copies = (
        curve.crossing(goal, baseline).point for curve in attack_curves(readable(points, plain.serving))
    )
    spread = [
        (each.guard.keys(each.queries), each.queries)
        for each in copies
        if each and each.guard and each.queries < (price.queries or 0)
    ]
    keys, queries = min(spread, default=(None, None))
    # An attack that needs no padding was tried no further than without the guard.
    limit = price.limit and min(price.limit, with_margin(plain.tested))
    return replace(price, keys=keys, queries_over_keys=queries, limit=limit, tested=plain.tested)


def _price(points: Iterable[Point], serving: str, goal: Goal, baseline: Baseline) -> Price:
    curves = attack_curves(readable(points, serving))
    # An attack with a single budget does not extend the tested range.
    rising = [curve for curve in curves if not curve.is_single] or curves
    budgets = {0, *(point.queries for curve in rising for point in curve.points)}
    crossings = [curve.crossings(goal, baseline) for curve in curves]
    price = Price(serving, goal, None, None, max(budgets), None)
    price = replace(
        price,
        earliest=min((each[0].point.queries for each in crossings if each[0].point), default=None),
        latest=min((each[-1].point.queries for each in crossings if each[-1].point), default=None),
    )
    cheapest = min(curves, key=lambda curve: _rank(curve, goal, baseline), default=None)
    if cheapest and (middle := cheapest.crossing(goal, baseline)).point:
        ends = [each.point.queries if each.point else None for each in cheapest.crossings(goal, baseline)]
        price = replace(price, queries=middle.point.queries, point=middle.point, below=middle.below)
        price = replace(price, lowest=ends[0], highest=ends[-1])
    else:
        price = replace(_closest(price, curves, baseline), lowest=price.earliest)
    if (doubt := doubt_about(goal, price.point, baseline)) or price.earliest is None:
        return replace(price, doubt=doubt)

    def last_short(near: Crossing, curve: AttackCurve) -> int:
        """The budget before `near`. For an attack with a single budget, it is another attack's."""
        return max(size for size in budgets if size < max(1, near.queries)) if curve.is_single else near.below

    nears = ((each, curve) for curve in curves for each in curve.approaches(goal, baseline) if each.point)
    short = min(last_short(*each) for each in nears)
    if best := leader(curves, goal, baseline):  # the tested range ends where the best attack's curve does
        short = min(short, best.end)
    # An attack that ended earlier may have been about to overtake it.
    short = int(min(short, *(curve.on_course(goal, baseline) for curve in curves)))
    return replace(price, limit=with_margin(short))


def with_margin(queries: int) -> int:
    """Half of `queries`, rounded down to two figures."""
    return rounded_down(queries // LIMIT_MARGIN)


def rounded_down(queries: int) -> int:
    """To two figures."""
    return queries - queries % 10 ** max(0, len(str(queries)) - LIMIT_FIGURES)


def leader(curves: Iterable[AttackCurve], goal: Goal, baseline: Baseline) -> AttackCurve | None:
    """The curve that came closest to `goal`, of those that could go on. Of equals, it is the longest."""
    figures = [
        (figure, curve.end, curve)
        for curve in curves
        if not (curve.is_single or curve.stopped)
        for _, figure in curve.medians(goal, baseline)
    ]
    return max(figures, key=lambda each: each[:2])[2] if figures else None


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
    # The tested range ends where the best attack's curve does.
    tested = best.end if (best := leader(curves, goal, baseline)) else price.tested
    return replace(price, point=point, tested=tested, ending=curve.ending(baseline, [goal]))


def doubt_about(goal: Goal, point: Point | None, baseline: Baseline) -> Doubt | None:
    """Why the rows cannot tell whether this copy reaches `goal`, if they cannot."""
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


def refinements(runs: Sequence[Run], points: Sequence[Point], baseline: Baseline) -> list[Run]:
    """The `runs` again, at the finer budgets that could still change a price, its range or its limit."""
    curves = {each.first.curve: each for each in attack_curves(points)}
    without_data = [each for each in points if each.attacker_has is AttackerHas.NOTHING]

    @cache
    def price(has: AttackerHas, serving: str, goal: Goal) -> Price:
        return price_of(points if has is AttackerHas.DATA else without_data, serving, goal, baseline)

    finer = []
    for run in runs:
        budgets: set[int] = set()
        if (curve := curves.get(run.curve)) is None or run.attack.incremental:
            continue
        for goal in Goal:
            plain, padded = (
                price(run.attacker_has, serving, goal)
                for serving in (run.serving.name, guarded(run.serving.name))
            )
            ceiling = max(
                each.queries if each.queries and each.point and each.point.curve != run.curve else math.inf
                for each in (plain, padded)
            )
            budgets.update(_steps_before(curve.crossings(goal, baseline), ceiling))
            if plain.limit is not None:
                others = attack_curves(readable(points, run.serving.name))
                nearest = min(each.approaches(goal, baseline)[0].queries for each in others)
                budgets.update(_steps_before(curve.approaches(goal, baseline), nearest))
        # Steps past the attacker's own rows are a run of their own, so that the others stay as stored.
        for goes_on in (False, True):
            if part := sorted(size for size in budgets if (size > run.budgets[-1]) == goes_on):
                finer.append(replace(run, budgets=tuple(part), goes_on=goes_on))
    return finer


def _steps_before(crossings: Iterable[Crossing], ceiling: float) -> set[int]:
    steps = (fine_budgets(each.below, each.point.queries) for each in crossings if each.point)
    return {size for each in steps for size in each if size < ceiling}
