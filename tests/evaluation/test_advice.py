"""What a price list recommends, and how it says so."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from price_cases import BASELINE, BUDGETS, NEVER, SERVINGS, curve, price_list, scores, watched

from extractlab.analysis.caveats import not_tested
from extractlab.analysis.defense_cost import TaskCost
from extractlab.analysis.earlier import EarlierAudit
from extractlab.analysis.findings import Findings, Page
from extractlab.analysis.price_files import summary_of
from extractlab.analysis.price_list import GuardCheck, PriceList, Terms
from extractlab.analysis.price_wording import PriceWording, about
from extractlab.analysis.terminal import in_brief
from extractlab.attacks.planning import AttackerHas
from extractlab.attacks.registry import ATTACKS
from extractlab.defenses.guard.buckets import BURST
from extractlab.evaluation.goals import Goal
from extractlab.evaluation.runs import Point
from extractlab.evaluation.task import Metric, Task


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
    assert "defend --mark" in PriceWording(price_list(points)).protection()
    assert "--mark" not in PriceWording(price_list(points, terms=Terms(client_queries=100))).protection()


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


def test_a_defense_that_stops_the_cheapest_attack_is_suggested_but_not_recommended():
    def words(stopped, after=0.899):
        halted = curve("tree_rules", "ads-c", (NEVER,) * 3, budgets=(10, 80))
        cost = TaskCost(BASELINE.task, "1", {BASELINE.task.metric: (0.9, after)}, (5, 5), 0)
        prices = price_list(
            curve("tree_rules", "probabilities", (40,) * 3, (2560,) * 3),
            [replace(each, stopped=stopped) for each in halted],
            curve("hard", "labels", (40,) * 3),
            costs={"ads-c": cost},
        )
        assert prices.recommendation.serving == "probabilities"
        return PriceWording(prices).advice_text()

    assert "Consider ADS-C. The attack that made a faithful copy does not get through" in words(True)
    assert "89.9% instead of 90.0%" in words(True)
    assert "Consider" not in words(False) and "Consider" not in words(True, after=0.8)


def test_nothing_reached_is_never_called_safe():
    words = PriceWording(price_list(curve("hard", "labels", (NEVER,) * 3)))
    assert words.headline().endswith("within 20,000 queries, which does not make it safe.")
    assert words.short(words.prices.price("labels", Goal.USEFUL)) == "Not within 20,000"
    unskilled = replace(words.prices, baseline=replace(BASELINE, model_score=0.12, interval=(0.09, 0.15)))
    points = [replace(each, scores=replace(each.scores, score=0.11)) for each in unskilled.points]
    assert "cannot tell" in PriceWording(replace(unskilled, points=tuple(points))).headline()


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
    printed = "\n".join(in_brief(PriceWording(prices), COMMANDS))
    assert "(was 20*)" in printed
    assert "\n* At another setting" in printed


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
        "Probabilities 40 640 Not within 20,000",
        "(was 80) (was 1,500) (was not reached)",  # beside the prices, these would pass 80 columns
        "Labels only 40 5,100 Not within 20,000",
        "Serve labels only. Then a faithful copy takes 8 times as many queries.",
        "Limit each customer to 1,200 queries in all, over all their keys. "
        "That protects against a faithful copy.",
        "extractlab keys add customer-1",
        "extractlab serve out/bundle",
    ]
