from functools import partial

import pytest
import torch

from extractlab.models.architectures.mlp import mlp
from extractlab.models.descent import Adam, Nesterov, cosine, minimise

X = torch.randn(20, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (partial(Nesterov, momentum=0, weight_decay=0), torch.optim.SGD),
        (
            partial(Nesterov, momentum=0.9, weight_decay=0.01),
            partial(torch.optim.SGD, momentum=0.9, weight_decay=0.01, nesterov=True),
        ),
        (Adam, torch.optim.Adam),
    ],
)
def test_the_steps_are_those_of_pytorchs_optimiser_and_schedule(ours, theirs):
    network, reference = (mlp((4, 5, 3), seed=0, dtype=torch.float64) for _ in range(2))
    # A parameter may lie in memory in another order than its gradient.
    network[0].weight.data = network[0].weight.data.T.contiguous().T
    network[2].weight.register_hook(lambda gradient: gradient.T.contiguous().T)
    optimiser, theirs = ours(network.parameters()), theirs(reference.parameters(), 0.1)
    minimise(lambda x: network(x).square().mean(), optimiser, [[X]] * 10, lambda step: 0.1 * cosine(step, 10))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 10)
    for _ in range(10):
        theirs.zero_grad()
        reference(X).square().mean().backward()
        theirs.step()
        schedule.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), rtol=0, atol=1e-12)
    assert all(parameter.grad is None for parameter in network.parameters())
