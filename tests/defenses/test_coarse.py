"""Coarse scores. test_contract.py has what every defense owes, with ties and extreme logits."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from extractlab.defenses.methods.coarse import Coarse
from extractlab.defenses.signals import Signals

steps = st.sampled_from(Coarse.usual_strengths)
logits = st.floats(-30, 30)


def served(rows, step):
    return Coarse(strength=step)(Signals(torch.tensor(rows, dtype=torch.float64)))


@given(st.lists(logits, min_size=2, max_size=6), steps)
def test_the_top_class_stays_and_no_log_odds_move_by_more_than_half_a_step(row, step):
    answer, top = served([row], step), row.index(max(row))
    assert answer.probabilities.argmax() == top
    for logit, log in zip(row, answer.log_probabilities[0], strict=True):
        assert answer.log_probabilities[0, top] - log == pytest.approx(row[top] - logit, abs=step / 2 + 1e-9)


@given(st.lists(logits, min_size=2, max_size=20), steps)
def test_with_two_classes_the_order_of_the_rows_is_never_reversed(odds, step):
    assert (served([[0, each] for each in sorted(odds)], step).probabilities[:, 1].diff() >= 0).all()


def test_answers_within_a_step_cannot_be_told_apart_however_rare_the_class():
    rare = served([[0, -12.1], [0, -12.9], [0, -13.1]], 1.0).probabilities[:, 1]
    assert rare[0] == rare[1] > rare[2] > 0


def test_a_tie_goes_to_the_first_class_and_an_impossible_class_stays_impossible():
    first, tied, impossible = served([[2, 2, -math.inf]], 1.0).probabilities[0].tolist()
    assert (math.log(first / tied), impossible) == (pytest.approx(0.5), 0)
