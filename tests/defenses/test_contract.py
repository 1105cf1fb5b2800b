"""What every defense owes its clients."""

import math

import pytest
import torch

from extractlab import InputError
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import DEFENSES as REGISTERED
from extractlab.defenses.registry import make_defense, usual_defenses
from extractlab.defenses.signals import Signals

DEFENSES = (
    UNDEFENDED,
    make_defense(temperature=4),
    make_defense(gate=0.5),
    make_defense("ads", 3),
    make_defense("ads-c", 3),
    make_defense("ads-clipped", 3),
    make_defense("ads-c", 1e6, floor=0),
    make_defense("ads-c", 3, temperature=2, gate=0.5),
    make_defense("ads-c", 3, enforcement=0.5, min_strength=0.05, sacrifice=1),
    *usual_defenses(),
    make_defense("rounding", 0),
    make_defense("noise", 50),
    make_defense("reverse-sigmoid", 5, gamma=3),
    *(make_defense(name, epsilon) for name in ("mad", "modelguard-w") for epsilon in (0, 1e-5, 2)),
)
every_defense = pytest.mark.parametrize(
    "defense", DEFENSES, ids=lambda each: f"{each.name} {each.strength} {each.variant}".strip()
)


def awkward(classes):
    source = torch.Generator().manual_seed(classes)
    logits, penalty, proxy = 4 * torch.randn(3, 11, classes, generator=source, dtype=torch.float64)
    logits[0] = 0  # all tied, which rounds to nothing where there are many classes
    logits[1, -2:] = 30  # a tie at the top
    logits[2, :-1] = -math.inf
    logits[3, 0] = -math.inf
    logits[4] *= 1e150
    logits[5], logits[5, -1] = 0, 1e-300  # a lead that exp cannot see
    logits[6, -2:] = torch.tensor([30, 30.01])  # a gap under the floor
    logits[7] *= 20
    proxy[8] = logits[8]  # a surrogate with no gradient to turn
    return Signals(logits, penalty, proxy.softmax(dim=1), torch.arange(len(logits)))


def test_every_name_is_under_contract():
    assert {each.name for each in DEFENSES} == set(REGISTERED)


@every_defense
@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_answers_are_valid_independent_of_their_batch_and_keep_a_promised_label(defense, classes):
    signals = awkward(classes).only(defense.needs)
    served = defense(signals)
    q = served.probabilities
    assert q.shape == signals.logits.shape
    assert q.dtype == served.log_probabilities.dtype == torch.float64
    assert ((q >= 0) & (q <= 1)).all()
    assert torch.allclose(q.sum(dim=1), q.new_ones(1), rtol=0, atol=1e-12)
    assert torch.allclose(served.log_probabilities.exp(), q, rtol=0, atol=1e-12)
    if defense.keeps_label:
        assert torch.equal(q.argmax(dim=1), signals.logits.argmax(dim=1))
    alone = torch.cat([defense(signals[row : row + 1]).probabilities for row in range(len(signals))])
    assert torch.allclose(alone, q, rtol=0, atol=1e-10)
    assert torch.equal(alone.argmax(dim=1), q.argmax(dim=1))
    assert defense(signals[:0]).probabilities.shape == (0, classes)
    assert torch.equal(signals.logits, awkward(classes).logits)


@every_defense
def test_broken_logits_are_refused(defense):
    for value in (math.nan, math.inf):
        signals = awkward(3)
        signals.logits[9, 1] = value
        with pytest.raises(InputError, match="NaN or infinity"):
            defense(signals)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"name": "adsc"}, "no defense 'adsc'.*ads-c"),
        ({"strength": 1}, "strength of none"),
        ({"name": "ads", "strength": math.inf}, "finite"),
        ({"name": "ads", "strength": "3"}, "not '3'"),
        ({"name": "top-k"}, "whole number of classes"),
        ({"name": "rounding", "strength": 1.5}, "whole number of decimals"),
        ({"name": "mad", "strength": 3}, "from 0 to 2"),
        ({"name": "ads", "floor": 0.1}, "floor does not apply to ads, only to ads-c"),
        ({"name": "ads-c", "gate": 0.4, "enforcement": 90}, "gate must.*enforcement must"),
        ({"temperature": 0}, "above 0"),
        ({"input_step": math.nan}, "input_step"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        make_defense(**settings)


def test_a_missing_signal_is_named():
    with pytest.raises(InputError, match="no keys"):
        make_defense("noise", 0.2)(Signals(torch.zeros(1, 2)))


def test_the_variant_and_the_promise_follow_the_settings():
    assert make_defense("ads-c", 3).variant == ""
    assert (
        make_defense("ads-c", 3, temperature=4.0, enforcement=0.9).variant == "temperature=4 enforcement=0.9"
    )
    assert make_defense("ads-c", 3, temperature=4, gate=0.6).keeps_label
    for setting in ("enforcement", "min_strength", "sacrifice", "input_step"):
        assert not make_defense("ads-c", 3, **{setting: 0.5}).keeps_label
    assert {each.name for each in usual_defenses() if each.keeps_label} == {
        "coarse",
        "top-k",
        "mad",
        "modelguard-w",
    }
