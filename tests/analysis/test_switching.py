import pytest
import torch

from extractlab.analysis.switching import LayerSwitching, PlainAttack, Switching, measure_switching
from extractlab.models.architectures.mlp import mlp
from extractlab.models.victim import Victim


def test_switching_is_counted_on_the_boundary_and_not_on_random_inputs():
    """The boundary is x = 0. The first two neurons switch on 31% of random inputs, but never there."""
    network = mlp((2, 4, 2), dtype=torch.float64).requires_grad_(False)
    network[0].weight[:] = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]])
    network[0].bias[:] = torch.tensor([0.5, -0.5, 0, 100])
    network[2].weight[:] = torch.tensor([[0.0, 0, 0, 0], [1, 0, 0, 0]])
    network[2].bias[:] = torch.tensor([0, -0.5])
    switching = measure_switching(Victim(network, "by hand"), None, 0, 6000)
    (layer,) = switching.layers
    assert layer.probabilities == (0, 0, pytest.approx(0.5, abs=0.03), 0)
    assert (layer.points, layer.persistent, layer.dead) == (6000, 2, 1)
    assert switching.bound == pytest.approx(1 - 3 * 3 / 6000)
    assert switching.plain_attack == PlainAttack(2000, 2000 * 2 * 40, True)


def test_a_dead_neuron_raises_the_estimate_only_if_it_passes_a_signal():
    layers = (LayerSwitching(3000, (0, 2970, 1500)),)
    assert Switching(layers, 5, leaky=False).plain_attack == PlainAttack(100, 20_000, False)
    assert Switching(layers, 5, leaky=True).plain_attack == PlainAttack(1000, 200_000, True)


def test_nothing_is_claimed_without_a_boundary_or_a_hidden_layer():
    constant = mlp((2, 3, 2)).requires_grad_(False)
    constant[2].bias[0] = 1e6
    assert measure_switching(Victim(constant, "constant"), None, 0, 100) is None
    assert measure_switching(Victim(mlp((2, 2)), "linear"), None, 0, 100) is None
