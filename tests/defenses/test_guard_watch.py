"""What the audit says that the guard costs an attacker and an honest client, held against the buckets."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from extractlab.defenses.composition import margins
from extractlab.defenses.guard.buckets import BANDS, Buckets, GuardReading, GuardSignal
from extractlab.defenses.guard.detectors import Guard
from extractlab.defenses.guard.watch import GuardTally, false_alarms

# How many bands hold each row of an attack.
DEPTHS = st.lists(st.integers(1, len(BANDS)), min_size=13, max_size=80)


def tally_of(depths):
    return GuardTally(tuple(sum(depth > band for depth in depths) for band in range(len(BANDS))))


def passes(depths, rows):
    """Whether a new key gets them answered within one request of that many rows, which is its best way."""
    return not Buckets().after(GuardReading(rows, dict(enumerate(depths)))).tripped


@given(DEPTHS)
def test_the_padding_is_the_least_that_the_buckets_let_through(depths):
    padded = tally_of(depths).padded(len(depths))
    assert passes(depths, padded + 1)
    assert padded == len(depths) or not passes(depths, padded - 1)


@given(DEPTHS)
def test_fewer_keys_would_not_do(depths):
    keys, depths = tally_of(depths).keys(len(depths)) - 1, sorted(depths)
    assert not keys or not all(passes(part, len(part)) for part in (depths[key::keys] for key in range(keys)))


def test_a_false_alarm_of_one_classs_client_is_counted_and_a_repeated_row_is_none():
    x = torch.arange(300.0)[:, None]
    logits = torch.tensor([[5.0, 0.0]]).repeat(300, 1)
    logits[::15] = torch.tensor([0.0, 0.005])  # 20 rows in the widest band, too sparse to trip a mixed client
    answers = margins(logits), logits.argmax(dim=1)
    assert false_alarms(Guard(unit=1.0), x, *answers) == {GuardSignal.BOUNDARY: 1}
    assert not false_alarms(Guard(unit=1.0), x % 15, *answers)
