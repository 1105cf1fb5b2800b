"""The rule by which clients of a model with two classes decide, where that is not its top class."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.errors import InputError

# A forest's votes can equal the threshold exactly, and lose their last bit on the way through logits.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class DecisionThreshold:
    """Decide for the class `positive` if its probability is at least `probability`, else for the other."""

    probability: float
    positive: int = 1

    def __post_init__(self) -> None:
        if not (0 < self.probability < 1 and self.positive in (0, 1)):
            raise InputError(
                f"A threshold must be a probability between 0 and 1 for one of two classes, not "
                f"{self.probability:g} for class {self.positive}."
            )

    @classmethod
    def of_model(cls, probability: float, positive: int) -> "DecisionThreshold":
        """A model's own. A tuned one can be the lowest or the highest score, which for a forest is 0 or 1."""
        return cls(min(max(probability, math.ulp(0)), math.nextafter(1, 0)), positive)

    @property
    def log_odds(self) -> float:
        return math.log(self.probability / (1 - self.probability))

    def decisions(self, probabilities: Tensor) -> Tensor:
        """(n, 2) -> (n,) int64."""
        reached = probabilities[:, self.positive] >= self.probability * (1 - _ROUNDING)
        return torch.where(reached, self.positive, 1 - self.positive)

    def margins(self, logits: Tensor) -> Tensor:
        """How far each row is from the threshold, in log-odds: (n, 2) -> (n,)."""
        return (logits[:, self.positive] - logits[:, 1 - self.positive] - self.log_odds).abs()
