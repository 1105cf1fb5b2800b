"""Softening, the relaxations of the guarantee, and what each is predicted to cost."""

import pytest
import torch

from extractlab.defenses.composition import budgets, flip_thresholds, margins
from extractlab.defenses.diagnosis import measured_cost
from extractlab.defenses.registry import make_defense
from extractlab.defenses.signals import Signals

ROWS = 4000
LOGITS, PENALTY = 3 * torch.randn(2, ROWS, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
SIGNALS, TOP = Signals(LOGITS, PENALTY, keys=torch.arange(ROWS)), LOGITS.argmax(dim=1)


def serve(*arguments, **settings):
    return make_defense(*arguments, **settings)(SIGNALS).probabilities


def test_temperature_softens_the_logits_and_not_the_penalty():
    assert torch.allclose(serve("ads", 0.3, temperature=4), (LOGITS / 4 + 0.3 * PENALTY).softmax(dim=1))


def test_the_gate_lowers_only_the_top_logit_of_confident_rows():
    clean, gated = serve(), serve(gate=0.7)
    assert torch.allclose(gated.amax(dim=1), clean.amax(dim=1).clamp(max=0.7))
    odds = (each.scatter(1, TOP[:, None], 0.0) for each in (clean, gated))
    assert torch.allclose(*(each / each.sum(dim=1, keepdim=True) for each in odds))


def test_enforcement_serves_each_row_ads_c_or_plain_ads():
    assert torch.allclose(serve("ads-c", 3, enforcement=0), serve("ads", 3))
    mask, looser = (make_defense("ads-c", 3, enforcement=q).enforced(SIGNALS.keys) for q in (0.9, 0.5))
    assert mask.double().mean() == pytest.approx(0.9, abs=0.02)
    assert (mask | ~looser).all()
    expected = torch.where(mask[:, None], serve("ads-c", 3), serve("ads", 3))
    assert torch.allclose(serve("ads-c", 3, enforcement=0.9), expected)


def test_a_minimum_strength_leaves_no_row_clean_and_flips_those_below_it():
    served = serve("ads-c", 3, min_strength=0.2)
    strengths = budgets(LOGITS, PENALTY, 3, 0.05).clamp(min=0.2)
    assert torch.allclose(served, (LOGITS + strengths[:, None] * PENALTY).softmax(dim=1))
    assert torch.equal(served.argmax(dim=1) != TOP, flip_thresholds(LOGITS, PENALTY) < 0.2)
    assert torch.isclose(serve("ads-c", 3), serve()).all(dim=1).any()
    assert not torch.isclose(served, serve()).all(dim=1).any()


def test_sacrifice_gives_thin_margins_the_full_strength():
    expected = torch.where(margins(LOGITS)[:, None] < 1, serve("ads", 3), serve("ads-c", 3))
    assert torch.allclose(serve("ads-c", 3, sacrifice=1), expected)


@pytest.mark.parametrize(
    "defense",
    [
        make_defense("ads", 0.5),
        make_defense("ads", 0.2, temperature=4),
        make_defense("ads", 0.2, gate=0.8),
        make_defense("ads-c", 3, min_strength=0.2),
        make_defense("ads-c", 0, min_strength=0.2),
        make_defense("ads-c", 3, sacrifice=1, temperature=2),
        make_defense("ads-c", 3, enforcement=0.7),
        make_defense("ads-c", 3, enforcement=0.7, min_strength=0.2, sacrifice=1),
    ],
    ids=lambda each: f"{each.name} {each.variant}",
)
def test_the_cost_to_a_victim_that_is_always_right_is_predicted(defense):
    chance = 0.02 if defense.settings["enforcement"] < 1 else 1e-12  # three deviations of the mask
    measured = measured_cost(defense, SIGNALS, TOP)
    assert measured > 0.1
    assert defense.predicted_cost(SIGNALS, TOP) == pytest.approx(measured, abs=chance)


def test_flipping_a_wrong_answer_costs_nothing_and_may_gain():
    runner_up = LOGITS.topk(2).indices[:, 1]
    assert measured_cost(make_defense("ads", 1), SIGNALS, runner_up) < 0
    assert make_defense("ads", 1).predicted_cost(SIGNALS, runner_up) == 0


def test_only_closed_forms_are_predicted():
    assert make_defense("mad", 1).predicted_cost(SIGNALS, TOP) == 0
    assert make_defense("noise", 0.2).predicted_cost(SIGNALS, TOP) is None
    assert make_defense("ads-c", 3, input_step=1).predicted_cost(SIGNALS, TOP) is None
