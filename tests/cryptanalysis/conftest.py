import numpy as np
import pytest
import torch

from extractlab.models.victim import Victim


class Api:
    """A network's labels, with its own record of what it was sent."""

    def __init__(self, network):
        self.victim = Victim(network, "victim")
        self.rows, self.low, self.high = 0, np.inf, -np.inf

    def __call__(self, x):
        assert x.dtype == np.float64
        assert np.isfinite(x).all()
        self.rows += len(x)
        self.low, self.high = np.minimum(self.low, x.min(0)), np.maximum(self.high, x.max(0))
        return self.victim.label(x)

    def fresh(self):
        shape = (50_000, self.victim.input_dim)
        return torch.randn(shape, generator=torch.Generator().manual_seed(99), dtype=torch.float64)

    def agreement(self, model, x=None):
        x = self.fresh() if x is None else x
        return float((model(x).argmax(1) == self.victim.logits(x).argmax(1)).double().mean())


@pytest.fixture(scope="session")
def serve():
    return Api
