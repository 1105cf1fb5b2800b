"""A defense with its setting, and the prediction API that it turns a victim into."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from extractlab.defenses.composition import (
    DEFAULT_FLOOR,
    ads_c_log_probabilities,
    ads_log_probabilities,
    keep_top_class,
)

DefenseName = Literal["none", "ads", "ads-c"]


@dataclass(frozen=True)
class Served:
    """What clients receive, and its logarithm, which stays finite where a probability underflows."""

    probabilities: Tensor  # (n, K) float64
    log_probabilities: Tensor  # (n, K) float64


@dataclass(frozen=True)
class Defense:
    name: DefenseName = "none"
    strength: float = 0.0

    def __call__(self, logits: Tensor, penalty: Tensor) -> Served:
        """(n, K), (n, K) -> the answers."""
        if self.name == "ads":
            served = ads_log_probabilities(logits, penalty, self.strength)
            return Served(served.exp(), served)
        if self.name == "ads-c":
            served = ads_c_log_probabilities(logits, penalty, self.strength, DEFAULT_FLOOR)
        else:
            served = logits.double().log_softmax(dim=1)
        return Served(keep_top_class(served.exp(), logits.argmax(dim=1)), served)


class DefendedApi:
    """Answers rows with the defended probabilities, and counts the labels that the defense changed."""

    def __init__(
        self, logits: Callable[[Tensor], Tensor], penalty: Callable[[Tensor], Tensor], defense: Defense
    ) -> None:
        self._logits, self._penalty, self._defense = logits, penalty, defense
        self.labels_changed = 0

    def __call__(self, rows: NDArray[np.float64]) -> Tensor:
        """(n, d) -> (n, K)."""
        x = torch.from_numpy(rows)
        logits = self._logits(x)
        probabilities = self._defense(logits, self._penalty(x)).probabilities
        self.labels_changed += int((probabilities.argmax(dim=1) != logits.argmax(dim=1)).sum())
        return probabilities
