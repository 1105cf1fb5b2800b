"""--require, against attackers whose true prices are known."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extractlab.analysis.price_list import GuardCheck, PriceList
from extractlab.analysis.requirements import requirements
from extractlab.attacks.budgets import rising_budgets
from extractlab.attacks.planning import Allowance, AttackerHas
from extractlab.attacks.registry import ATTACKS
from extractlab.defenses.guard.buckets import BANDS
from extractlab.defenses.guard.watch import GuardTally
from extractlab.defenses.registry import DEFENSES
from extractlab.defenses.serving import DECISION, LABELS, Serving
from extractlab.evaluation.further import past_the_rows, under_the_guard, up_to_required
from extractlab.evaluation.goals import Baseline, ClassAgreement, CopyScores, Goal
from extractlab.evaluation.runs import Point, Run
from extractlab.evaluation.task import Metric, Task

BASELINE = Baseline(Task(Metric.ACCURACY), 0.9, 0.1, (0.88, 0.92), 1000)
ROWS, NAMES = 1500, ("linear", "trees", "active")
ALLOWANCE = Allowance(0, 0, varied=5120, chosen=10_240)
RUNS = [Run(ATTACKS[name](), LABELS, (0, 1), tuple(rising_budgets(ROWS))) for name in NAMES]


def point(attack, seed, queries, agreement, rows=1000):
    seen = ClassAgreement(agreement, rows, 10, rows)
    return Point(attack, AttackerHas.DATA, "labels", seed, queries, CopyScores(0.5, seen, seen))


def run(runs, agreement):
    """The points of `runs`, whose copies have `agreement(attack, seed, queries)`."""
    return [
        point(each.attack.name, seed, size, agreement(each.attack.name, seed, size))
        for each in runs
        for seed in each.seeds
        for size in each.budgets
    ]


def gone_on(agreement, least):
    points = run(RUNS, agreement)
    while runs := up_to_required(RUNS, points, "labels", Goal.FAITHFUL, least, BASELINE):
        points += run(runs, agreement)
    return points


def verdict(points, least, **fields):
    fields = {"required": {Goal.FAITHFUL: least}, "most_queries": 100_000} | fields
    (found,) = requirements(
        PriceList(points=tuple(points), baseline=BASELINE, servings=("labels",), **fields)
    )
    return found


def rising(price, queries):
    return 0.995 if queries >= price else 0.99 - 0.5 / queries**0.3


@given(st.lists(st.integers(1, 40_000), min_size=6, max_size=6), st.integers(1, 30_000), st.integers(-1, 2))
def test_a_price_is_met_exactly_if_no_seed_of_any_attack_pays_less(prices, anywhere, beside):
    def agreement(attack, seed, queries):
        return rising(prices[2 * NAMES.index(attack) + seed], queries)

    for least in (anywhere, max(1, min(prices) + beside)):
        assert verdict(gone_on(agreement, least), least).met == (min(prices) >= least)


def test_the_best_attack_runs_to_the_required_price_and_others_may_stop_rising():
    """On 1,000 rows, a curve that stays at 97% may be rising unseen, and one at 70% is not."""
    points = gone_on(lambda attack, *_: {"linear": 0.7, "trees": 0.98, "active": 0.97}[attack], 50_000)
    ends = {each.attack: each.queries for each in points}
    assert ends == {"linear": ROWS, "trees": 50_000, "active": 50_000}
    assert verdict(points, 50_000).met
    points = gone_on(lambda attack, *_: 0.7 if attack == "trees" else 0.6, 50_000)
    assert {each.attack for each in points if each.queries > ROWS} == {"trees"}


@pytest.mark.parametrize(("least", "step"), [(10_000, "Raise --max-queries"), (10**6, "at most 100,000")])
def test_attacks_that_stopped_short_fail_it_and_name_the_next_step(least, step):
    found = verdict(run(RUNS, lambda *_: 0.9), least)
    assert (found.met, "only up to 1,500 queries" in found.text, step in found.text) == (False, True, True)


def test_a_cut_run_old_answers_an_unfinished_extraction_and_too_few_rows_each_fail_it():
    points = run(RUNS, lambda *_: 0.96)
    extraction = point("cryptanalytic", 0, 500, 0.5)
    assert verdict([*points, replace(extraction, stopped=True)], 1000).met
    assert "only up to 500 queries" in verdict([*points, extraction], 1000).text
    assert "is not met: not every attack" in verdict(points, 1000, gaps=("It was cut short.",)).text
    assert "is not met: these answers are an earlier run's" in verdict(points, 1000, is_unchecked=True).text
    few = [point(each.attack, each.seed, each.queries, 0.96, rows=25) for each in points]
    assert "is not met: the test rows cannot tell" in verdict(few, 1000).text


def test_the_guard_does_not_pass_what_a_thief_with_many_keys_buys_for_less():
    points = [
        replace(each, guard=GuardTally((each.queries // 10,) * len(BANDS)))
        for each in run(RUNS, lambda _attack, _seed, queries: rising(1280, queries))
    ]
    assert "with 1,280 queries" in verdict(points, 2000, guard=GuardCheck(None, 500)).text


@pytest.mark.parametrize(
    ("price", "serving", "planned", "ends"),
    [
        (5120, LABELS, 10_240, [10_240]),
        (640, LABELS, 10_240, []),
        (5120, Serving(DEFENSES["noise"](strength=1)), 10_240, []),  # its answers show the margins
        (5120, LABELS, 2560, [20_480]),  # a required price took the plain attack further
    ],
)
def test_a_wary_attack_follows_one_that_had_to_pad_its_queries_for_a_goal(price, serving, planned, ends):
    plain, wary = (
        Run(ATTACKS[name](), serving, (0,), tuple(rising_budgets(most)))
        for name, most in (("fitting_labels", 10_240), ("fitting_labels_wary", planned))
    )
    points = [
        replace(each, serving=serving.name, guard=GuardTally((max(0, each.queries - 1000), 0, 0, 0, 0)))
        for each in run([plain], lambda _attack, _seed, queries: rising(price, queries))
    ]
    found = under_the_guard([plain, wary], points, BASELINE)
    assert [(each.attack, each.budgets[-1]) for each in found] == [(wary.attack, end) for end in ends]
    assert not under_the_guard([replace(wary, serving=DECISION)], points, BASELINE)


def test_without_a_requirement_only_the_best_rising_student_goes_past_its_rows():
    points = run(RUNS, lambda attack, _, queries: rising(10**6, queries) - 0.01 * (attack != "trees"))
    (best,) = past_the_rows(RUNS, points, ["labels"], ALLOWANCE, BASELINE)
    assert (best.attack.name, best.budgets, best.goes_on) == ("trees", (5120,), True)
    assert past_the_rows(RUNS, run(RUNS, lambda *_: 0.9), ["labels"], ALLOWANCE, BASELINE) == []


@pytest.mark.parametrize(
    ("best", "gain", "expected"),
    [
        ("trees_odds", 0, {"active_odds": 10_240}),
        ("soft", 0, {"soft": 5120, "active_odds": 640}),
        ("soft", 0.002, {"soft": 5120, "active_odds": 10_240}),
    ],
    ids=["in another's place", "behind", "ahead"],
)
def test_a_student_that_chooses_its_variations_goes_on_for_another_or_while_ahead(best, gain, expected):
    def agreement(attack, _seed, queries):
        is_ahead = gain and attack == "active_odds" and queries > 160
        return rising(10**6, queries) + (gain if is_ahead else -0.002 * (attack != best))

    planned = {"trees_odds": ROWS, "soft": ROWS, "active_odds": 160}
    runs = [
        Run(ATTACKS[name](), LABELS, (0, 1), tuple(rising_budgets(most))) for name, most in planned.items()
    ]
    points, ends = run(runs, agreement), {}
    while steps := past_the_rows(runs, points, ["labels"], ALLOWANCE, BASELINE):
        ends |= {each.attack.name: each.budgets[-1] for each in steps}
        points += run(steps, agreement)
    assert ends == expected


@pytest.mark.parametrize(("least", "met"), [(500, True), (501, False)])
def test_a_clone_of_decisions_is_not_priced_above_an_extraction_that_read_only_the_top_class(least, met):
    points = [replace(each, serving="decision") for each in run(RUNS, lambda *_: 0.9)]
    prices = PriceList(
        points=(*points, replace(point("cryptanalytic", 0, 500, 0.5), stopped=True)),
        baseline=replace(BASELINE, task=Task(Metric.ACCURACY, threshold=0.2)),
        servings=("decision",),
        required={Goal.CLONE: least},
    )
    (found,) = requirements(prices)
    assert (found.met, "ran only against the model's top class" in found.text) == (met, not met)
