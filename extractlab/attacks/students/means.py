"""What an attacker starts with, and what it makes of served vectors."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from extractlab.models.blueprint import Blueprint
from extractlab.seeds import generator
from extractlab.targets.oracle import BATCH_ROWS

SUM_TOLERANCE = 1e-6  # a float32 softmax is this close to 1, and is left as it was served


@dataclass(frozen=True)
class Means:
    """All that an attacker has beside its oracle. True labels and clean outputs are not among them."""

    rows: Tensor  # (n, d), unlabelled
    classes: int
    seed: int
    student: Blueprint = field(default_factory=Blueprint)
    # Its own copy of the defense: from a model, a proxy and rows, (n, d), to what would be served, (n, K).
    imitate: Callable[[nn.Module, nn.Module, Tensor], Tensor] | None = None
    device: str = "cpu"

    def choose(self, count: int | None) -> Tensor:
        """All the rows, or `count` of them at random. A larger count keeps those of a smaller one."""
        if count is None or count >= len(self.rows):
            return self.rows
        order = torch.randperm(len(self.rows), generator=generator(self.seed, "queries"))
        return self.rows[order[:count].to(self.rows.device)]


@dataclass(frozen=True)
class Lesson:
    """What a student is trained on."""

    rows: Tensor  # (n, d)
    targets: Tensor  # (n,) labels or (n, K) probabilities

    @classmethod
    def of_served(cls, rows: Tensor, served: Tensor) -> "Lesson":
        """Less the rows whose vector, (n, K), is all zero: they say nothing. Unless no others are left."""
        served = normalised(served)
        said = served.any(dim=1)
        if not said.any():
            return cls(rows, torch.full_like(served, 1 / served.shape[1]))
        return cls(rows, served) if said.all() else cls(rows[said], served[said])


def ask(question: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """An oracle's answers, batch by batch: it casts what it gets to float64, eight times bytes' size."""
    return torch.cat([question(batch) for batch in rows.split(BATCH_ROWS)])


def normalised(served: Tensor) -> Tensor:
    """(n, K) -> (n, K): each vector made to sum to 1, or left all zero. NaN and negatives count as 0."""
    served = served.nan_to_num(nan=0.0, posinf=1.0).clamp(min=0)
    total = served.sum(dim=1, keepdim=True)
    return torch.where((total > 0) & ((total - 1).abs() > SUM_TOLERANCE), served / total, served)
