import hashlib
import struct
from dataclasses import replace
from functools import partial

import pytest
import torch
from ray import cloudpickle

from extractlab.defenses.hashing import input_keys, uniforms
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import calibrate
from extractlab.defenses.pipeline import ALL_SIGNALS, Pipeline, imitate
from extractlab.defenses.registry import make_defense
from extractlab.defenses.signals import Served
from extractlab.models import inference
from extractlab.models.architectures.mlp import mlp
from extractlab.models.inference import outputs

X = 3 * torch.randn(200, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
VICTIM, PROXY = (mlp((4, 8, 3), seed=seed, dtype=torch.float64) for seed in (0, 1))
PIPELINE = Pipeline(
    partial(outputs, VICTIM), UNDEFENDED, calibrate(PROXY, X, outputs(VICTIM, X), 1e-3).penalty, b"hidden"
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
        before, after = (
            defense.enforced(PIPELINE.behind(defense).signals(each).keys) for each in (x, x + 1e-3)
        )
        return (before != after).double().mean()

    assert changed(make_defense("ads-c", 3, enforcement=0.5)) == pytest.approx(0.5, abs=0.15)
    assert changed(make_defense("ads-c", 3, enforcement=0.5, input_step=1)) == 0


def test_signals_do_not_depend_on_batching(monkeypatch):
    whole = PIPELINE.signals(X, ALL_SIGNALS)
    monkeypatch.setattr(inference, "CHUNK_VALUES", 4 * 7)
    assert_same(PIPELINE.signals(X, ALL_SIGNALS), whole)
    assert PIPELINE.caching(X).behind(make_defense("noise", 1)).serve(X[:0]).probabilities.shape == (0, 3)


def test_the_clones_run_only_for_a_defense_that_needs_them():
    served = (
        replace(PIPELINE, penalty=replace(PIPELINE.penalty, plus=None, minus=None))
        .behind(make_defense("noise", 0))
        .serve(X)
    )
    assert torch.allclose(served.probabilities, VICTIM(X).softmax(dim=1))


def test_cached_rows_are_not_computed_again_in_any_order_or_company():
    computed = []

    def logits(x):
        computed.append(len(x))
        return VICTIM(x)

    pipeline = replace(PIPELINE, logits=logits).caching(X[:50], X[40:120])
    computed.clear()
    shuffled = X[torch.randperm(len(X), generator=torch.Generator().manual_seed(1))]
    assert_same(pipeline.signals(shuffled, ALL_SIGNALS), PIPELINE.signals(shuffled, ALL_SIGNALS))
    pipeline.signals(X[:120].flip(0), ALL_SIGNALS)
    assert computed == [80]
    pipeline.signals(X[:5] + 1e-12, ALL_SIGNALS)  # the same keys, but other rows
    assert computed == [80, 5]


def test_a_pipeline_can_be_sent_to_a_worker_and_does_not_print_its_secret():
    sent = cloudpickle.loads(cloudpickle.dumps(PIPELINE.caching(X[:9])))
    assert_same(sent.signals(X, ALL_SIGNALS), PIPELINE.signals(X, ALL_SIGNALS))
    assert "hidden" not in repr(sent)


@pytest.mark.parametrize(
    "defense", [make_defense("ads-c", 3), make_defense("mad", 1), make_defense("top-k", 2, input_step=1)]
)
def test_an_imitation_with_the_owners_networks_would_be_the_defense(defense):
    owner = replace(PIPELINE, penalty=calibrate(PROXY, X, outputs(VICTIM, X)).penalty)
    assert torch.allclose(imitate(defense, VICTIM, PROXY, X), owner.behind(defense).serve(X).probabilities)


def test_a_defense_that_needs_client_keys_answers_two_clients_differently_and_one_alike():
    class Personal(Defense):
        name = title = "personal"
        needs = frozenset({"client_keys"})

        def serve(self, signals):
            return Served.from_weights(uniforms(signals.require("client_keys"), "personal", 3))

    def answers(client, x, secret=b"hidden"):
        return replace(PIPELINE, defense=Personal(), client=client, secret=secret).serve(x).probabilities

    assert torch.equal(answers(b"ann", X), answers(b"ann", X.flip(0)).flip(0))
    assert (answers(b"ann", X) != answers(b"bob", X)).all()
    assert (answers(b"ann", X) != answers(b"ann", X, b"another secret")).all()
