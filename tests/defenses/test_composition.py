import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import extractlab
from extractlab.defenses.composition import ads_c_log_probabilities, ads_log_probabilities, flip_thresholds
from extractlab.defenses.strengths import strength_grid

LOGITS, PENALTY = torch.tensor([[4.0, 1, 0, -2]]), torch.tensor([[-0.5, 1, 3, -4]])
AWKWARD = st.sampled_from([0.0, 1e-300, 1e-17, 0.05, 1.0, math.nextafter(1, 2), 1e18, -1e18, 1e150])


@st.composite
def batches(draw, values):
    shape = draw(st.tuples(st.integers(0, 4), st.integers(2, 6)))
    return tuple(torch.from_numpy(draw(arrays(float, shape, elements=values))) for _ in range(2))


def gaps(scores, top):
    return scores.gather(1, top[:, None]) - scores


def test_an_example_worked_by_hand():
    served = extractlab.ads_c(LOGITS, PENALTY, strength=3.0, floor=0.05)
    assert served[0].tolist() == pytest.approx([0.450071, 0.121786, 0.428121, 0.000021], abs=1e-6)
    assert flip_thresholds(LOGITS, PENALTY).item() == pytest.approx(4 / 3.5)


@settings(max_examples=300)
@given(batches(st.floats(-50, 50) | AWKWARD), st.floats(0, 1e6), st.sampled_from([0, 0.05, 2]))
def test_the_served_label_is_the_victims(batch, strength, floor):
    logits, penalty = batch
    served = extractlab.ads_c(logits, penalty, strength, floor)
    assert torch.equal(served.argmax(dim=1), logits.argmax(dim=1))
    assert (served >= 0).all()
    assert served.sum(dim=1).tolist() == pytest.approx([1] * len(logits))


@given(batches(st.floats(-20, 20)), st.floats(0, 100))
def test_every_margin_keeps_the_floor_and_the_budget_is_spent_in_full(batch, strength):
    logits, penalty = batch
    top = logits.argmax(dim=1)
    served = ads_c_log_probabilities(logits, penalty, strength, 0.05)
    assert (gaps(served, top) >= gaps(logits, top).clamp(max=0.05) - 1e-9).all()
    full_strength = torch.isclose(served, ads_log_probabilities(logits, penalty, strength)).all(dim=1)
    at_the_floor = ((gaps(penalty, top) < 0) & (gaps(served, top) <= 0.05 + 1e-9)).any(dim=1)
    assert (full_strength | at_the_floor).all()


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
