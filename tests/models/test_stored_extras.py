"""Checkpoints that hold more than the network."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

from extractlab.errors import InputError
from extractlab.models.architectures.mlp import mlp
from extractlab.models.loading import load_victim
from extractlab.models.options import ModelOptions

X = torch.randn(20, 5, generator=torch.Generator().manual_seed(0))
PLAIN, AVERAGE = (mlp((5, 4, 4, 4, 3), seed=seed) for seed in (0, 1))
FACTORY = """
import torch
from extractlab.models.architectures.mlp import mlp

def plain():
    return mlp((5, 4, 4, 4, 3))

def with_copies():
    network = plain()
    for key, value in network.state_dict().items():
        network.register_buffer("ema_" + key.replace(".", "_"), value.clone())
    return network
"""


def renamed(network, pattern, separator="."):
    return {
        pattern.format(key.replace(".", separator)): value.clone()
        for key, value in network.state_dict().items()
    }


def assert_reads(path, network, **options):
    victim = load_victim(path, ModelOptions(**options))
    torch.testing.assert_close(victim.logits(X).float(), network(X).detach())
    return " ".join(victim.notes)


@pytest.mark.parametrize(
    ("plain", "average", "separator", "name"),
    [
        ("{}", "ema_{}", "_", "ema"),  # MMDetection
        ("{}", "{}_ema", ".", "ema"),
        ("{}", "ema.module.{}", ".", "ema"),
        ("{}", "swa_model.{}", ".", "swa"),
        ("module.{}", "module.ema_{}", "_", "ema"),
        ("model.{}", "ema_model_{}", "_", "ema"),
        ("model.{}", "model_ema.{}", "", "model_ema"),  # latent diffusion
        ("net.{}", "shadow.{}", ".", "shadow"),
    ],
)
def test_a_running_average_is_found_however_its_keys_are_written(plain, average, separator, name, tmp_path):
    state = renamed(PLAIN, plain) | renamed(AVERAGE, average, separator)
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "nested.pt")
    torch.save(state, tmp_path / "flat.pt")
    save_file(state, tmp_path / "flat.safetensors")
    for path in tmp_path.iterdir():
        assert f"{name}'. Name others with --weights" in assert_reads(path, PLAIN)
        assert_reads(path, AVERAGE, weights=name)


def test_several_averages_and_their_counters_are_left_out(tmp_path):
    state = renamed(PLAIN, "{}") | renamed(AVERAGE, "ema.{}") | renamed(AVERAGE, "swa.module.{}")
    counters = {key: torch.ones(()) for key in ("ema.decay", "swa.n_averaged", "0.total_ops", "total_params")}
    torch.save(state | counters, tmp_path / "model.pt")
    assert "not 'ema' or 'swa'" in assert_reads(tmp_path / "model.pt", PLAIN)


def test_a_factory_may_build_the_copies_or_not(tmp_path):
    torch.save(renamed(PLAIN, "{}") | renamed(AVERAGE, "ema_{}", "_"), tmp_path / "model.pt")
    (tmp_path / "averaged_nets.py").write_text(FACTORY)
    for name in ("plain", "with_copies"):
        victim = load_victim(tmp_path / "model.pt", ModelOptions(arch=f"{tmp_path}/averaged_nets.py:{name}"))
        torch.testing.assert_close(victim.logits(X).float(), PLAIN(X).detach())


def test_a_layer_that_is_only_named_like_an_average_stays(tmp_path):
    state = {key.replace("2.", "ema."): value for key, value in PLAIN.state_dict().items()}
    torch.save(state, tmp_path / "model.pt")
    assert "--weights" not in assert_reads(tmp_path / "model.pt", PLAIN)


def test_one_of_two_networks_in_a_state_dict_can_be_chosen_as_the_refusal_says(tmp_path):
    torch.save(
        {"state_dict": renamed(PLAIN, "student.{}") | renamed(AVERAGE, "teacher.{}")}, tmp_path / "model.pt"
    )
    with pytest.raises(InputError, match="give --weights one of: 'student', 'teacher'"):
        load_victim(tmp_path / "model.pt")
    assert_reads(tmp_path / "model.pt", AVERAGE, weights="teacher")


def test_a_pruned_network_gets_its_masks(tmp_path):
    network = copy.deepcopy(PLAIN)
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            prune.l1_unstructured(layer, "weight", 0.3)
    torch.save(network.state_dict(), tmp_path / "model.pt")
    assert_reads(tmp_path / "model.pt", network)
