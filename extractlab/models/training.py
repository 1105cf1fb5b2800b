"""One training loop for victims, proxies and students."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from extractlab.errors import RunError
from extractlab.seeds import generator


@dataclass(frozen=True)
class Recipe:
    """The ADS-C paper's optimiser: SGD with Nesterov momentum and weight decay, under cosine annealing."""

    epochs: int
    learning_rate: float = 0.05
    batch_size: int = 128
    momentum: float = 0.9
    weight_decay: float = 1e-4

    @classmethod
    def for_rows(cls, rows: int) -> "Recipe":
        """Enough epochs for a small network to converge on `rows` rows, whether they are few or many."""
        min_steps, min_epochs = 1000, 20
        return cls(epochs=max(min_epochs, math.ceil(min_steps / math.ceil(rows / cls.batch_size))))


@contextmanager
def one_thread() -> Iterator[None]:
    """For small networks. More threads gain nothing, stall on a busy machine, and change the rounding."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def train(network: nn.Module, x: Tensor, targets: Tensor, recipe: Recipe, seed: int) -> None:
    """Fit `network` in place and leave it in eval mode, as it is after the last step.

    `targets` are (n,) labels or (n, K) probabilities. Cross-entropy to probabilities differs from the KL
    divergence by a constant, so one loss serves both.
    """
    optimiser = torch.optim.SGD(
        network.parameters(),
        lr=recipe.learning_rate,
        momentum=recipe.momentum,
        nesterov=True,
        weight_decay=recipe.weight_decay,
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, recipe.epochs)
    shuffle = generator(seed, "batches")
    if targets.is_floating_point():
        targets = targets.to(next(network.parameters()).dtype)
    # Batches of nearly equal size: a last one of a few rows would undo each epoch with a noisy step.
    batches = math.ceil(len(x) / recipe.batch_size)
    network.train()
    with torch.enable_grad():
        for _ in range(recipe.epochs):
            for rows in torch.randperm(len(x), generator=shuffle).to(x.device).tensor_split(batches):
                optimiser.zero_grad()
                cross_entropy(network(x[rows]), targets[rows]).backward()
                optimiser.step()
            schedule.step()
    network.eval()
    check_finite(network)


def check_finite(network: nn.Module) -> None:
    """A diverged student would score at chance, and read as a defense that works."""
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise RunError("Training diverged. Look for extreme outliers in the data.")
