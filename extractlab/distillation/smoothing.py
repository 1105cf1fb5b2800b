"""Averages the answers to noisy copies of each row, which redraws whatever a defense keys on the input."""

import math

import torch
from torch import Tensor

from extractlab.distillation.means import Lesson, Means, normalised
from extractlab.distillation.sharpening import choose_power, sharpened
from extractlab.models.mlp import feature_scales
from extractlab.oracle import Oracle
from extractlab.seeds import generator

MOST_ASKS = 16  # for each row, which also bounds the cost where there is no budget
# A new row teaches more than a second answer, so a tight budget gives copies only this share.
LEAST_COPY_SHARE = 0.125
# The noise, in deviations of each feature, grows while few served labels change, and shrinks otherwise.
SMALLEST_NOISE, FIRST_NOISE, LARGEST_NOISE = 0.02, 0.05, 0.5
TOLERATED_CHANGES = 0.02
NOISE_STEP = 1.25
BATCH_ROWS = 256
_SCALE_ROWS = 2000


def smoothing(oracle: Oracle, means: Means) -> Lesson:
    """Asks for each row once, and spends the rest of the budget on copies, of the most doubtful rows first.

    Answers are sharpened before they are averaged. Otherwise one confident wrong answer would outweigh
    any number of the near ties that ADS-C serves.
    """
    budget = MOST_ASKS * len(means.rows)
    if oracle.remaining is not None:
        budget = min(budget, oracle.remaining)
    rows = means.choose(math.ceil((1 - LEAST_COPY_SHARE) * budget))
    served = normalised(oracle.probabilities(rows))
    power = choose_power(served)
    votes, labels = sharpened(served, power), served.argmax(dim=1)
    source = generator(means.seed, "copies")
    copier, noise = _Copier(rows, source), FIRST_NOISE
    for spent in range(len(rows), budget, len(rows)):
        doubtful = votes.amax(dim=1).argsort(stable=True)[: budget - spent]
        for batch in doubtful[torch.randperm(len(doubtful), generator=source)].split(BATCH_ROWS):
            answers = normalised(oracle.probabilities(copier(rows[batch], noise)))
            votes[batch] += sharpened(answers, power)
            calm = (answers.argmax(dim=1) != labels[batch]).double().mean() <= TOLERATED_CHANGES
            noise = (
                min(LARGEST_NOISE, noise * NOISE_STEP) if calm else max(SMALLEST_NOISE, noise / NOISE_STEP)
            )
    average = normalised(votes)
    return Lesson.of_served(rows, sharpened(average, choose_power(average)))


class _Copier:
    """Adds Gaussian noise, and keeps to what an API would take: each feature's range, and whole pixels."""

    def __init__(self, rows: Tensor, source: torch.Generator) -> None:
        self._scales = feature_scales(rows[:: 1 + len(rows) // _SCALE_ROWS].double())
        self._low, self._high = (bound.double() for bound in rows.aminmax(dim=0))
        self._source = source

    def __call__(self, x: Tensor, noise: float) -> Tensor:
        change = noise * self._scales * torch.randn(x.shape, generator=self._source).to(x.device)
        copies = (x + change).clamp(self._low, self._high)
        return copies if x.is_floating_point() else copies.round()
