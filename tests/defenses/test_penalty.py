import copy
import json
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from extractlab import InputError
from extractlab.defenses.penalty import EPSILON_GRID, calibrate
from extractlab.models import inference
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.architectures.mlp import mlp

SOURCE = torch.Generator().manual_seed(0)
HOLDOUT, VICTIM_LOGITS = (torch.randn(30, width, generator=SOURCE, dtype=torch.float64) for width in (4, 3))


@pytest.mark.parametrize("label", range(3))
def test_the_penalty_is_how_much_learning_a_label_raises_the_holdout_loss(label):
    proxy, row, rate = mlp((4, 8, 3), dtype=torch.float64), HOLDOUT[:1] * 0.5, 1e-7
    taught = copy.deepcopy(proxy)
    cross_entropy(taught(row), torch.tensor([label])).backward()
    torch.optim.SGD(taught.parameters(), lr=rate).step()
    before, after = (
        cross_entropy(each(HOLDOUT), VICTIM_LOGITS.softmax(1)).item() for each in (proxy, taught)
    )
    penalty = calibrate(proxy, HOLDOUT, VICTIM_LOGITS).penalty
    assert penalty(row)[0, label].item() == pytest.approx((after - before) / rate, rel=1e-4)


def test_a_float32_proxy_gets_a_larger_step():
    double = calibrate(mlp((4, 8, 3), dtype=torch.float64), HOLDOUT, VICTIM_LOGITS)
    single = calibrate(mlp((4, 8, 3)), HOLDOUT.float(), VICTIM_LOGITS)
    assert double.relative_error < 1e-8 < single.relative_error < 1e-2
    assert double.penalty.epsilon < single.penalty.epsilon


def test_batch_norm_statistics_are_neither_updated_nor_perturbed():
    proxy = nn.Sequential(nn.BatchNorm1d(4), mlp((4, 3))).double().train()
    penalty = calibrate(proxy, HOLDOUT, VICTIM_LOGITS).penalty
    assert torch.allclose(penalty(HOLDOUT[:1]), penalty(HOLDOUT)[:1])
    for network in (proxy, penalty.plus, penalty.minus):
        assert not network[0].running_mean.any()


def test_the_gradient_is_that_of_the_mean_loss_however_the_holdout_is_batched(monkeypatch):
    proxy, holdout = mlp((4, 8, 3), dtype=torch.float64), (HOLDOUT * 2).abs().to(torch.uint8)
    seen = []
    proxy.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    monkeypatch.setattr(inference, "CHUNK_VALUES", 4 * 7)
    calibration = calibrate(proxy, holdout, VICTIM_LOGITS, epsilon=0.02)
    assert max(seen) == 7
    cross_entropy(proxy(holdout.double()), VICTIM_LOGITS.softmax(1)).backward()
    norm = torch.cat([each.grad.flatten() for each in proxy.parameters()]).norm()
    assert calibration.gradient_norm == pytest.approx(norm.item())
    for start, moved in zip(proxy.parameters(), calibration.penalty.plus.parameters(), strict=True):
        assert torch.allclose(moved, start + 0.02 * start.grad)


def test_the_curve_is_bad_at_both_ends_and_its_best_step_is_chosen():
    document = calibrate(mlp((4, 8, 3)), 5 * HOLDOUT, VICTIM_LOGITS).to_json()
    curve = json.loads(json.dumps(document, allow_nan=False))["curve"]
    assert [fit["epsilon"] for fit in curve] == list(EPSILON_GRID)
    assert document["relative_error"] == min(fit["relative_error"] for fit in curve) < 1e-3
    assert min(curve[0]["relative_error"], curve[-1]["relative_error"]) > 0.01
    for fit in curve:  # the law of cosines
        ratio = fit["magnitude_ratio"]
        assert fit["relative_error"] ** 2 == pytest.approx(1 + ratio**2 - 2 * ratio * fit["cosine"], abs=1e-9)


def test_the_surrogate_is_the_proxy():
    proxy = mlp((4, 8, 3), dtype=torch.float64)
    surrogate = calibrate(proxy, HOLDOUT, VICTIM_LOGITS).penalty.with_surrogate(HOLDOUT)[1]
    assert torch.allclose(surrogate, proxy(HOLDOUT).softmax(1))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((HOLDOUT, VICTIM_LOGITS, 0), "epsilon must"),
        ((HOLDOUT[:0], VICTIM_LOGITS[:0]), "no rows"),
        ((HOLDOUT, VICTIM_LOGITS[:, :2]), "classes"),
        ((HOLDOUT, VICTIM_LOGITS * math.nan), "not finite"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        calibrate(mlp((4, 8, 3)), *arguments)


@pytest.mark.parametrize(
    "proxy", [Blueprint().build(5 + HOLDOUT, 3, 0, torch.float64), mlp((4, 8, 3), dtype=torch.float64)]
)
def test_the_penalty_for_serving_differs_only_by_a_shift_of_each_row(proxy):
    rows = 5 + HOLDOUT
    penalty = calibrate(proxy, rows, VICTIM_LOGITS, 1e-4).penalty
    cheap, whole = penalty.up_to_a_shift(rows), penalty(rows)
    torch.testing.assert_close(cheap - cheap[:, :1], whole - whole[:, :1], rtol=0, atol=1e-9)
    assert torch.equal(rows, 5 + HOLDOUT)
