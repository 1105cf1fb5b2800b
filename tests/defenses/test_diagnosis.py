import json
import math
from itertools import pairwise

import pytest
import torch

from extractlab import InputError
from extractlab.defenses.diagnosis import diagnose
from extractlab.defenses.signals import Signals

# Row i of 200 has margin i + 1 and contrast 10, so its label flips at (i + 1) / 10.
MARGINS = torch.arange(1.0, 201, dtype=torch.float64)
LOGITS = torch.stack([-MARGINS - 1, 0 * MARGINS, -MARGINS], dim=1)
PENALTY = torch.tensor([-4.0, -1, 9]).expand(200, 3)
Y = torch.tensor([2] * 4 + [1] * 196)  # the four thinnest margins are wrong, and a flip puts them right
FOUND = diagnose(Signals(LOGITS, PENALTY), Y)


def test_confidence_and_penalty_of_a_victim_known_by_hand():
    assert (FOUND.rows, FOUND.classes, FOUND.accuracy) == (200, 3, 0.98)
    assert FOUND.confidence.margin == FOUND.margins.percentiles["50"] == 100.5
    non_target = (math.exp(-100) + math.exp(-101)) * (1 + math.exp(-1)) / 2
    assert FOUND.confidence.non_target_mass / non_target == pytest.approx(1)
    assert sum(FOUND.margins.shares) == pytest.approx(1)
    assert FOUND.margins.edges[-1] == pytest.approx(200)
    assert FOUND.ranks.mean_penalty == [-1, 9, -4]
    assert FOUND.ranks.most_boosted == [0, 1, 0]
    assert {each.median for each in FOUND.contrast.bins} == {10}


def test_regimes_and_curve_follow_the_flip_thresholds():
    assert list(vars(FOUND.regimes).values()) == pytest.approx([0.3, 0.7, 1.095, 10.05, 16.02])
    curve = FOUND.curve
    at = curve.strengths.index(10**0.5)  # 31 thresholds are below it
    assert (curve.flipped[0], curve.flipped[at], curve.flipped[-1]) == (0, 31 / 200, 1)
    assert curve.flipped_at_temperature["2"][at] == 63 / 200
    assert (curve.predicted_cost[at], curve.measured_cost[at]) == (27 / 200, 23 / 200)
    assert curve.effective_strength[-1] == pytest.approx((100.5 - 0.05) / 10)


def test_a_higher_floor_lets_less_through_and_no_floor_costs_accuracy():
    effects = [each for each in FOUND.floors if each.strength == 1]
    for earlier, later in pairwise(effects):
        assert earlier.effective_strength > later.effective_strength
        assert earlier.served_kl > later.served_kl > 0
    assert {each.measured_cost for each in FOUND.floors} == {0}


def test_the_rank_correlation_sees_a_penalty_that_follows_the_margin():
    for power, expected in ((3, 1), (-1, -1)):
        found = diagnose(Signals(LOGITS, PENALTY * MARGINS[:, None] ** power), Y)
        assert found.contrast.spearman == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "logits", [[[0.0, 0]], [[0.0, -math.inf]] * 3, [[0.0, 0], [1, -math.inf], [1e9, 0], [2, 1]]]
)
@pytest.mark.parametrize("push", [0.0, 1.0])
def test_degenerate_victims_give_strict_json(logits, push):
    logits = torch.tensor(logits)
    signals = Signals(logits, torch.tensor([0, push]).expand_as(logits))
    document = json.loads(json.dumps(diagnose(signals, logits.argmax(dim=1)).to_json(), allow_nan=False))
    assert document["contrast"]["spearman"] is None
    if not push:
        assert document["regimes"]["transition"] is None
        assert set(document["curve"]["flipped"]) == {0}


def test_labels_must_match_the_rows():
    for signals, y in ((Signals(LOGITS, PENALTY), Y[:5]), (Signals(LOGITS[:0], PENALTY[:0]), Y[:0])):
        with pytest.raises(InputError, match="a label each"):
            diagnose(signals, y)
