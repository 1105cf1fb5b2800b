"""Victims that the attack should copy."""

import pytest
import torch

from extractlab import extract
from extractlab.evaluation.alignment import align
from extractlab.models.architectures.synthetic import balanced

TINY = (8, 6, 3)


@pytest.mark.parametrize(
    ("widths", "slope", "seed"),
    [
        (TINY, 0, 0),
        (TINY, 0.1, 2),
        ((8, 6, 2), 0, 3),
        ((8, 4), 0, 6),
        ((5, 12, 8, 3), 0, 7),
        ((12, 8, 8, 4), 0, 4),
        ((12, 8, 8, 4), 0.2, 5),
    ],
    ids=str,
)
def test_the_weights_and_the_architecture_are_recovered(serve, widths, slope, seed):
    victim = balanced(widths, seed, slope=slope)
    api = serve(victim)
    result = extract(api, widths[0], seed=seed)
    assert result.status == "exact", result.reason
    assert result.queries == api.rows == sum(stage.queries for stage in result.stages)
    assert (*result.widths, result.model[-1].out_features) == widths[1:]
    assert result.slope == pytest.approx(slope, abs=1e-9)
    assert [type(module) for module in result.model] == [type(module) for module in victim]
    assert (
        result.agreement == api.agreement(result.model) == api.agreement(result.model, 5 * api.fresh()) == 1
    )
    for layer in align(result.model, victim, api.fresh()):
        assert (layer.found, layer.wrong_signs) == (layer.neurons, 0)
        assert layer.row_error < 1e-11


def test_a_label_that_never_occurs_keeps_its_column(serve):
    victim = balanced((8, 6, 4), 0)
    victim[-1].bias[1] = -1e6
    api = serve(victim)
    result = extract(api, 8)
    assert (result.status, result.model[-1].out_features, api.agreement(result.model)) == ("exact", 4, 1)


def test_a_float32_victim_is_copied_closely_but_not_called_exact(serve):
    api = serve(balanced(TINY, 0).float())
    result = extract(api, 8)
    assert result.status == "approximate"
    assert api.agreement(result.model) >= 0.999


def test_example_rows_make_up_for_badly_scaled_features(serve):
    victim, scale = balanced(TINY, 0), torch.logspace(-2, 3, 8, dtype=torch.float64)
    victim[0].bias -= 5 * victim[0].weight.sum(1)
    victim[0].weight /= scale
    api = serve(victim)
    x = (5 + api.fresh()) * scale
    result = extract(api, 8, inputs=x[:200].numpy())
    assert (result.status, api.agreement(result.model, x[200:])) == ("exact", 1)


def test_a_wide_input_is_searched_only_in_the_subspace_that_matters(serve):
    narrow, wide = serve(balanced(TINY, 0)), serve(balanced((128, 6, 3), 0))
    extract(narrow, 8)
    result = extract(wide, 128)
    assert (result.status, result.widths, wide.agreement(result.model)) == ("exact", (6,), 1)
    walking = {stage.name: stage.queries for stage in result.stages}["dual points"]
    # Normals in all 128 dimensions would cost many times the whole of the narrow extraction.
    assert walking < 2 * narrow.rows


@pytest.mark.parametrize("low", [-2.0, [-2.0, -1.0, -3.0, -1.5, -2.0, -2.0, -1.0, -4.0]], ids=["one", "each"])
def test_no_query_leaves_the_bounds(serve, low):
    api = serve(balanced(TINY, 0))
    result = extract(api, 8, bounds=(low, 2.0))
    assert (api.low >= low).all()
    assert (api.high <= 2).all()
    x = torch.tensor(low) + (2 - torch.tensor(low)) * torch.special.ndtr(api.fresh())
    assert api.agreement(result.model, x) >= 0.9999


def test_the_seed_alone_decides_the_copy(serve):
    api = serve(balanced(TINY, 0))
    first, other = extract(api, 8, seed=1), extract(api, 8, seed=2)
    again = extract(api, 8, seed=1)
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    assert first.queries == again.queries != other.queries
