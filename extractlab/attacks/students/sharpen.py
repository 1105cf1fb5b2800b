"""A student of the served vectors raised to a power, which undoes a defense that crowds the top class."""

from collections.abc import Iterator

import torch
from torch import Tensor

from extractlab.attacks.interface import Knowledge
from extractlab.attacks.students.student import QueryPool, Student, TrainingSet
from extractlab.targets.offers import Offer

# About what a trained classifier gives its top class on average.
WANTED_CONFIDENCE = 0.95
# ADS-C's floor of 0.05 needs a power near 60. The largest turns a floor of 0.001 into 4 log-units.
POWERS = tuple(2 ** (step / 2) for step in range(2, 25))


class Sharpen(Student):
    name = "sharpen"
    title = "Student of sharpened probabilities"
    needs = (Offer.PROBABILITIES,)
    adaptive = True

    def training_sets(self, pool: QueryPool, knowledge: Knowledge, device: str) -> Iterator[TrainingSet]:
        while True:
            served = TrainingSet.of_served(*pool.ask())
            yield TrainingSet(served.rows, sharpened(served.targets, choose_power(served.targets)))


def sharpened(served: Tensor, power: float) -> Tensor:
    """The vectors, (n, K), raised to `power` in log space and renormalised. All zeros stay so."""
    return torch.where(served.any(dim=1, keepdim=True), (power * served.log()).softmax(dim=1), served)


def choose_power(served: Tensor) -> float:
    """The lowest power that makes the vectors, (n, K), confident. Exact ties count as one class."""
    served = served[served.any(dim=1)]
    top = served == served.amax(dim=1, keepdim=True)
    for power in POWERS:
        if (sharpened(served, power) * top).sum() >= WANTED_CONFIDENCE * len(served):
            return power
    return POWERS[-1]
