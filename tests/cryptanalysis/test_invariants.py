"""Properties of the parts that everything else rests on."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from extractlab.attacks.cryptanalysis.arrays import Draws, unit
from extractlab.attacks.cryptanalysis.boundary.bisection import cross
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.reconstruction.network import SubspaceNetwork
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.attacks.cryptanalysis.signs.orientation import SignRecovery
from extractlab.attacks.cryptanalysis.signs.patches import Patches
from extractlab.attacks.cryptanalysis.signs.search import SignProblem, _SignState, anneal

seeds = st.integers(0, 2**32)
slopes = st.sampled_from([0.0, 0.1])


@given(
    seeds, st.lists(st.floats(-10, 10) | st.just(1e4), max_size=8), st.floats(1e-4, 5), st.floats(1e-12, 1e-5)
)
def test_cross_finds_each_boundary_in_range_and_invents_none(seed, distances, width, tolerance):
    offset, draws, calls = torch.tensor(distances, dtype=torch.float64), Draws(seed), []
    direction, ones = draws.normal(len(offset), 3), torch.ones_like(offset)
    direction[:, 0] = 1
    base = -offset[:, None] * direction

    def label(points):
        calls.append(len(points))
        return torch.where(points[:, 0] > 0, 7, 2)

    found = cross(
        label,
        base,
        direction,
        2 * ones.long(),
        width=width * ones,
        tolerance=tolerance * ones,
        max_offset=100 * ones,
    )
    near = offset < 100
    assert ((found.offset - offset)[near].abs() <= tolerance).all()
    assert (found.beyond[near] == 7).all()
    assert found.offset[~near].isnan().all()
    assert len(calls) <= math.log2(100 / width) + math.log2(100 / tolerance) + 3


@given(seeds, slopes, st.lists(st.integers(0, 4), min_size=1, max_size=12))
def test_rank_one_updates_give_the_energy_as_it_is_defined(seed, slope, flips):
    draws, eye = Draws(seed), torch.eye(4, dtype=torch.float64)
    vectors, above, signs = unit(draws.normal(7, 6, 4)), draws.normal(7, 5).sign(), draws.normal(5).sign()
    rows, normal = vectors[:, :-1], vectors[:, -1, :, None]
    base = slope**2 * rows.mT @ rows + 1e-3 * eye
    state = _SignState(SignProblem(vectors, base, above, torch.full((7,), 4), 1 - slope**2), signs)
    for row in flips:
        predicted = state.energy() + float(state.single_changes()[row])
        state.flip(row)
        signs[row] *= -1
        active = rows * torch.where(above * signs > 0, 1.0, vectors.new_tensor(slope))[:, :, None]
        covariance = active.mT @ active + 1e-3 * eye
        lengths = (normal * torch.linalg.solve(covariance, normal)).sum((1, 2))
        energy = float((4 * lengths.log() + covariance.logdet()).mean())
        assert (predicted, state.energy()) == pytest.approx((energy, energy), abs=1e-7)


def test_an_earlier_sign_that_no_patch_could_contradict_is_searched_for_again():
    """The first neuron is off at every patch. Turned round it would be on at all, and explain as much."""
    draws, count, true = Draws(0), 60, torch.tensor([-1.0, 1, 1, 1, 1], dtype=torch.float64)
    weights, values, axes = (
        draws.normal(5, 6),
        draws.normal(count, 5),
        torch.eye(6).double().repeat(count, 1, 1),
    )
    values[:, 0], values[:, 1] = 1, values[:, 1].abs()
    normals = unit((draws.normal(count, 5) * (values * true > 0)) @ weights)
    patches = Patches(axes, normals, torch.full((count,), 6), torch.full_like(values[:, 0], 1e-9), values)

    def run(problem, replicas):
        return [anneal(problem, each) for each in replicas]

    recovery = SignRecovery(patches, weights, values[0] > 0, 0.0, run, 1, (0,), CryptanalysisSettings())
    assert recovery.judged(true.abs()).explained == 1
    assert recovery.plain(true.abs()).signs.equal(true)


@given(seeds, slopes, st.lists(st.tuples(st.integers(1, 5), st.integers(0, 2)), max_size=3))
def test_the_exported_model_is_the_same_function_of_the_victims_inputs(seed, slope, hidden):
    draws, widths = Draws(seed), [4, *map(sum, hidden), 3]
    layers = tuple(draws.normal(widths[i + 1], widths[i] + 1) for i in range(len(widths) - 1))
    network = SubspaceNetwork(layers, tuple(persistent for _, persistent in hidden), slope)
    frame = Frame.around(6, (3 + draws.normal(20, 6)) * 10 ** draws.normal(6), None)
    basis, points = torch.linalg.qr(draws.normal(6, 4)).Q, draws.normal(100, 6)
    model = network.export(frame, basis, draws.normal(2000, 4))
    torch.testing.assert_close(model(frame.inputs(points)), network.logits(points @ basis), rtol=0, atol=1e-8)
