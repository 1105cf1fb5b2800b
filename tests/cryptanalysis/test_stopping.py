"""The stopping rules, the settings that they read, and the end reason that a later run is told."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from extractlab.attacks.cryptanalysis.boundary.precision import OraclePrecision
from extractlab.attacks.cryptanalysis.boundary.walk import SearchSpace
from extractlab.attacks.cryptanalysis.checkpoint import BEST_COPY_FILE, load_state, save_state
from extractlab.attacks.cryptanalysis.conclusion import SENTENCES
from extractlab.attacks.cryptanalysis.extraction import run_extraction
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.layers.geometry import Geometry
from extractlab.attacks.cryptanalysis.reconstruction.network import SubspaceNetwork
from extractlab.attacks.cryptanalysis.reconstruction.verification import AgreementCheck
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings, RoundSettings, StoppingSettings
from extractlab.attacks.cryptanalysis.state import CheckedNetwork, ExtractionState, RoundCounters
from extractlab.attacks.cryptanalysis.stopping import EarlyStop, EndReason, after_round
from extractlab.executor import InProcessExecutor
from extractlab.models.architectures.synthetic import balanced
from extractlab.targets.meter import metering
from extractlab.targets.oracle import Oracle

FRAME, VICTIM = Frame.around(8, None, None), balanced((8, 6, 3), 0)
FLOAT64, FLOAT32 = 1e-15, 3e-7
NO_FIRST_LAYER = EarlyStop(EndReason.INCOMPLETE_LAYER, layer=1)


def state_with(noise, **counters):
    space = SearchSpace(FRAME, OraclePrecision(noise), torch.eye(8, dtype=torch.float64))
    return replace(ExtractionState.initial(space, far=False), counters=RoundCounters(**counters))


@torch.no_grad()
def run(api, settings, max_queries=None, folder=None):
    with metering(folder) as meter:
        oracle = Oracle(api, max_queries, meter=meter)
        return run_extraction(oracle, FRAME, InProcessExecutor(), settings, folder, lambda _: None)


@pytest.mark.parametrize(
    ("noise", "counters", "stop"),
    [
        (FLOAT64, {"stalls": 3, "attempts": 3, "round": 47}, None),
        (FLOAT64, {"stalls": 4}, NO_FIRST_LAYER),
        (FLOAT64, {"attempts": 4}, NO_FIRST_LAYER),
        (FLOAT64, {"round": 48}, NO_FIRST_LAYER),
        (FLOAT32, {"attempts": 4}, None),
        (FLOAT32, {"stalls": 4}, EarlyStop(EndReason.LOW_PRECISION, noise=FLOAT32)),
    ],
)
def test_each_limit_ends_the_rounds_with_its_reason(noise, counters, stop):
    assert after_round(state_with(noise, **counters), Geometry(), CryptanalysisSettings()) == stop


@pytest.mark.parametrize(
    ("disagreements", "misses", "ends"), [(0, 3000, True), (1, 30, True), (1, 300, False), (5, 30, False)]
)
def test_a_copy_that_passes_inputs_on_ends_the_rounds_once_it_is_all_but_exact(disagreements, misses, ends):
    network = SubspaceNetwork((torch.ones(10, 9), torch.ones(4, 11), torch.ones(3, 5)), (8, 0), 0.0)
    best = CheckedNetwork(network, (), AgreementCheck(15_000, disagreements, 5000, 3000, misses))
    stop = after_round(replace(state_with(FLOAT64), best=best), Geometry(), CryptanalysisSettings())
    assert stop == (EarlyStop(EndReason.RARE_NEURONS) if ends else None)


def test_every_end_reason_has_a_sentence():
    assert SENTENCES.keys() == set(EndReason)


def test_the_settings_of_a_stage_govern_the_run(serve):
    settings = CryptanalysisSettings(
        tail_steps=40,
        stopping=StoppingSettings(max_rounds=1),
        rounds=RoundSettings(fewest_walkers=2, steps=1),
    )
    result = run(serve(VICTIM), settings, 200_000)
    assert result.reason.startswith("Geometry stopped in hidden layer 1;")
    assert {stage.name: stage.queries for stage in result.stages}["dual points"] < 3000


def store_sentence(path, sentence):
    """Rewrite a checkpoint as those without an `end_reason` are."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    notes = json.loads(metadata["notes"]) | {"obstacle": sentence}
    del notes["end_reason"]
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, metadata | {"notes": json.dumps(notes)})


@pytest.mark.parametrize(
    ("sentence", "reason"),
    [
        ("the oracle's answers near the boundary are noisy", EndReason.NOISY_BOUNDARY),
        (
            "the boundary is curved, so the victim is not a ReLU network of a size that can be read",
            EndReason.CURVED_BOUNDARY,
        ),
        ("the query budget ran out", None),
        (None, None),
    ],
)
def test_a_checkpoint_that_holds_a_sentence_is_read(tmp_path, sentence, reason):
    save_state(path := tmp_path / BEST_COPY_FILE, state_with(FLOAT64), ())
    store_sentence(path, sentence)
    assert load_state(path, FRAME).end_reason is reason


def test_a_later_run_without_queries_still_knows_that_the_boundary_is_curved(serve, tmp_path):
    api = serve(nn.Sequential(VICTIM[0], nn.Tanh(), VICTIM[2]))
    first, later = (run(api, CryptanalysisSettings(tail_steps=40), 50_000, tmp_path) for _ in range(2))
    assert (first.modelled, later.modelled, later.reason) == (False, False, first.reason)
    assert first.status != "exact"
    assert "curved" in first.reason


def test_a_noisy_oracle_ends_with_the_reason(serve):
    api, noise = serve(VICTIM), np.random.default_rng(0)
    result = run(lambda x: api(x + 0.01 * noise.normal(size=x.shape)), CryptanalysisSettings(tail_steps=40))
    assert result.status != "exact"
    assert "noisy" in result.reason
