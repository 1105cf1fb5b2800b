"""From scored copies to prices and limits."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from price_cases import BASELINE, BUDGETS, NEVER, SERVINGS, curve, price_list, scores, watched

from extractlab.analysis.price_list import GuardCheck
from extractlab.attacks.budgets import fine_budgets
from extractlab.attacks.planning import AttackerHas
from extractlab.attacks.registry import ATTACKS
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.serving import LABELS
from extractlab.defenses.signals import Served
from extractlab.evaluation.goals import Goal
from extractlab.evaluation.prices import Doubt, Ending, price_of, refinements
from extractlab.evaluation.runs import Point, Run
from extractlab.evaluation.scorer import Scorer
from extractlab.evaluation.task import Metric, Task
from extractlab.models.architectures.mlp import mlp
from extractlab.models.victim import Victim
from extractlab.targets.endpoint.session import stored_samples
from extractlab.targets.interface import HeldOut, Reference
from extractlab.targets.local import LocalTarget


@pytest.mark.parametrize(
    ("copy", "reached"),
    [
        (scores(0.86, 0.9, 0.5), {"useful"}),  # exactly 95% of the way from 0.1 to 0.9
        (scores(0.859, 0.99, 0.998), {"faithful"}),
        (scores(0.9, 0.99, 0.999), {"useful", "faithful", "clone"}),
        (scores(0.5, 0.989, 1.0), set()),
    ],
)
def test_each_goal_is_reached_from_its_own_line(copy, reached):
    assert {goal for goal in Goal if BASELINE.reaches(goal, copy)} == reached


def test_the_price_is_the_cheapest_median_and_the_limit_is_below_every_seed_of_every_attack():
    points = [*curve("linear", "labels", (160, 320, 640)), *curve("trees", "labels", (40, 1280, NEVER))]
    price = price_of(points, "labels", Goal.USEFUL, BASELINE)
    assert (price.queries, price.below, price.lowest, price.highest) == (320, 160, 160, 640)
    assert (price.point.attack, price.limit, price.doubt) == ("linear", 10, None)


def test_a_goal_that_only_one_seed_reached_has_no_price_but_a_low_limit():
    price = price_of(curve("trees", "labels", (80, NEVER, NEVER)), "labels", Goal.USEFUL, BASELINE)
    assert (price.queries, price.lowest, price.limit, price.tested) == (None, 80, 20, 20_480)


def test_a_curve_that_starts_past_its_goal_vouches_for_no_limit():
    late = curve("hard", "labels", (40,), budgets=[40_960, 81_920])
    price = price_of([*late, *curve("linear", "labels", (NEVER,))], "labels", Goal.USEFUL, BASELINE)
    assert (price.queries, price.limit) == (40_960, 0)


def test_one_long_failed_extraction_vouches_for_no_limit():
    points = [*curve("linear", "labels", (40,)), *curve("cryptanalytic", "labels", (40,), budgets=[10**7])]
    price = price_of(points, "labels", Goal.FAITHFUL, BASELINE)
    assert (price.queries, price.limit, price.tested) == (None, None, 20_480)


crossings = st.lists(st.sampled_from([*BUDGETS, NEVER]), min_size=3, max_size=3)


@given(crossings, crossings, crossings)
def test_no_serving_costs_more_than_labels_and_no_copy_within_a_limit_reaches_its_goal(first, second, third):
    prices = price_list(
        curve("linear", "labels", first),
        curve("soft", "probabilities", second),
        curve("soft", "ads-c", third),
    )
    on_labels = prices.prices["labels", Goal.USEFUL]
    for serving in SERVINGS:
        price = prices.prices[serving, Goal.USEFUL]
        assert (price.queries or NEVER) <= (on_labels.queries or NEVER)
        if price.limit is None:
            assert price.earliest is None
            continue
        assert 2 * price.limit < price.earliest
        assert on_labels.limit is None or price.limit <= on_labels.limit
        within = [
            each
            for each in prices.points
            if each.serving in (serving, "labels") and each.queries <= price.limit
        ]
        assert not any(BASELINE.reaches(Goal.USEFUL, each.scores) for each in within)


def test_steps_are_refined_only_where_they_could_change_a_price():
    points = [*curve("linear", "labels", (160,) * 3), *curve("trees", "labels", (2560,) * 3)]
    trials = [Run(ATTACKS[name](), LABELS, (0, 1, 2), tuple(BUDGETS)) for name in ("linear", "trees")]
    assert refinements(trials, points, BASELINE) == [replace(trials[0], budgets=(95, 113, 135))]
    assert fine_budgets(0, 10) == [2, 4, 7]


def test_few_rows_cannot_show_a_faithful_copy_but_can_rule_one_out():
    def doubt(faithful):
        return price_of(
            curve("linear", "labels", (40,), faithful, rows=200), "labels", Goal.FAITHFUL, BASELINE
        ).doubt

    assert (doubt((80,)), doubt((NEVER,))) == (Doubt.FEW_ROWS, None)
    for baseline, expected in (
        (replace(BASELINE, rarest_rows=6), Doubt.FEW_ROWS),
        (replace(BASELINE, model_score=0.12, interval=(0.09, 0.15)), Doubt.NO_SKILL),
    ):
        assert price_of(curve("linear", "labels", (40,)), "labels", Goal.USEFUL, baseline).doubt is expected


def climbing(attack, agreements, rows=1000):
    """One seed's points, from a mapping of queries to agreement."""
    return [
        Point(attack, AttackerHas.DATA, "labels", 0, size, scores(0.5, agreement, 0.5, rows))
        for size, agreement in agreements.items()
    ]


@pytest.mark.parametrize(("rows", "limit"), [(10_000, 1200), (1000, 630), (300, 310)])
def test_a_limit_is_half_the_last_budget_that_was_clearly_short_in_two_figures(rows, limit):
    points = climbing("kernel", {639: 0.9, 1279: 0.98, 2559: 0.986, 5119: 0.992}, rows)
    price = price_of(points, "labels", Goal.FAITHFUL, BASELINE)
    assert (price.queries, price.limit) == (5119, limit)


@pytest.mark.parametrize(("at_its_end", "limit"), [(0.96, 5100), (0.91, 20_000)])
def test_a_limit_stays_below_where_a_shorter_curve_was_heading(at_its_end, limit):
    """The first has a quarter of its errors left after 16 times the queries, and the second is slower."""
    longest = climbing("kernel", {40: 0.5, 41_000: 0.98, 82_000: 0.992}, 10_000)
    shorter = climbing("soft", {40: 0.84, 640: at_its_end}, 10_000)
    assert price_of(longest + shorter, "labels", Goal.FAITHFUL, BASELINE).limit == limit


@given(st.lists(st.lists(st.floats(0.96, 1), min_size=2, max_size=len(BUDGETS)), min_size=1, max_size=3))
def test_every_copy_within_twice_a_limit_is_clearly_short(curves):
    points = [
        point
        for place, each in enumerate(curves)
        for point in climbing(f"attack{place}", dict(zip(BUDGETS, sorted(each), strict=False)))
    ]
    limit = price_of(points, "labels", Goal.FAITHFUL, BASELINE).limit
    assert (limit is not None) == any(BASELINE.reaches(Goal.FAITHFUL, each.scores) for each in points)
    assert all(
        each.scores.agreement.interval[1] < 0.99 for each in points if each.queries <= 2 * (limit or 0)
    )
    assert len(str(limit or 0).rstrip("0")) <= 2


@pytest.mark.parametrize(
    ("last", "ending"), [(0.91, Ending.STOPPED_RISING), (0.97, Ending.BUDGET), (0.99, Ending.GOAL)]
)
def test_a_price_says_why_its_curve_ended(last, ending):
    points = climbing("kernel", {160: 0.9, 2560: last})
    assert price_of(points, "labels", Goal.FAITHFUL, BASELINE).ending is ending


@given(crossings, crossings, st.floats(0, 1), st.floats(0, 1))
def test_the_guard_makes_nothing_cheaper(first, second, first_share, second_share):
    prices = price_list(
        watched(curve("linear", "labels", first), first_share),
        watched(curve("soft", "probabilities", second), second_share),
        guard=GuardCheck(None, 500),
    )
    for serving in SERVINGS:
        plain, guarded = (prices.price(name, Goal.USEFUL) for name in (serving, f"{serving}+guard"))
        assert (guarded.queries is None) == (plain.queries is None)
        assert (guarded.limit or 0) < (guarded.queries or NEVER) >= (plain.queries or NEVER)


def test_a_copy_is_scored_by_class_at_the_threshold_and_a_missed_class_is_named():
    x = torch.linspace(-10, 0.5, 200, dtype=torch.float64)[:, None]
    logits = torch.cat([torch.zeros_like(x), x], dim=1)
    labels, y = logits.argmax(dim=1), (x[:, 0] > -1).long()
    reference = Reference(
        held_out=HeldOut(x, y, ("fine", "fraud")),
        labels=labels,
        random=list,
        served_labels=labels,
        served=Served.from_probabilities(logits.softmax(dim=1)),
    )

    def shy(rows):  # ranks as the model does, but is one log-unit less sure of fraud
        return torch.cat([torch.zeros_like(rows), rows - 1], dim=1)

    at_half = Scorer(reference, Task(Metric.ROC_AUC))(shy)
    assert (at_half.score, at_half.agreement.rate, at_half.never_predicts) == (1, 0.5, ("fraud",))
    at_fifth = Scorer(reference, Task(Metric.ROC_AUC, threshold=0.2))(shy)
    flagged, copied = (int((x.sub(shift).sigmoid() >= 0.2).sum()) for shift in (0, 1))
    assert (at_fifth.agreement.rate, at_fifth.never_predicts) == (
        pytest.approx((1 + copied / flagged) / 2),
        (),
    )


def test_no_limit_is_vouched_for_beyond_where_the_best_attack_was_still_rising():
    rising = [
        Point("kernel", AttackerHas.DATA, "labels", 0, size, scores(0.5, agreement, 0.5))
        for size, agreement in ((100, 0.9), (1000, 0.98))
    ]
    price = price_of([*rising, *curve("boundary", "labels", (NEVER,))], "labels", Goal.FAITHFUL, BASELINE)
    assert (price.queries, price.limit, price.tested, price.still_rising) == (None, None, 1000, True)
    solved = curve("cryptanalytic", "labels", (40,), (40,), budgets=[10**6])
    points = [*rising, *curve("boundary", "labels", (NEVER,)), *solved]
    assert price_of(points, "labels", Goal.FAITHFUL, BASELINE).limit == 500


def test_a_seed_that_never_arrives_or_a_lucky_one_of_any_attack_leaves_a_defense_within_the_spread():
    on_labels = curve("hard", "labels", (5120,) * 3)
    assert price_list(curve("soft", "probabilities", (80,) * 3), on_labels).raised("labels") == (Goal.USEFUL,)
    assert price_list(curve("soft", "probabilities", (80, 80, NEVER)), on_labels).raised("labels") == ()
    lucky = curve("active", "labels", (40, NEVER, NEVER))
    assert price_list(curve("soft", "probabilities", (80,) * 3), on_labels, lucky).raised("labels") == ()


def test_two_settings_at_one_budget_leave_the_limit_below_the_price():
    points = [*curve("hard", "labels", (NEVER,)), *curve("hard", "labels", (160,))]
    price = price_of(points, "labels", Goal.USEFUL, BASELINE)
    assert (price.queries, price.limit) == (160, 40)


def test_a_file_is_priced_on_the_random_inputs_that_its_endpoint_is_asked(tmp_path):
    victim, pool = Victim(mlp((5, 3), dtype=torch.float64), "linear"), torch.eye(5).double()
    local_target = LocalTarget(victim, Pipeline(victim.logits), HeldOut(pool), pool, 0)
    asked = stored_samples(tmp_path, pool, pool, 0, None).random.rows
    ((scored, _),) = local_target.for_students(pool).reference(None, precise=False).random()
    assert torch.equal(scored, asked)
