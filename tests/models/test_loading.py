import pickle
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from extractlab.errors import InputError
from extractlab.models.architectures.mlp import mlp
from extractlab.models.loading import load_victim
from extractlab.models.storage.networks import load_network, save_network

X = torch.randn(20, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def saved(state, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    return path


def renamed(network, names):
    layers = zip(names, network[::2], strict=True)
    return {f"{name}.{part}": value for name, layer in layers for part, value in layer.state_dict().items()}


@given(hidden=st.lists(st.sampled_from([3, 5]), max_size=7), suffix=st.sampled_from([".pt", ".safetensors"]))
def test_any_sequential_mlp_loads_as_the_same_function(tmp_path_factory, hidden, suffix):
    network = mlp((5, *hidden, 3), dtype=torch.float64)
    victim = load_victim(saved(network.state_dict(), tmp_path_factory.mktemp("m") / f"model{suffix}"))
    assert victim.widths == (5, *hidden, 3)
    assert torch.equal(victim.logits(X), network(X))


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("names", [("stem", "hidden.0", "hidden.1", "head"), ("fc8", "fc9", "fc10", "fc11")])
def test_named_layers_run_in_the_right_order(tmp_path, names, suffix):
    network = mlp((5, 4, 4, 4, 3), dtype=torch.float64)
    victim = load_victim(saved(renamed(network, names), tmp_path / f"model{suffix}"))
    assert torch.equal(victim.logits(X), network(X))


def test_an_order_that_the_file_leaves_open_is_not_guessed(tmp_path):
    state = renamed(mlp((5, 4, 4, 4, 3)), ("first", "second", "third", "last"))
    with pytest.raises(InputError, match="no clear chain"):
        load_victim(saved(state, tmp_path / "model.safetensors"))


@pytest.mark.parametrize(
    ("stored", "used"),
    [
        (torch.float64, "float64"),
        (torch.float32, "float32"),
        (torch.half, "float32"),
        (torch.bfloat16, "float32"),
    ],
)
def test_a_victim_runs_in_its_own_precision(tmp_path, stored, used):
    network, dtype = mlp((5, 4, 3)).to(stored), getattr(torch, used)
    victim = load_victim(saved(network.state_dict(), tmp_path / "model.pt"))
    assert victim.precision == used
    assert torch.equal(victim.logits(X), network.to(dtype)(X.to(dtype)).double())


def test_a_single_logit_is_two_classes(tmp_path):
    victim = load_victim(saved({"weight": torch.eye(5)[:1]}, tmp_path / "model.pt"))
    assert victim.label(X.numpy()).tolist() == (X[:, 0] > 0).long().tolist()


def test_a_saved_copy_keeps_its_slope(tmp_path):
    network, path = mlp((5, 4, 3), slope=0.1, dtype=torch.float64), tmp_path / "model.safetensors"
    save_network(network, path)
    assert torch.equal(load_network(path)(X), network(X))
    assert torch.equal(load_victim(path).logits(X), network(X))
    assert load_victim(path).notes == ()


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (
            nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4)).state_dict(),
            "not a plain MLP: it holds 1.weight",
        ),
        (nn.Conv2d(1, 2, 3).state_dict(), "not a plain MLP"),
        (nn.Sequential(nn.Linear(5, 4), nn.Linear(7, 3)).state_dict(), "no clear chain"),
        ({"weight": torch.ones(2, 5), "bias": torch.ones(3)}, "bias has shape"),
        ({"weight": torch.full((2, 5), torch.nan)}, "NaN"),
        (OrderedDict(), "it is empty"),
        ([torch.ones(2, 5)], "not a plain state dict"),
        (nn.Linear(5, 3), "does not unpickle"),
    ],
)
def test_what_is_not_a_plain_mlp_is_refused_with_the_cause(tmp_path, state, cause):
    with pytest.raises(InputError, match=cause):
        load_victim(saved(state, tmp_path / "model.pt"))


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_truncated_file_is_called_damaged(tmp_path, suffix):
    path = saved(mlp((5, 4, 3)).state_dict(), tmp_path / f"model{suffix}")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="damaged"):
        load_victim(path)


def test_code_in_a_checkpoint_does_not_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "model.pt").write_bytes(pickle.dumps(Touches()))
    with pytest.raises(InputError):
        load_victim(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()
