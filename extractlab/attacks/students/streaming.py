"""A student for any number of labels, in bounded memory and a bounded number of steps."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from extractlab.models.blueprint import Blueprint
from extractlab.models.optimisers import Adam, cosine
from extractlab.models.training import check_finite
from extractlab.seeds import derive_seed, generator
from extractlab.targets.oracle import Oracle

ROUND_VALUES = 2**23  # input values held at a time: 64 MiB
FEWEST_STEPS, MOST_STEPS, LABELS_PER_STEP = 500, 8000, 10
BATCH = 256
RATE = 1e-2


def distil_stream(
    oracle: Oracle, draw: Callable[[int], Tensor], labels: int, classes: int, seed: int
) -> nn.Module:
    """A student trained on the oracle's labels for `labels` rows from `draw`, which maps n to (n, d).

    The rows come in rounds, which share the steps. Batches grow where that is needed to use every row.
    """
    seed = derive_seed(seed, "student")
    rounds = min(labels, math.ceil(labels * draw(0).shape[1] / ROUND_VALUES))
    sizes = [labels // rounds + (index < labels % rounds) for index in range(rounds)]
    steps = math.ceil(min(MOST_STEPS, FEWEST_STEPS + labels // LABELS_PER_STEP) / rounds)
    x = draw(sizes[0])
    student, shuffle = Blueprint().build(x, classes, seed), generator(seed, "batches")
    optimiser = Adam(student.parameters())
    for index, size in enumerate(sizes):
        x = draw(size) if index else x
        y, batches = oracle.labels(x), min(steps, math.ceil(size / BATCH))
        for step in range(steps):
            if step % batches == 0:
                epoch = torch.randperm(size, generator=shuffle).to(x.device).tensor_split(batches)
            rows = epoch[step % batches]
            rate = RATE * cosine(index * steps + step, rounds * steps)
            with torch.enable_grad():
                optimiser.step(cross_entropy(student(x[rows]), y[rows]), rate)
    check_finite(student)
    return student.eval()
