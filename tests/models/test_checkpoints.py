import argparse
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from safetensors.torch import save_file
from torch import nn

from extractlab.errors import InputError
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.architectures.mlp import mlp
from extractlab.models.architectures.resnets import CifarResNet
from extractlab.models.files import MAX_MODEL_BYTES
from extractlab.models.loading import load_victim, read_object
from extractlab.models.options import ModelOptions
from extractlab.models.preprocessing import ExampleRows
from extractlab.models.storage.networks import save_network
from extractlab.rows.pictures import Image, Pictures
from extractlab.seeds import seeded

SHARED = Path(__file__).parents[3] / "shared/data"
SOURCE = torch.Generator().manual_seed(0)
X = torch.randn(20, 5, generator=SOURCE, dtype=torch.float64)
PIXELS = torch.randint(256, (6, 8, 8, 3), generator=SOURCE, dtype=torch.uint8)
PICTURES = ExampleRows(PIXELS.flatten(1), "pictures", Pictures(Image(3, 8, 8, "HWC"), True, shape=(8, 8, 3)))
NETWORK = mlp((5, 4, 3), dtype=torch.float64)
FACTORY = """
import torch
from owner_parts import squash

class Net(torch.nn.Module):
    def __init__(self, num_classes=10):
        super(Net, self).__init__()
        self.a, self.b = torch.nn.Linear(5, 4), torch.nn.Linear(4, num_classes)

    def forward(self, x):
        return self.b(squash(self.a(x)))
"""


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(state, sample=None, **options):
        torch.save(state, tmp_path / "model.pt")
        return load_victim(tmp_path / "model.pt", ModelOptions(**options), sample)

    return saved_and_loaded


def prefixed(prefix, network=NETWORK):
    return {prefix + key: value for key, value in network.state_dict().items()}


def with_statistics(network, x):
    """As after training: no batch norm is the identity."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 2)
            nn.init.normal_(layer.bias)
    network.train()(x)
    return network.eval()


@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict", "anything"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model."])
def test_a_training_checkpoint_loads_without_pickle(load, key, prefix):
    optimiser = torch.optim.Adam(NETWORK.parameters())
    NETWORK(X).sum().backward()
    optimiser.param_groups[0]["lr"] = 0
    optimiser.step()
    extras = {"epoch": 3, "best": np.float64(0.9), "losses": np.ones(3), "loss": torch.tensor(0.1)}
    extras |= {"optimizer": optimiser.state_dict(), "args": argparse.Namespace(out=Path("runs"))}
    victim = load({key: prefixed(prefix), **extras})
    assert torch.equal(victim.logits(X), NETWORK(X))
    assert victim.fingerprint == load(NETWORK.state_dict()).fingerprint
    assert "ReLU was assumed" in victim.notes[0]


def test_a_choice_among_weights_is_stated_or_refused(load):
    other = mlp((5, 4, 3), seed=1).state_dict()
    victim = load({"ema": other, "model": prefixed("")})
    assert torch.equal(victim.logits(X), NETWORK(X))
    assert "not 'ema'" in victim.notes[0]
    with pytest.raises(InputError, match="several sets of weights"):
        load({"teacher": other, "student": prefixed("")})


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("tanh", nn.Tanh()),
        ("GELU", nn.GELU()),
        ("leaky_relu", nn.LeakyReLU()),
        ("leaky-relu:0.2", nn.LeakyReLU(0.2)),
    ],
)
def test_the_activation_can_be_given(load, name, activation):
    victim = load(NETWORK.state_dict(), activation=name)
    assert torch.equal(victim.logits(X), NETWORK[2](activation(NETWORK[0](X))))
    assert victim.is_mlp == isinstance(activation, nn.LeakyReLU)
    assert victim.fingerprint != load(NETWORK.state_dict()).fingerprint


@pytest.mark.parametrize("order", ["LBRDLBRDL", "LRBLRBL", "BLRDLRL", "LRLBRL", "LRDLRDLB", "LDBRLRL"])
@pytest.mark.parametrize("named", [False, True])
def test_batch_norm_and_dropout_are_placed_where_they_ran(tmp_path, order, named):
    make = {"L": lambda: nn.Linear(5, 5), "B": lambda: nn.BatchNorm1d(5), "R": nn.ReLU, "D": nn.Dropout}
    with seeded(0, "test"):
        network = with_statistics(nn.Sequential(*(make[kind]() for kind in order)).double(), X)
    state = {}
    for key, value in network.state_dict().items():
        at, part = key.split(".")
        name = {"L": "fc", "B": "bn"}[order[int(at)]] + str(order[: int(at) + 1].count("L"))
        state[f"{name if named else at}.{part}"] = value
    save_file(state, tmp_path / "model.safetensors")
    if named and order[0] == "B":
        with pytest.raises(InputError, match="does not show where bn0 runs"):
            load_victim(tmp_path / "model.safetensors")
        return
    victim = load_victim(tmp_path / "model.safetensors")
    torch.testing.assert_close(victim.logits(X), network(X))
    assert victim.is_mlp


@pytest.mark.parametrize(
    "shape", [{}, {"projects": True}, {"projects": True, "width": 4, "blocks": [2, 1, 1, 1]}]
)
def test_a_cifar_resnet_is_recognised(load, shape):
    x = PIXELS.permute(0, 3, 1, 2) / 255
    network = with_statistics(CifarResNet(8, 4, **shape), x)
    victim = load({"state_dict": prefixed("module.net.", network)}, PICTURES)
    torch.testing.assert_close(victim.logits(PICTURES.x).float(), network(x))


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published ResNet-56 and the CIFAR-10 sample")
def test_the_published_resnet_reads_pictures_in_any_form():
    with np.load(SHARED / "cifar10-sample.npz") as file:
        x, y = torch.from_numpy(file["x_test"][:40]), torch.from_numpy(file["y_test"][:40])
    options = ModelOptions(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    for rows, layout in ((x, "HWC"), (x.permute(0, 3, 1, 2), "CHW"), (x.double() / 255, "HWC")):
        sample = ExampleRows(
            rows.flatten(1), "CIFAR-10", Pictures(Image(3, 32, 32, layout), True, shape=tuple(rows.shape[1:]))
        )
        victim = load_victim(SHARED / "resnet56-4bfd9763.th", options, sample)
        assert (victim.logits(sample.x).argmax(dim=1) == y).sum() >= 35


def test_a_torchvision_model_gets_its_classes_from_its_weights(load):
    from torchvision.models import shufflenet_v2_x0_5

    network = shufflenet_v2_x0_5(num_classes=7).eval()
    victim = load(network.state_dict(), PICTURES, arch="shufflenet_v2_x0_5")
    torch.testing.assert_close(victim.logits(PICTURES.x).float(), network(PIXELS.permute(0, 3, 1, 2) / 255))
    for arch, cause in ((None, "--arch"), ("squeezenet1_1", "do not fit"), ("fcn_resnet50", "no classifier")):
        with pytest.raises(InputError, match=cause):
            load(network.state_dict(), PICTURES, arch=arch)


def test_a_factory_in_the_working_folder_travels_with_its_code(ray_cluster, load, tmp_path, monkeypatch):
    (tmp_path / "owner.py").write_text(FACTORY)
    (tmp_path / "owner_parts.py").write_text("def squash(x):\n    return x.sin()\n")
    monkeypatch.chdir(tmp_path)
    state = {key.replace("0.", "a.").replace("2.", "b."): value for key, value in prefixed("model.").items()}
    victim = load(state, arch="owner:Net")
    assert torch.equal(victim.logits(X), NETWORK[2](NETWORK[0](X).sin()))
    assert not victim.is_mlp
    with pytest.raises(InputError, match=r"do not fit .* missing, such as a.weight"):
        load(NETWORK.state_dict(), arch="owner:Net")
    with pytest.raises(InputError, match="no attribute 'Other'"):
        load(state, arch="owner:Other")
    fresh = load(state, arch="owner:Net")
    logits, digest = ray.get(ray.remote(lambda sent, x: (sent.logits(x), sent.fingerprint)).remote(fresh, X))
    assert torch.equal(logits, victim.logits(X))
    assert digest == victim.fingerprint


def test_a_network_from_a_sweep_takes_raw_pictures_in_either_layout(tmp_path):
    blueprint, x = Blueprint("cnn", Pictures(Image(3, 8, 8))), PIXELS.permute(0, 3, 1, 2).flatten(1)
    network = blueprint.build(x, 3, seed=0).eval()
    save_network(network, tmp_path / "teacher.safetensors", blueprint.stored_name)
    victim = load_victim(tmp_path / "teacher.safetensors", sample=PICTURES)
    assert torch.equal(victim.logits(PICTURES.x), network(x).double())
    assert victim.precision == "float32"


def test_a_whole_module_needs_trust(load):
    with pytest.raises(InputError, match="--trust-pickle"):
        load({"model": NETWORK})
    assert torch.equal(load({"model": NETWORK}, trust_pickle=True).logits(X), NETWORK(X))


def test_a_state_dict_in_memory_is_copied():
    state = mlp((5, 4, 3), dtype=torch.float64).state_dict()
    victim = read_object(state, ModelOptions()).fit(ModelOptions(), None)
    state["0.weight"].zero_()
    assert torch.equal(victim.logits(X), NETWORK(X))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_cut_anywhere_is_called_damaged(tmp_path, zipped):
    buffer = io.BytesIO()
    torch.save(NETWORK.state_dict(), buffer, _use_new_zipfile_serialization=zipped)
    for length in range(1, buffer.tell(), 37):
        (tmp_path / "model.pth").write_bytes(buffer.getvalue()[:length])
        with pytest.raises(InputError, match="damaged"):
            load_victim(tmp_path / "model.pth")


def test_declared_sizes_are_checked_first(load, tmp_path):
    with zipfile.ZipFile(tmp_path / "large.pt", "w") as archive:
        archive.writestr("large/data.pkl", b"")
        archive.getinfo("large/data.pkl").file_size = MAX_MODEL_BYTES + 1
    with pytest.raises(InputError, match="the limit is 16 GiB"):
        load_victim(tmp_path / "large.pt")
    with pytest.raises(InputError, match="the limit is 16 GiB"):
        load({"weight": torch.ones(1).expand(10**6, 10**6)})
