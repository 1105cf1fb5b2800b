import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from extractlab.analysis.distillation.grid import BEST
from extractlab.analysis.replicates import HARD, SOFT
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import make_defense
from paper import tables
from paper.grid import paper_grids
from paper.tradeoffs import (
    advantage_at_matched_kl,
    damage,
    decompose,
    exchange_rate,
    interpolate,
    lower_envelope,
    matched_damage_cost,
)

NONE, STRICT, RELAXED = UNDEFENDED, make_defense("ads-c", 3), make_defense("ads-c", 3, enforcement=0.9)
shares = st.floats(0, 0.9)


@pytest.fixture(scope="module")
def grid(paper_rows):
    return paper_grids(paper_rows)[0]


def test_the_spread_is_the_sample_deviation_of_differences_paired_by_seed(trials):
    (grid,) = paper_grids(trials(NONE, [0.8, 0.7, 0.6]) + trials(STRICT, [0.5, 0.5, 0.5])[::-1])
    lost = damage(grid.cell(STRICT, SOFT), grid.cell(NONE, SOFT))
    assert (lost.value, lost.std) == approx((0.2, 0.1))
    (grid,) = paper_grids(trials(NONE, [0.8, 0.7, 0.6]) + trials(STRICT, [0.5, 0.4, 0.3])[::-1])
    assert damage(grid.cell(STRICT, SOFT), grid.cell(NONE, SOFT)).std == approx(0)


def test_the_trade_off_rate_is_damage_over_cost_and_absent_at_no_cost(grid):
    anchor = grid.cell(NONE, SOFT)
    assert exchange_rate(grid.cell(make_defense("ads", 1), SOFT), anchor).value == approx(0.10 / 0.20)
    free = exchange_rate(grid.cell(STRICT, SOFT), anchor)
    assert free.value is None and "no served accuracy" in free.reason


def test_matched_damage_cost_lies_between_the_neighbouring_strengths(grid):
    # 60% is a quarter of the way from 70% to 30%, and so is 30 points from 20 to 60.
    assert matched_damage_cost(grid.cell(STRICT, SOFT), grid.curve(SOFT, "ads")).value == approx(0.30)
    # 74% lies before the weakest strength, so the line starts at no defense.
    weak = grid.cell(make_defense("ads-c", 1), SOFT)
    assert matched_damage_cost(weak, grid.curve(SOFT, "ads")).value == approx(0.12)


@pytest.mark.parametrize(
    ("part", "reason"), [(slice(2), "as much"), (slice(2, 3), "weakest"), (slice(0), "not run")]
)
def test_matched_damage_cost_is_never_extrapolated(grid, part, reason):
    found = matched_damage_cost(grid.cell(STRICT, SOFT), grid.curve(SOFT, "ads")[part])
    assert found.value is None and reason in found.reason


def test_no_damage_is_matched_for_nothing_and_a_seed_out_of_range_leaves_no_spread(trials):
    rows = trials(NONE, [0.8, 0.8]) + trials(make_defense("ads", 1), [0.5, 0.5], cost=0.3)
    (grid,) = paper_grids(
        rows + trials(make_defense("ads-c", 1), [0.85, 0.85]) + trials(STRICT, [0.45, 0.75])
    )
    curve = grid.curve(SOFT, "ads")
    assert matched_damage_cost(grid.cell(make_defense("ads-c", 1), SOFT), curve).value == 0
    found = matched_damage_cost(grid.cell(STRICT, SOFT), curve)
    assert (found.value, found.std) == (approx(0.2), None)


def test_the_decomposition_and_the_prediction_error(grid):
    strength, total, safe, collateral, cost = tables.decomposition(grid).rows[0]
    assert (strength, total.value, safe.value, collateral.value, cost) == approx((1, 0.10, 0.06, 0.04, 0.20))
    assert tables.predicted_costs(grid).rows[0][1:] == approx((0.22, 0.20, 0.02))


def test_matched_kl_starts_a_softener_at_its_own_spend(grid):
    gated = grid.curve(SOFT, "ads-c", gate=0.5)
    # At KL 0.8 the softener is halfway from 80% to 60%, and ADS-C is at 60%.
    assert advantage_at_matched_kl(grid.cell(STRICT, SOFT), gated).value == approx(0.10)
    assert advantage_at_matched_kl(grid.cell(make_defense("ads-c", 1), SOFT), gated).value is None
    assert advantage_at_matched_kl(gated[-1], grid.curve(SOFT, "ads-c")).value is None


def test_a_relaxation_is_priced_against_each_attackers_own_floor(grid):
    row = next(row for row in tables.exchange_rates(grid).rows if "enforcement" in row[0])
    _, cost, _, soft_rate, matched, attacker, _, best_rate = row
    assert (cost, soft_rate.value, matched.value) == approx((0.06, (0.60 - 0.54) / 0.06, 0.36))
    assert (attacker, best_rate.value) == (HARD, approx((0.79 - 0.76) / 0.06))


def test_hard_students_count_only_for_settings_that_change_no_label(grid, trials):
    carried = grid.cell(STRICT, BEST)
    assert (carried.attack, carried.carried, carried.accuracy) == (HARD, True, approx(0.79))
    assert carried.mean("served_kl") == approx(0.8)  # its own, not that of the setting they came from
    assert grid.cell(make_defense("ads", 1), BEST) is None
    broken = trials(NONE, [0.8], attack=HARD) + trials(STRICT, [0.5], labels_changed=1)
    assert paper_grids(broken)[0].cell(STRICT, HARD) is None


def test_budgets_stay_apart_and_a_repeated_seed_counts_once(trials):
    rows = trials(NONE, [0.5], max_queries=10) + trials(NONE, [0.8]) + trials(make_defense("ads", 0), [0.8])
    found = paper_grids(rows + trials(NONE, [0.7], max_queries=100))
    assert [(each.max_queries, each.cell(NONE, SOFT).accuracy) for each in found] == [
        (None, 0.8),
        (100, 0.7),
        (10, 0.5),
    ]
    assert list(found[0].settings) == [NONE] and found[0].cell(NONE, SOFT).estimate().std is None


def test_a_curve_that_turns_back_is_read_where_it_first_arrives():
    assert interpolate([8, 4, 6, 2], [0, 1, 2, 3], 5) == 0.75


@given(st.lists(st.tuples(shares, shares), min_size=1, max_size=6), st.floats(-0.1, 1))
def test_interpolation_answers_exactly_within_the_measured_range(curve, at):
    xs, ys = zip(*curve, strict=True)
    found = interpolate(xs, ys, at)
    assert (found is not None) == (min(xs) <= at <= max(xs))
    assert found is None or min(ys) - 1e-12 <= found <= max(ys) + 1e-12
    assert all(math.isclose(interpolate(xs, xs, x), x, abs_tol=1e-12) for x in xs)


@given(st.lists(st.tuples(shares, shares, shares), min_size=1, max_size=4))
def test_the_parts_of_the_damage_add_up(trials, seeds):
    settings = make_defense("ads", 3), STRICT, NONE
    columns = zip(settings, zip(*seeds, strict=True), strict=True)
    (grid,) = paper_grids([row for each, accuracies in columns for row in trials(each, accuracies)])
    parts = decompose(*(grid.cell(each, SOFT) for each in settings))
    assert parts.safe.value + parts.collateral.value == approx(parts.total.value)


@given(st.lists(st.tuples(shares, shares), min_size=1, max_size=8))
def test_no_setting_beats_the_lower_envelope(trials, curve):
    rows = [
        trials(make_defense("ads", k + 1), [accuracy], cost)[0] for k, (accuracy, cost) in enumerate(curve)
    ]
    cells = paper_grids(rows)[0].curve(SOFT, "ads")
    envelope = lower_envelope(cells)
    for cell in cells:
        assert any(each.cost <= cell.cost and each.accuracy <= cell.accuracy for each in envelope)
        assert not any(cell.cost <= each.cost and cell.accuracy < each.accuracy for each in envelope)
