import hashlib
import struct
from dataclasses import replace
from functools import partial

import pytest
import torch
from ray import cloudpickle

from extractlab.defenses.defender import DefendedApi, Defender, imitate
from extractlab.defenses.defense import Defense
from extractlab.defenses.hashing import input_keys
from extractlab.defenses.penalty import calibrate
from extractlab.models import inference
from extractlab.models.inference import outputs
from extractlab.models.mlp import mlp

X = 3 * torch.randn(200, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
VICTIM, PROXY = (mlp((4, 8, 3), seed=seed, dtype=torch.float64) for seed in (0, 1))
DEFENDER = Defender(
    partial(outputs, VICTIM), calibrate(PROXY, X, outputs(VICTIM, X), 1e-3).penalty, b"hidden"
)


def assert_same(first, second):
    assert torch.equal(first.keys, second.keys)
    for name in ("logits", "penalty", "surrogate"):
        assert torch.allclose(getattr(first, name), getattr(second, name))


def test_a_key_is_a_standard_hash_so_every_process_and_machine_gets_the_same():
    key = hashlib.blake2b(b"hidden").digest()
    digest = hashlib.blake2b(struct.pack("<3f", 0, 7, 255), key=key, digest_size=8).digest()
    row = torch.tensor([[0, 7, 255]])
    for dtype in (torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.float64):
        assert input_keys(row.to(dtype), b"hidden").item() == int.from_bytes(digest, "little", signed=True)


def test_a_key_depends_on_the_values_and_the_secret_alone():
    keys = input_keys(X, b"a")
    assert len(keys.unique()) == len(X)
    for same in (X.float(), X.T.contiguous().T):
        assert torch.equal(input_keys(same, b"a"), keys)
    assert torch.equal(input_keys(X[7:8], b"a"), keys[7:8])
    assert (
        input_keys(torch.tensor([[-0.0], [0.0], [-1e-300]], dtype=torch.float64), b"a").unique().numel() == 1
    )
    assert (input_keys(X, b"b" * 100) != keys).all()


def test_a_nudge_redraws_the_mask_unless_input_rounding_removes_it():
    def changed(defense):
        x = X.mul(10).round()
        before, after = (defense.enforced(DEFENDER.signals(each, defense).keys) for each in (x, x + 1e-3))
        return (before != after).double().mean()

    assert changed(Defense("ads-c", 3, enforcement=0.5)) == pytest.approx(0.5, abs=0.15)
    assert changed(Defense("ads-c", 3, enforcement=0.5, input_step=1)) == 0


def test_signals_do_not_depend_on_batching(monkeypatch):
    whole = DEFENDER.signals(X)
    monkeypatch.setattr(inference, "CHUNK_VALUES", 4 * 7)
    assert_same(DEFENDER.signals(X), whole)
    assert DEFENDER.remembering(X).serve(X[:0], Defense("noise", 1)).probabilities.shape == (0, 3)


def test_the_clones_run_only_for_a_defense_that_needs_them():
    served = replace(DEFENDER, penalty=replace(DEFENDER.penalty, plus=None, minus=None)).serve(
        X, Defense("noise", 0)
    )
    assert torch.allclose(served.probabilities, VICTIM(X).softmax(dim=1))


def test_remembered_rows_are_not_computed_again_in_any_order_or_company():
    computed = []

    def logits(x):
        computed.append(len(x))
        return VICTIM(x)

    defender = replace(DEFENDER, logits=logits).remembering(X[:50], X[40:120])
    computed.clear()
    shuffled = X[torch.randperm(len(X), generator=torch.Generator().manual_seed(1))]
    assert_same(defender.signals(shuffled), DEFENDER.signals(shuffled))
    defender.signals(X[:120].flip(0))
    assert computed == [80]
    defender.signals(X[:5] + 1e-12)  # the same keys, but other rows
    assert computed == [80, 5]


def test_a_defender_can_be_sent_to_a_worker_and_does_not_print_its_secret():
    sent = cloudpickle.loads(cloudpickle.dumps(DEFENDER.remembering(X[:9])))
    assert_same(sent.signals(X), DEFENDER.signals(X))
    assert "hidden" not in repr(sent)


def test_changed_labels_are_counted_against_the_victim_on_the_unrounded_input():
    api = DefendedApi(DEFENDER.remembering(X), Defense(input_step=4))
    served = torch.cat([api(half.numpy()) for half in X.chunk(2)])
    assert torch.allclose(served, VICTIM((X / 4).round() * 4).softmax(dim=1))
    assert api.labels_changed == (served.argmax(dim=1) != VICTIM(X).argmax(dim=1)).sum() > 0


@pytest.mark.parametrize(
    "defense", [Defense("ads-c", 3), Defense("mad", 1), Defense("top-k", 2, input_step=1)]
)
def test_an_imitation_with_the_owners_networks_would_be_the_defense(defense):
    owner = replace(DEFENDER, penalty=calibrate(PROXY, X, outputs(VICTIM, X)).penalty)
    assert torch.allclose(imitate(defense, VICTIM, PROXY, X), owner.serve(X, defense).probabilities)
