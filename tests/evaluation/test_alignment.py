import math
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from extractlab.evaluation.alignment import align
from extractlab.models.architectures.mlp import mlp
from extractlab.models.architectures.synthetic import balanced

X = torch.randn(2000, 10, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
WIDTHS = (10, 8, 6, 3)
VICTIMS = {slope: balanced(WIDTHS, 0, slope=slope) for slope in (0.0, 0.1)}
VICTIM = VICTIMS[0.0]


def remixed(network, layer, units, scale=1.0):
    """A copy whose hidden `layer`, from 0, holds the given `units`, each scaled to the same effect."""
    copy = deepcopy(network).double()
    into, out = copy[2 * layer], copy[2 * layer + 2]
    scale = torch.as_tensor(scale, dtype=torch.float64).expand(len(units))
    into.weight.data, into.bias.data = into.weight[units] * scale[:, None], into.bias[units] * scale
    out.weight.data = out.weight[:, units] / scale.abs()
    return copy


def found(layers):
    return [layer.found for layer in layers]


@given(st.data(), st.sampled_from(list(VICTIMS)))
def test_order_and_scale_change_nothing_and_every_flip_is_counted(data, slope):
    copy, flips = VICTIMS[slope], []
    for layer, width in enumerate(WIDTHS[1:-1]):
        factors = st.floats(1e-4, 1e4) | st.floats(-1e4, -1e-4)
        scale = data.draw(st.lists(factors, min_size=width, max_size=width))
        copy = remixed(copy, layer, data.draw(st.permutations(range(width))), scale)
        flips.append(sum(factor < 0 for factor in scale))
    layers = align(copy, VICTIMS[slope], X)
    assert found(layers) == [8, 6]
    assert [layer.wrong_signs for layer in layers] == flips
    assert max(layer.row_error for layer in layers) < 1e-14


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("part", ["weight", "bias"])
def test_a_planted_error_is_reported_at_its_size(layer, part):
    copy = deepcopy(VICTIM)
    row = copy[2 * layer].weight[2]
    entry = row[row.abs().argmin()] if part == "weight" else copy[2 * layer].bias[2]
    entry += 1e-6 * row.norm()
    assert align(copy, VICTIM, X)[layer].row_error == pytest.approx(1e-6, rel=0.1)


def test_a_large_feature_does_not_hide_an_error_in_its_small_weights():
    scale, victim = torch.logspace(-3, 6, 10, dtype=torch.float64), deepcopy(VICTIM)
    victim[0].weight /= scale
    copy = deepcopy(victim)
    copy[0].weight[:, -1] *= 1.01
    assert align(copy, victim, X * scale)[0].row_error > 1e-3


def test_a_missing_neuron_is_missed_and_spoils_the_layer_above():
    first, second = align(remixed(VICTIM, 0, list(range(7))), VICTIM, X)
    assert (first.neurons, first.found, first.copy_neurons) == (8, 7, 7)
    assert second.found < 6


def test_a_duplicate_does_not_stand_in_for_a_missing_neuron():
    second = align(remixed(VICTIM, 1, [0, 0, 0, 1, 2, 3, 4]), VICTIM, X)[1]
    assert (second.found, second.copy_neurons) == (5, 7)


def test_a_parallel_neuron_that_switches_elsewhere_is_not_found():
    copy = deepcopy(VICTIM)
    copy[0].bias[0] += copy[0].weight[0].norm()
    assert align(copy, VICTIM, X)[0].found == 7


@pytest.mark.parametrize("widths", [(10, 3), (10, 8, 3), (10, 40, 40, 40, 3)])
def test_an_unrelated_network_of_any_depth_has_nothing_found(widths):
    layers = align(mlp(widths), VICTIM, X)
    assert [(layer.neurons, layer.found, layer.row_error) for layer in layers] == [(8, 0, None), (6, 0, None)]


def test_a_linear_victim_has_no_layers_and_a_broken_copy_no_neurons():
    assert align(VICTIM, nn.Sequential(nn.Linear(10, 3)), X) == ()
    for value in (0.0, math.nan):
        copy = deepcopy(VICTIM)
        copy[0].weight.fill_(value)
        assert found(align(copy, VICTIM, X)) == [0, 0]


def test_float32_weights_show_their_rounding():
    layers = align(VICTIM, deepcopy(VICTIM).float(), X)
    assert found(layers) == [8, 6]
    assert all(1e-9 < layer.row_error < 1e-6 for layer in layers)


def test_a_dead_neuron_is_counted_and_costs_the_layer_above_nothing():
    victim = deepcopy(VICTIM)
    victim[0].bias[7] = -100
    first, second = align(remixed(victim, 0, list(range(7))), victim, X)
    assert (first.dead, first.found, second.found) == (1, 7, 6)
    assert second.row_error < 1e-14


def test_persistent_units_are_judged_by_their_span():
    victim = balanced(WIDTHS, 0, persistent={1: 2})
    copy, mix = deepcopy(victim), torch.tensor([[1.0, 2.0], [-1.0, 1.0]], dtype=torch.float64)
    copy[0].weight[:2], copy[0].bias[:2] = mix @ victim[0].weight[:2], mix @ victim[0].bias[:2] + 1e3
    copy[2].weight[:, :2] = victim[2].weight[:, :2] @ mix.inverse()
    copy[2].bias -= 1e3 * copy[2].weight[:, :2].sum(1)
    first, second = align(copy, victim, X)
    assert (first.found, first.persistent, first.copy_persistent, second.found) == (6, 2, 2, 6)
    assert max(first.span_angle, second.row_error) < 1e-10
    assert second.span_angle is None

    assert align(remixed(copy, 0, list(range(1, 8))), victim, X)[0].span_angle == math.pi / 2
    copy[0].weight[:2] = victim[0].weight[:2]
    copy[0].weight[0] += math.tan(0.1) * victim[0].weight[5]
    assert align(copy, victim, X)[0].span_angle == pytest.approx(0.1, rel=0.1)
