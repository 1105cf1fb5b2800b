import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from extractlab.defenses.penalty import calibrate
from extractlab.models.mlp import mlp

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
