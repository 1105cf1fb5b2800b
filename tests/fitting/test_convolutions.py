"""A granted architecture: reading it, changing a student's channels, and fitting it to labels."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from typer.testing import CliRunner

from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.fitting.student.answers import Logits
from extractlab.attacks.fitting.student.channels import (
    with_even_kernels,
    with_mirrored_channels,
    with_more_channels,
    without_spare_channels,
)
from extractlab.attacks.fitting.student.descent import Descent, descend
from extractlab.attacks.fitting.student.network import Activation, Network
from extractlab.cli import app
from extractlab.models.architectures.stages import ConvStage, Pooled, Shape, shape_of
from extractlab.models.loading import load_victim
from extractlab.models.storage.networks import save_network
from extractlab.rows.pictures import Image, Pixels
from extractlab.seeds import generator, seeded

IMAGE = Image(1, 6, 6)
SPACE = InputSpace.around(IMAGE.size, None, None, IMAGE)


def student(pooled, seed=0):
    stages = (ConvStage(3, (3, 3), padding=(1, 1), pooling=2, pooled=pooled), ConvStage(4, (2, 2)))
    return Network.random(SPACE, Shape(stages, ()), 3, Activation.RELU, generator(seed, "student"))


@pytest.mark.parametrize("pooled", Pooled)
def test_an_exported_student_is_the_same_function_and_grants_its_own_shape(pooled):
    network, x = student(pooled), SPACE.draw(50, generator(0, "x"))
    model = network.exported(SPACE)
    assert torch.allclose(model(SPACE.inputs(x)).float(), network(x), atol=1e-5)
    assert shape_of(model, model, IMAGE.size) == replace(network.shape, image=IMAGE, activation="relu")


def test_global_average_pooling_is_one_window():
    front = nn.Unflatten(1, (1, 6, 6)), nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*front, nn.Flatten(), nn.Linear(2, 3)).double()
    assert shape_of(model, model, 36).stages == (ConvStage(2, (3, 3), pooling=4, pooled=Pooled.MEAN),)


@settings(max_examples=10, deadline=None)
@given(st.sampled_from(Pooled), st.integers(0, 99), st.integers(3, 8), st.integers(4, 9))
def test_splitting_mirroring_and_pruning_channels_keep_the_function(pooled, seed, first, second):
    network, x = student(pooled, seed), SPACE.draw(200, source := generator(seed, "x"))
    wide = with_even_kernels(with_more_channels(network, (first, second), 0.0, source))
    wide = with_mirrored_channels(wide, (1, 2), x, source)
    slim = without_spare_channels(wide, x, 1e-3, (first, second))
    assert [each.channels for each in wide.shape.stages] == [first + 1, second + 2]
    assert slim.parameters <= network.parameters
    assert torch.allclose(wide(x), network(x), atol=1e-5)
    assert torch.allclose(slim(x), network(x), atol=5e-3)


def shares_on(network, x):
    return [(z > 0).float().mean(dim=(0, 2, 3)) for z in network.convolutions.trace(x, network.activate)[1]]


def test_channels_that_are_always_on_get_mirrors_with_a_bend_among_the_points():
    network, x = student(Pooled.MEAN), SPACE.draw(200, source := generator(0, "x"))
    network.chain[1][-1] += 30
    on = shares_on(with_mirrored_channels(network, (1, 2), x, source), x)[1]
    assert on.tolist() == pytest.approx([1, 1, 1, 1, 0.1, 0.1], abs=0.01)


@pytest.mark.parametrize("least_off", [0.0, 0.2])
def test_descent_at_no_rate_changes_only_the_constant_channels_that_it_forbids(least_off):
    network, x = student(Pooled.MEAN), SPACE.draw(200, source := generator(0, "x"))
    network.chain[0][-1, 0] = 30
    moved = descend(
        network, Logits(x, torch.zeros(200, 3)), Descent(2, 64, 0, 0, least_off=least_off), source
    )
    assert float(shares_on(moved, x)[0][0]) == pytest.approx(1 - least_off, abs=0.01)
    assert torch.allclose(moved(x), network(x), atol=1e-4) == (not least_off)


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_even_noise_is_as_strong_in_every_pixel_of_a_channel(layout):
    image, source = Image(2, 6, 6, layout), generator(0, "x")
    spreads = torch.rand(1, 2, 6, 6, generator=source) * torch.tensor([1.0, 50.0])[:, None, None]
    examples = image.flatten(spreads * torch.randn(2000, 2, 6, 6, generator=source))
    space = InputSpace.around(image.size, examples, None, image)
    found = image.unflatten(space.inputs(space.even_noise(4000, source))).std(dim=0)
    assert torch.allclose(found.float(), 2.1 * spreads[0].amax(dim=(1, 2), keepdim=True), rtol=0.15)


def test_extract_fits_a_granted_shape_to_labels_and_resumes(workdir):
    with seeded(0, "victim"):
        layers = nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(18, 4)
        pixels = Pixels(IMAGE, torch.zeros(1), torch.ones(1))
        network = nn.Sequential(pixels, *layers).double().requires_grad_(False)
    x = torch.randn(10_000, 36, generator=generator(0, "x"), dtype=torch.float64)
    network[-1].bias -= network(x).mean(dim=0)
    save_network(network, workdir / "model.safetensors")
    arguments = ["extract", "--model", "model.safetensors", "--out", "copy"]
    for budget in (1000, 3000):
        options = ["--grant-architecture", "--max-queries", str(budget)]
        assert CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False).exit_code == 0
    result = json.loads((workdir / "copy/result.json").read_text())
    assert (result["status"], result["reads"], result["queries"]) == ("approximate", "labels", 3000)
    assert {stage["name"] for stage in result["stages"]} == {"fitting", "verification"}
    copied = load_victim(workdir / "copy/model.safetensors").logits(x)
    assert (copied.argmax(dim=1) == network(x).argmax(dim=1)).double().mean() > 0.97
