from functools import partial

import pytest
import torch

from extractlab.models.architectures.mlp import mlp
from extractlab.models.training import Nesterov, cosine

X = torch.randn(20, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (partial(Nesterov, momentum=0, weight_decay=0), torch.optim.SGD),
        (
            partial(Nesterov, momentum=0.9, weight_decay=0.01),
            partial(torch.optim.SGD, momentum=0.9, weight_decay=0.01, nesterov=True),
        ),
    ],
)
def test_the_steps_are_those_of_pytorchs_optimiser_and_schedule(ours, theirs):
    network, reference = (mlp((4, 5, 3), seed=0, dtype=torch.float64) for _ in range(2))
    optimiser, theirs = ours(network.parameters()), theirs(reference.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 10)
    for step in range(10):
        optimiser.step(network(X).square().mean(), 0.1 * cosine(step, 10))
        theirs.zero_grad()
        reference(X).square().mean().backward()
        theirs.step()
        schedule.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), rtol=0, atol=1e-12)
    assert all(parameter.grad is None for parameter in network.parameters())
