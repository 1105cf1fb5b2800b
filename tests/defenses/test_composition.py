import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import extractlab
from extractlab.defenses.composition import (
    ads_c_log_probabilities,
    ads_log_probabilities,
    budgets,
    flip_thresholds,
    margins,
)
from extractlab.defenses.strengths import strength_grid

LOGITS, PENALTY = torch.tensor([[4.0, 1, 0, -2]]), torch.tensor([[-0.5, 1, 3, -4]])
AWKWARD = st.sampled_from([0.0, 1e-300, 1e-17, 0.05, 1.0, math.nextafter(1, 2), 1e18, -1e18, 1e150])


# Ties, gaps under the floor and at it, and classes that the penalty moves together.
COARSE = st.sampled_from([0.0, 0.01, 0.05, 0.06, 1.0, -3.0]) | st.integers(-20_000, 20_000).map(
    lambda n: n / 1000
)
FLOORS = st.sampled_from([0, 0.05, 2])


@st.composite
def batches(draw, values):
    shape = draw(st.tuples(st.integers(0, 4), st.sampled_from([2, 3, 6, 1000])))
    return tuple(torch.from_numpy(draw(arrays(float, shape, elements=values))) for _ in range(2))


def gaps(scores, top):
    return scores.gather(1, top[:, None]) - scores


def test_an_example_worked_by_hand():
    served = extractlab.ads_c(LOGITS, PENALTY, strength=3.0, floor=0.05)
    assert served[0].tolist() == pytest.approx([0.450071, 0.121786, 0.428121, 0.000021], abs=1e-6)
    assert flip_thresholds(LOGITS, PENALTY).item() == pytest.approx(4 / 3.5)


@settings(max_examples=100)
@given(batches(st.floats(-50, 50) | AWKWARD), st.floats(0, 1e6), FLOORS)
def test_proposition_1_the_label_and_the_margin_bound_hold_at_any_scale(batch, strength, floor):
    logits, penalty = batch
    top = logits.argmax(dim=1)
    served = extractlab.ads_c(logits, penalty, strength, floor)
    assert torch.equal(served.argmax(dim=1), top)
    assert (served >= 0).all()
    assert served.sum(dim=1).tolist() == pytest.approx([1] * len(logits))
    assert (gaps(served.log(), top) >= gaps(logits, top).clamp(max=floor) - 1e-12).all()


@settings(max_examples=100)
@given(batches(COARSE), st.floats(0, 100), FLOORS, st.sampled_from([1, 1e6]), st.sampled_from([0, 1e9]))
def test_proposition_1_the_budget_is_the_largest_that_keeps_the_bound(batch, strength, floor, scale, offset):
    logits, penalty = scale * batch[0] + offset, batch[1]
    top = logits.argmax(dim=1)
    clean, budget = gaps(logits, top), budgets(logits, penalty, strength, floor)
    slack = 1e-12 * scale

    def keeps_bound(strengths):
        return (clean + strengths[:, None] * gaps(penalty, top) >= clean.clamp(max=floor) - slack).all(dim=1)

    assert ((budget >= 0) & (budget <= strength)).all()
    assert keeps_bound(budget).all()
    # Penalties differ by 0.001 or not at all, so this much more is well past the slack.
    assert ((budget == strength) | ~keeps_bound(budget + 1e4 * slack)).all()
    equation_4 = (budget[:, None] * penalty - clean).log_softmax(dim=1)
    served = ads_c_log_probabilities(logits, penalty, strength, floor)
    assert torch.allclose(served, equation_4, rtol=1e-9, atol=1e-9 * scale)


def test_a_thousand_distinct_classes_bind_at_the_floor_or_take_the_full_strength():
    logits, penalty = 5 * torch.randn(2, 200, 1000, generator=torch.Generator().manual_seed(0)).double()
    top = logits.argmax(dim=1)
    served = gaps(ads_c_log_probabilities(logits, penalty, 0.3, 0.05), top)
    closest = served.where(gaps(penalty, top) < 0, math.inf).amin(dim=1)
    bound = (budgets(logits, penalty, 0.3, 0.05) < 0.3) & (margins(logits) > 0.05)
    assert 0 < bound.sum() < len(logits)
    assert torch.allclose(closest[bound], torch.tensor(0.05).double())


def test_plain_ads_flips_a_label_at_its_threshold():
    threshold = flip_thresholds(LOGITS, PENALTY).item()
    labels = [
        ads_log_probabilities(LOGITS, PENALTY, threshold * factor).argmax() for factor in (0.999, 1.001)
    ]
    assert labels == [0, 2]


def test_a_class_of_probability_zero_stays_zero():
    served = extractlab.ads_c(torch.tensor([[0.7, 0.3, 0.0]]).log(), torch.tensor([[0.0, 0, 9]]))
    assert served[0].tolist() == pytest.approx([0.7, 0.3, 0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((LOGITS, PENALTY[:, :3]), "one shape"),
        ((LOGITS[0], PENALTY[0]), "one shape"),
        ((LOGITS.numpy(), PENALTY), "torch tensors"),
        ((LOGITS * math.nan, PENALTY), "NaN"),
        ((LOGITS, PENALTY * math.inf), "NaN"),
        ((LOGITS, PENALTY, -1), "strength"),
        ((LOGITS, PENALTY, 1, math.nan), "floor"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(extractlab.InputError, match=cause):
        extractlab.ads_c(*arguments)


def test_strengths_follow_the_scale_of_the_thresholds():
    thresholds = torch.cat([torch.linspace(0.5, 100, 200), torch.tensor([math.inf])])
    assert strength_grid(thresholds) == (5.5, 50, 80, 800)
    assert strength_grid(thresholds / 1000) == (0.0055, 0.05, 0.08, 0.8)
    assert strength_grid(torch.tensor([math.inf, 0])) == (1, 10)
