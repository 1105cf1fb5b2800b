import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from extractlab.data.public.catalog import load_named
from extractlab.errors import InputError
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.architectures.mlp import mlp
from extractlab.models.architectures.resnets import CifarResNet, adapted_resnet
from extractlab.models.inference import outputs
from extractlab.models.storage.networks import load_network, save_network
from extractlab.models.training import Recipe, train
from extractlab.models.victim import Victim
from extractlab.rows.pictures import Image, Pictures, Pixels, augment

PUBLISHED = Path(__file__).parents[3] / "shared" / "data"


def pictures(image, rows=6):
    return torch.randint(256, (rows, image.size), generator=torch.Generator().manual_seed(0)).byte()


@pytest.mark.parametrize(
    ("architecture", "image", "dtype"),
    [
        ("mlp-wide", Image(1, 4, 4), torch.float64),
        ("cnn", Image(1, 1, 7), torch.float64),
        ("cnn-wide", Image(4, 37, 9, "HWC"), torch.float32),
        ("resnet8", Image(2, 9, 7), torch.float32),
        ("resnet18", Image(1, 8, 8), torch.float32),
    ],
)
def test_a_network_trains_on_bytes_and_comes_back_from_its_file(tmp_path, architecture, image, dtype):
    x, blueprint = (
        pictures(image),
        Blueprint(architecture, Pictures(image), Recipe(1, crop_padding=1, flip=True)),
    )
    network = blueprint.fit(x, torch.arange(6) % 3, 3, seed=0, dtype=dtype)
    save_network(network, tmp_path / "network.safetensors", blueprint.stored_name)
    victim = Victim(load_network(tmp_path / "network.safetensors"), "victim")
    assert torch.equal(victim.logits(x), network(x.double()).double())
    assert (victim.input_dim, victim.classes, victim.is_mlp) == (image.size, 3, False)
    assert victim.logits(x[:0]).shape == (0, 3)


def test_a_stored_network_that_is_newer_damaged_or_absent_is_refused(tmp_path):
    save_network(Blueprint().build(torch.eye(3), 2, 0), path := tmp_path / "n.safetensors")
    with safe_open(path, framework="pt") as file:
        save_file(load_file(path), tmp_path / "newer", file.metadata() | {"format_version": "3"})
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    for name, message in {"newer": "Upgrade", "cut": "damaged", "absent": "no network"}.items():
        with pytest.raises(InputError, match=message):
            load_network(tmp_path / name)


def test_a_column_far_from_zero_keeps_its_digits_in_a_float32_network():
    x = 1.7e9 + torch.arange(50.0, dtype=torch.float64)[:, None]
    logits = Victim(Blueprint().build(x, 3, seed=4), "teacher").logits(x)
    assert len(logits.unique(dim=0)) == 50


def test_the_cnn_learns_digits_and_reports_progress():
    rows, test = load_named("digits")
    seen = []
    blueprint = Blueprint("cnn", rows.inputs, Recipe(3))
    network = blueprint.fit(rows.x, rows.y, 10, 0, progress=lambda *step: seen.append(step))
    assert (outputs(network, test.x).argmax(dim=1) == test.y).double().mean() > 0.85
    assert [step[:2] for step in seen] == [(1, 3), (2, 3), (3, 3)]
    assert seen[-1][2] < seen[0][2]


def test_both_layouts_give_the_same_normalised_picture():
    planes, mixed = Image(3, 4, 5), Image(3, 4, 5, "HWC")
    x = pictures(planes)
    interleaved = x.reshape(6, 3, 4, 5).permute(0, 2, 3, 1).flatten(1)
    normalised = Pixels.like(x, planes, torch.float64)(x)
    assert torch.allclose(normalised, Pixels.like(interleaved, mixed, torch.float64)(interleaved))
    assert normalised.mean(dim=(0, 2, 3)).abs().max() < 1e-12


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_augmentation_draws_every_crop_and_mirror_and_nothing_else(layout):
    image = Image(2, 4, 5, layout)
    x = pictures(image, 1)
    padded = nn.functional.pad(image.unflatten(x), [1] * 4)
    crops = torch.cat([padded[..., top : top + 4, left : left + 5] for top in range(3) for left in range(3)])
    expected = image.flatten(torch.cat([crops, crops.flip(3)]))
    drawn = augment(x.repeat(400, 1), image, 1, True, torch.Generator().manual_seed(0))
    assert torch.equal(drawn.unique(dim=0), expected.unique(dim=0))


def test_training_shows_the_network_augmented_rows():
    image, seen = Image(1, 1, 2), []
    network = mlp((2, 2))
    network.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].tolist()))
    train(network, torch.tensor([[1.0, 2.0]] * 30), torch.zeros(30).long(), Recipe(1, flip=True), 0, image)
    assert set(map(tuple, seen)) == {(1, 2), (2, 1)}


@pytest.mark.parametrize(
    ("epochs", "warmup", "expected"),
    [(2, 0, [1, 0.5]), (6, 4, [0.25, 0.5, 0.75, 1, 1, 0.5]), (1, 5, [1]), (3, 5, [0.5, 1, 1])],
)
def test_the_rate_rises_linearly_and_falls_as_a_cosine(epochs, warmup, expected):
    rates = list(map(Recipe(epochs, 1.0, warmup_epochs=warmup).rate, range(epochs)))
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Blueprint("resnet21", Pictures(Image(1, 8, 8))), "no architecture"),
        (lambda: Blueprint("cnn"), "needs images"),
        (lambda: Blueprint(recipe=Recipe(1, flip=True)), "Only images"),
        (lambda: Blueprint(weights=Path("w")), "Only resnet50-pretrained"),
        (lambda: Blueprint("cnn", Pictures(Image(1, 8, 8))).build(torch.eye(9), 2, 0), "each row has 9"),
        (lambda: Recipe(0), "epochs must be"),
        (lambda: Recipe(1, learning_rate=math.nan), "learning_rate must be"),
        (lambda: Image(0, 8, 8), "1 or more"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize(("depth", "parameters"), [(20, 269_722), (56, 853_018), (110, 1_727_962)])
def test_cifar_resnets_have_their_known_sizes(depth, parameters):
    assert sum(each.numel() for each in CifarResNet(depth).parameters()) == parameters


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published ResNet-20 and the CIFAR-10 sample")
def test_the_published_resnet20_fits_and_classifies():
    saved = torch.load(PUBLISHED / "resnet20-12fca82f.th", map_location="cpu", weights_only=True)
    body = CifarResNet(20)
    body.load_state_dict({key.removeprefix("module."): value for key, value in saved["state_dict"].items()})
    mean, std = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    victim = Victim(nn.Sequential(Pixels(Image(3, 32, 32, "HWC"), mean, std), body).eval(), "ResNet-20")
    with np.load(PUBLISHED / "cifar10-sample.npz") as sample:
        assert (victim.label(sample["x_test"][:100].reshape(100, -1)) == sample["y_test"][:100]).mean() > 0.85


def test_the_adapted_resnet_keeps_pretrained_weights_under_a_new_stem_and_head(tmp_path):
    from torchvision.models import resnet18

    torch.save(state := resnet18().state_dict(), tmp_path / "weights.pth")
    network = adapted_resnet("resnet18", 200, pretrained=True, weights=tmp_path / "weights.pth")
    assert all(
        torch.equal(value, state[key]) for key, value in network.state_dict().items() if "fc" not in key
    )
    assert network.maxpool(network.conv1(torch.zeros(1, 3, 64, 64))).shape == (1, 64, 64, 64)
    assert network.fc.out_features == 200


def test_pretrained_weights_that_cannot_be_had_say_what_to_do(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", unreachable)
    torch.save({"other": torch.zeros(1)}, tmp_path / "other.pth")
    (tmp_path / "junk.pth").write_text("junk")
    image = Image(3, 8, 8)
    with pytest.raises(InputError, match=r"could not be fetched: no route.*use resnet50"):
        Blueprint("resnet50-pretrained", Pictures(image)).build(pictures(image), 2, 0)
    for name, message in {"other.pth": "does not hold", "junk.pth": "damaged", "none": "no file"}.items():
        with pytest.raises(InputError, match=message):
            adapted_resnet("resnet18", 2, pretrained=True, weights=tmp_path / name)
