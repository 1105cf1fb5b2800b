"""Made-up curves and price lists, for the tests of prices and of the advice."""

from dataclasses import replace

from extractlab.analysis.price_list import PriceList
from extractlab.attacks.budgets import rising_budgets
from extractlab.attacks.planning import AttackerHas
from extractlab.defenses.guard.buckets import BANDS
from extractlab.defenses.guard.watch import GuardTally
from extractlab.evaluation.goals import Baseline, ClassAgreement, CopyScores
from extractlab.evaluation.runs import Point
from extractlab.evaluation.task import Metric, Task

BASELINE = Baseline(Task(Metric.ACCURACY), 0.9, 0.1, (0.88, 0.92), 1000)
BUDGETS = rising_budgets(20_480)
NEVER = float("inf")
SERVINGS = ("probabilities", "ads-c", "labels")


def scores(score, agreement, on_random, rows=1000):
    return CopyScores(
        score, ClassAgreement(agreement, rows, 10, rows), ClassAgreement(on_random, 9000, 10, 9000)
    )


def curve(attack, serving, useful, faithful=(NEVER,) * 3, budgets=BUDGETS, has=AttackerHas.DATA, rows=1000):
    """Points whose seeds reach each goal from the given queries on."""
    return [
        Point(
            attack,
            has,
            serving,
            seed,
            size,
            scores(0.87 - 0.2 * (size < a), 0.995 - 0.1 * (size < b), 0.5, rows),
        )
        for seed, (a, b) in enumerate(zip(useful, faithful, strict=False))
        for size in budgets
    ]


def price_list(*curves, servings=SERVINGS, **fields):
    """All its `servings` give the labels away."""
    points = tuple(
        replace(point, also_against=servings) if point.serving == "labels" else point
        for each in curves
        for point in each
    )
    return PriceList(points=points, baseline=BASELINE, servings=servings, rows=20_480, **fields)


def watched(points, share):
    """The `points` of an attack that has this share of its queries in every band of the guard."""
    return [replace(each, guard=GuardTally((int(share * each.queries),) * len(BANDS))) for each in points]
