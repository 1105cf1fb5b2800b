"""A network's own file: what it documents, and that files in the older layouts give the same network."""

import json
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import save_file

from extractlab.errors import InputError
from extractlab.models.architectures.blueprint import Blueprint, NetworkFamily
from extractlab.models.architectures.mlp import mlp
from extractlab.models.loading import load_victim
from extractlab.models.storage.networks import load_network, read_network_file, save_network
from extractlab.rows.pictures import Image, Pictures

IMAGE = Image(3, 8, 8, "HWC")
X = torch.randint(256, (6, IMAGE.size), generator=torch.Generator().manual_seed(0)).double()
FORMAT_1 = {"producer": "extractlab", "format_version": "1"}


def assert_both_hold(network, old, new):
    for path in (old, new):
        again = load_network(path)
        assert repr(again) == repr(network)  # which enters a victim's fingerprint, as the weights' order does
        assert list(again.state_dict()) == list(network.state_dict())
        assert torch.equal(again(X), network(X))
    first, second = load_victim(old), load_victim(new)
    assert (first.fingerprint, first.summary) == (second.fingerprint, second.summary)


@pytest.mark.parametrize("slope", [0.0, 0.1])
def test_a_plain_mlp_keeps_its_documented_keys(tmp_path, slope):
    network = mlp((192, 4, 3), slope=slope, dtype=torch.float64)
    documented = FORMAT_1 | {"architecture": "mlp", "widths": "[192, 4, 3]", "slope": repr(slope)}
    save_file(network.state_dict(), old := tmp_path / "old.safetensors", documented)
    save_network(network, new := tmp_path / "new.safetensors")
    tensors, metadata = read_network_file(new)
    assert tensors.keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}
    assert metadata.items() >= documented.items()
    assert_both_hold(network, old, new)


@pytest.mark.parametrize(
    ("name", "family", "precision"),
    [
        ("mlp-wide", NetworkFamily.MLP, "float64"),
        ("cnn", NetworkFamily.CNN, "float32"),
        ("resnet8", NetworkFamily.RESNET, "float64"),
        ("resnet18", NetworkFamily.RESNET, "float32"),
    ],
)
def test_a_network_that_was_stored_by_its_blueprint_still_opens(tmp_path, name, family, precision):
    blueprint = Blueprint(name, Pictures(IMAGE))
    assert blueprint.family is family
    network = blueprint.build(X, 3, 0, getattr(torch, precision)).eval()
    metadata = {"blueprint": name, "image": json.dumps(asdict(IMAGE)), "input_dim": "192", "classes": "3"}
    old, new = tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    save_file(network.state_dict(), old, FORMAT_1 | metadata | {"precision": precision})
    save_network(network, new, blueprint.stored_name)
    assert_both_hold(network, old, new)


@pytest.mark.parametrize("layers", ["{", '{"name": "Embedding"}', '{"name": "Sequential"}'])
def test_layers_that_are_unlisted_or_do_not_fit_the_weights_are_refused(tmp_path, layers):
    save_network(mlp((4, 3)), path := tmp_path / "network.safetensors")
    tensors, metadata = read_network_file(path)
    save_file(tensors, damaged := tmp_path / "damaged.safetensors", metadata | {"layers": layers})
    for load in (load_network, load_victim):
        with pytest.raises(InputError, match="damaged or not extractlab's"):
            load(damaged)
