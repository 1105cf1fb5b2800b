"""Goals, prices, limits and the recommendation, on curves whose right reading is known."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from extractlab.analysis.caveats import not_tested
from extractlab.analysis.defense_cost import TaskCost
from extractlab.analysis.earlier import EarlierAudit
from extractlab.analysis.findings import Findings, Page
from extractlab.analysis.price_files import summary_of
from extractlab.analysis.price_list import GuardCheck, PriceList, Terms
from extractlab.analysis.price_wording import PriceWording, about
from extractlab.analysis.terminal import in_brief
from extractlab.attacks.budgets import fine_budgets, rising_budgets
from extractlab.attacks.planning import AttackerHas
from extractlab.attacks.registry import ATTACKS
from extractlab.defenses.guard.buckets import BANDS, BURST
from extractlab.defenses.guard.watch import GuardTally
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.serving import LABELS
from extractlab.defenses.signals import Served
from extractlab.evaluation.goals import Baseline, ClassAgreement, CopyScores, Goal
from extractlab.evaluation.prices import Doubt, Ending, price_of, refinements
from extractlab.evaluation.runs import Point, Run
from extractlab.evaluation.scorer import Scorer
from extractlab.evaluation.task import Metric, Task
from extractlab.models.architectures.mlp import mlp
from extractlab.models.victim import Victim
from extractlab.targets.endpoint.session import stored_samples
from extractlab.targets.interface import HeldOut, Reference
from extractlab.targets.local import LocalTarget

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


def test_a_defense_is_recommended_only_if_it_doubles_a_price_beyond_the_spread():
    def chosen(on_labels, through_ads_c=(NEVER,) * 3, **fields):
        return price_list(
            curve("soft", "probabilities", (40,) * 3, (640, 1280, 2560)),
            curve("soft", "ads-c", (40,) * 3, through_ads_c),
            curve("hard", "labels", (40,) * 3, on_labels),
            **fields,
        ).recommendation

    assert chosen((1280,) * 3).serving == "probabilities"
    assert chosen((2560,) * 3).serving == "probabilities"  # twice as dear, but within the spread
    advice = chosen((5120,) * 3)
    assert (advice.serving, advice.limit, advice.does_not_protect) == (
        "ads-c",
        1200,
        (Goal.USEFUL, Goal.CLONE),
    )
    assert chosen((5120,) * 3, (1280,) * 3).serving == "labels"
    needy = chosen((5120,) * 3, terms=Terms(client_queries=1201))
    assert (needy.limit, needy.protects) == (None, ())


def test_a_goal_that_was_not_reached_gives_no_limit_and_makes_no_defense_help():
    prices = price_list(curve("soft", "probabilities", (40,) * 3), curve("hard", "labels", (NEVER,) * 3))
    advice = prices.recommendation
    assert (advice.serving, advice.limit, advice.protects) == ("probabilities", None, ())
    assert [prices.price("labels", goal).limit for goal in Goal] == [None] * 3
    assert "no attack made a useful copy, but that gives no price" in PriceWording(prices).why()


def test_a_missing_attacker_leaves_prices_but_no_limit():
    prices = price_list(curve("linear", "labels", (10_240,) * 3))
    assert prices.recommendation.limit == 2500
    without = replace(prices, gaps=("The attacker with a pretrained network is missing.",))
    assert (without.price("labels", Goal.USEFUL).queries, without.recommendation.limit) == (10_240, None)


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


def test_an_audit_has_failed_if_no_attacker_beat_a_constant_answer():
    def copies(*figures):
        return [
            Point("hard", AttackerHas.DATA, "labels", seed, 640, scores(figure, figure, 0.5))
            for seed, figure in enumerate(figures)
        ]

    assert not price_list(copies(0.2, 0.2)).has_failed
    prices = price_list(copies(0.068, 0.2), required={Goal.USEFUL: 10})
    written = summary_of(PriceWording(prices), (), [])
    assert written["headline"].startswith("This audit failed")
    (line,) = in_brief(PriceWording(prices), "")
    assert line.startswith("Nothing is recommended.")
    assert (written["failed"], written["requirements"][0]["met"]) == (True, False)
    assert (written["recommendation"]["serving"], written["recommendation"]["limit"]) == (None, None)


def test_a_defense_that_ruins_the_ranking_is_not_recommended():
    task = Task(Metric.ROC_AUC)
    cost = TaskCost(task, "class 1", {Metric.ROC_AUC: (0.93, 0.7)}, (5, 5), 0)
    curves = curve("soft", "probabilities", (40,) * 3), curve("hard", "labels", (5120,) * 3)
    prices = replace(
        price_list(*curves, costs={"ads-c": cost, "labels": cost}), baseline=replace(BASELINE, task=task)
    )
    words = PriceWording(prices)
    assert prices.recommendation.serving == "probabilities"
    assert "would cost honest clients too much" in words.why()
    assert words.harms(SERVINGS)[0] == "ADS-C: ROC AUC falls from 0.930 to 0.700."


def watched(points, share):
    """The `points` of an attack that has this share of its queries in every band of the guard."""
    return [replace(each, guard=GuardTally((int(share * each.queries),) * len(BANDS))) for each in points]


def test_the_guard_is_priced_in_padding_and_in_keys_and_recommended_unless_it_suspends_honest_rows():
    prober = watched(curve("boundary", "labels", (40,) * 3, (1280,) * 3), 0.1)
    prices = price_list(prober, guard=GuardCheck(None, 500))
    useful, faithful, clone = (prices.prices["ads-c+guard", goal] for goal in Goal)
    assert (useful.queries, useful.keys) == (40, None)  # its four rows are within the burst
    needed = (128 - BURST) / 50e-6  # rows that earn the narrowest band's tokens
    assert needed / 1.19 < faithful.queries <= needed
    assert (faithful.keys, faithful.queries_over_keys) == (11, 1280)
    assert (clone.queries, clone.tested) == (None, 20_480)  # padding vouches for nothing
    words = PriceWording(prices)
    assert words.deploy() == "Serve with ADS-C, with the guard on."
    assert "does not double the price of a useful copy." in words.guard_gaps()

    jumpy = replace(prices, guard=GuardCheck(None, 500, suspensions=1))
    assert jumpy.recommendation.serving == "probabilities"
    assert "would cost honest clients too much" in PriceWording(jumpy).why()
    assert replace(prices, guard=GuardCheck("its margins jump", 500)).listed == SERVINGS


@pytest.mark.parametrize("serving", ["probabilities", "coarse", "a-plug-in"])
def test_the_guard_raises_no_price_where_a_thief_can_search_at_another_margin(serving):
    prober = watched(curve("boundary", "labels", (40,) * 3, (1280,) * 3), 0.1)
    servings = tuple(dict.fromkeys(("probabilities", serving, "labels")))
    prices = price_list(prober, servings=servings, guard=GuardCheck(None, 500))
    guarded = prices.price(f"{serving}+guard", Goal.FAITHFUL)
    assert replace(guarded, serving=serving) == prices.price(serving, Goal.FAITHFUL)
    assert prices.recommendation.serving == "labels+guard"


def test_the_terminal_says_when_a_gain_lies_past_what_the_other_attacks_tried():
    prober = watched(curve("boundary", "labels", (40,) * 3, (1280,) * 3), 0.1)
    lines = in_brief(PriceWording(price_list(prober, guard=GuardCheck(None, 500))), "")
    assert any("Other attacks stopped at 20,000 queries" in line for line in lines)


def test_there_is_a_next_step_where_clients_need_more_queries_than_any_copy_costs():
    points = curve("hard", "labels", (40,) * 3, (1280,) * 3)
    assert "watch the guard's alerts" in PriceWording(price_list(points)).protection()
    assert "alerts" not in PriceWording(price_list(points, terms=Terms(client_queries=100))).protection()


def test_an_attack_that_keeps_its_distance_sets_the_price_under_the_guard():
    prices = price_list(
        watched(curve("boundary", "labels", (40,) * 3, (1280,) * 3), 0.1),
        watched(curve("soft", "probabilities", (40,) * 3, (1280,) * 3), 0),
        watched(curve("hard", "labels", (40,) * 3, (10_240,) * 3), 0),
        guard=GuardCheck(None, 500),
    )
    assert prices.price("probabilities+guard", Goal.FAITHFUL).queries == 1280
    price = prices.prices["ads-c+guard", Goal.FAITHFUL]
    assert (price.point.attack, price.queries, price.queries_over_keys) == ("hard", 10_240, 1280)
    assert prices.recommendation.serving == "ads-c+guard"


def test_the_guard_is_added_to_the_defense_that_is_best_without_it():
    prices = price_list(
        watched(curve("soft", "probabilities", (40,) * 3, (160,) * 3), 0),
        watched(curve("fitting", "ads-c", (40,) * 3, (1280,) * 3), 0.5),
        watched(curve("boundary", "labels", (40,) * 3, (5120,) * 3), 0.1),
        guard=GuardCheck(None, 500),
    )
    assert not prices.raised("labels+guard", against="ads-c+guard")
    assert prices.recommendation.serving == "labels+guard"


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


def test_nothing_reached_is_never_called_safe():
    words = PriceWording(price_list(curve("hard", "labels", (NEVER,) * 3)))
    assert words.headline().endswith("within 20,000 queries, which does not make it safe.")
    assert words.short(words.prices.price("labels", Goal.USEFUL)) == "Not within 20,000"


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


@pytest.mark.parametrize(
    ("on_labels", "advice"), [(80, "no defense was seen"), (5120, "the cheapest run against it")]
)
def test_the_advice_does_not_deny_a_higher_price_that_the_table_shows(on_labels, advice):
    prices = price_list(
        curve("soft", "probabilities", (80, 80, 320)), curve("hard", "labels", (80, on_labels, on_labels))
    )
    assert prices.recommendation.serving == "probabilities"
    assert advice in PriceWording(prices).why()


def test_the_headline_has_the_cheapest_copy_even_if_it_is_doubtful_or_lucky():
    few = replace(
        price_list(curve("linear", "labels", (20,) * 3, (640,) * 3)),
        baseline=replace(BASELINE, rarest_rows=15),
    )
    assert (
        PriceWording(few)
        .headline()
        .startswith("A useful copy of this model costs maybe 20 queries and a faithful copy 640,")
    )
    lucky = price_list(curve("linear", "labels", (640, NEVER, NEVER)))
    assert (
        PriceWording(lucky).headline().startswith("One run made a useful copy of this model with 640 queries")
    )


def test_two_settings_at_one_budget_leave_the_limit_below_the_price():
    points = [*curve("hard", "labels", (NEVER,)), *curve("hard", "labels", (160,))]
    price = price_of(points, "labels", Goal.USEFUL, BASELINE)
    assert (price.queries, price.limit) == (160, 40)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_report_admits_that_fitting_does_not_get_through_ads_c_with_two_classes(classes):
    seen = CopyScores(0.5, ClassAgreement(0.5, 1000, classes, 1000), None)
    prices = price_list([Point("fitting", AttackerHas.NOTHING, "ads-c", 0, 100, seen)])
    gaps = " ".join(not_tested(Findings(page=Page.AUDIT, results=()), prices))
    assert ("needs three classes" in gaps) == (classes == 2)


def copy_by(attack, queries, on_random):
    serving = "probabilities" if ATTACKS[attack].reads_probabilities() else "labels"
    return [Point(attack, AttackerHas.NOTHING, serving, 0, queries, scores(0.9, 1.0, on_random))]


@pytest.mark.parametrize(
    ("from_probabilities", "from_labels", "cause"),
    [
        (1.0, None, "did not run"),
        (1.0, 0.99, "ended after 2,560 queries"),
        (1.0, 1.0, None),
        (0.6, None, None),
    ],
)
def test_the_report_warns_of_a_linear_model_that_was_not_cloned_from_labels(
    from_probabilities, from_labels, cause
):
    prices = price_list(
        copy_by("boundary", 2560, 0.9),
        copy_by("linear_odds", 80, from_probabilities),
        copy_by("linear_boundary", 2560, from_labels) if from_labels else [],
    )
    warnings = [each.text for each in prices.blind_spots if each.is_likely]
    assert [cause in each for each in warnings] == ([True] if cause else [])


@pytest.mark.parametrize("other", ["linear", "linear_odds", "linear_boundary"])
def test_the_report_says_when_no_attack_could_tell_whether_the_model_is_linear(other):
    prices = price_list(copy_by("boundary", 2560, 0.9), copy_by(other, 80, 0.6))
    gaps = " ".join(not_tested(Findings(page=Page.ENDPOINT, results=()), prices))
    assert ("if it is linear" in gaps) == (other == "linear")


def test_a_file_is_priced_on_the_random_inputs_that_its_endpoint_is_asked(tmp_path):
    victim, pool = Victim(mlp((5, 3), dtype=torch.float64), "linear"), torch.eye(5).double()
    local_target = LocalTarget(victim, Pipeline(victim.logits), HeldOut(pool), pool, 0)
    asked = stored_samples(tmp_path, pool, pool, 0, None).random.rows
    ((scored, _),) = local_target.for_students(pool).reference(None, precise=False).random()
    assert torch.equal(scored, asked)


@given(st.integers(0, 10**9))
def test_a_price_is_shown_to_two_figures(queries):
    shown = int(about(queries).replace(",", ""))
    assert len(str(shown).rstrip("0")) <= 2
    assert abs(shown - queries) <= (0 if queries < 100 else 0.05 * queries)


def test_the_tested_range_is_never_rounded_up():
    words = PriceWording(price_list(curve("hard", "labels", (NEVER,), budgets=[10, 2560])))
    assert about(2560) == "2,600"
    assert words.short(words.prices.price("labels", Goal.USEFUL)) == "Not within 2,500"


def test_a_defense_that_raises_one_price_and_lowers_another_does_not_replace_a_less_harmful_one():
    prices = price_list(
        curve("soft", "probabilities", (40,) * 3, (640,) * 3),
        curve("soft", "coarse", (40,) * 3, (10_240,) * 3),
        curve("soft", "ads-c", (160,) * 3, (640,) * 3),
        servings=("probabilities", "coarse", "ads-c"),
    )
    assert prices.raised("ads-c", against="coarse") == (Goal.USEFUL,)
    assert prices.recommendation.serving == "coarse"


@pytest.mark.parametrize(("threshold", "serving"), [(0.2, "decision"), (None, "noise")])
def test_a_limit_against_a_clone_stays_below_an_extraction_that_read_other_labels(threshold, serving):
    def copy(attack, read, queries, figure):
        return Point(attack, AttackerHas.DATA, read, 0, queries, scores(0.9, figure, figure))

    points = [copy("boundary", serving, 40_000, 0.9), copy("boundary", serving, 80_000, 1.0)]
    baseline = replace(BASELINE, task=Task(Metric.ACCURACY, threshold))
    alone = PriceList(points=tuple(points), baseline=baseline, servings=(serving, "labels"))
    prices = replace(alone, points=(*points, copy("cryptanalytic", "labels", 9000, 0.9)))
    assert [each.price(serving, Goal.CLONE).limit for each in (alone, prices)] == [20_000, 4500]
    assert "It ran only against the model's top class." in " ".join(
        not_tested(Findings(page=Page.AUDIT, results=()), prices)
    )


MANY = ("probabilities", "coarse", "ads-c", "ads-clipped", "labels")
COMMANDS = "The bundle is in out/bundle.\n    extractlab keys add customer-1\n    extractlab serve out/bundle"


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(BUDGETS), st.sampled_from([0, 0.1])), min_size=5, max_size=5))
def test_four_servings_at_most_are_shown_with_the_recommended_one_in_a_few_lines(attackers):
    prices = price_list(
        *(
            watched(curve("soft", serving, (40,), (price,)), share)
            for serving, (price, share) in zip(MANY, attackers, strict=True)
        ),
        servings=MANY,
        guard=GuardCheck(None, 500),
    )
    assert len(prices.shown) == len(set(prices.shown)) == 4
    assert prices.shown[0] == "probabilities"
    assert prices.recommendation.serving in prices.shown
    assert len(in_brief(PriceWording(prices), COMMANDS)) == 12


def test_an_earlier_price_at_another_setting_is_marked():
    before = {"ads-c": {Goal.USEFUL: 20}}
    earlier = EarlierAudit("old", Metric.ACCURACY, None, before, {"ads-c": "weak"})
    for setting, text in (("weak", "was 20"), ("strong", "was 20 at another setting")):
        prices = price_list(curve("hard", "labels", (40,) * 3), earlier=earlier, settings={"ads-c": setting})
        assert PriceWording(prices).was(prices.price("ads-c", Goal.USEFUL)) == text


def test_the_terminal_has_the_metric_the_prices_beside_the_earlier_ones_the_advice_and_the_commands():
    earlier = {"probabilities": {Goal.USEFUL: 80, Goal.FAITHFUL: 1522, Goal.CLONE: None}}
    prices = price_list(
        curve("soft", "probabilities", (40,) * 3, (640,) * 3),
        curve("hard", "labels", (40,) * 3, (5120,) * 3),
        servings=("probabilities", "labels"),
        earlier=EarlierAudit("old", Metric.ACCURACY, None, earlier),
    )
    assert [" ".join(line.split()) for line in in_brief(PriceWording(prices), COMMANDS) if line] == [
        "Accuracy: 90.0%, against 10.0% for a constant answer.",
        "Queries for a useful copy a faithful copy a clone",
        "Probabilities 40 (was 80) 640 (was 1,500) Not within 20,000 (was not reached)",
        "Labels only 40 5,100 Not within 20,000",
        "Serve labels only. Then a faithful copy takes 8 times as many queries.",
        "Limit each customer to 1,200 queries in all, over all their keys. "
        "That protects against a faithful copy.",
        "extractlab keys add customer-1",
        "extractlab serve out/bundle",
    ]
