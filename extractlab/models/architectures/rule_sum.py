"""A sum of rules as a layer, which is how a copy of a tree ensemble is held and stored."""

import torch
from torch import Tensor, nn

SMALLEST_PROBABILITY = 1e-12
_MOST_VALUES = 2**20  # of rules times rows at a time, which stay in the processor's cache
_MISSING, _WITHIN, _OUTSIDE, _FIRST_CATEGORY = range(4)


class RuleSum(nn.Module):
    """(n, d) float64 rows -> (n, K) logits. Each rule that a row meets adds its weights to the row's scores.

    A condition reads one cell, which is missing, within its bounds, outside them, or a listed category.
    A category that is not listed counts as being within the bounds.
    """

    categories: Tensor  # (d, width): those of each column that conditions tell apart, and then NaN
    columns: Tensor  # (conditions,)
    bounds: (
        Tensor  # (conditions, 2): a number is within them if it is above the first, and not above the second
    )
    outcomes: Tensor  # (conditions, 3 + width): whether it holds in each of those cases
    rules: Tensor  # (rules, depth): conditions, counted from 1. The number 0 always holds
    weights: Tensor  # (rules, K)

    def __init__(
        self, features: int, width: int, conditions: int, count: int, depth: int, classes: int, averages: bool
    ) -> None:
        """With `averages`, the scores are probabilities, as in a random forest. Otherwise they are logits."""
        super().__init__()
        self.features, self.width, self.conditions, self.count = features, width, conditions, count
        self.depth, self.classes, self.averages = depth, classes, averages
        self.register_buffer("categories", torch.full((features, width), torch.nan, dtype=torch.float64))
        self.register_buffer("columns", torch.zeros(conditions, dtype=torch.int64))
        self.register_buffer("bounds", torch.zeros(conditions, 2, dtype=torch.float64))
        self.register_buffer("outcomes", torch.zeros(conditions, _FIRST_CATEGORY + width, dtype=torch.bool))
        self.register_buffer("rules", torch.zeros(count, depth, dtype=torch.int64))
        self.register_buffer("weights", torch.zeros(count, classes, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        batches = x.to(self.weights).split(max(64, _MOST_VALUES // self.count))
        scores = torch.cat([self._scores(batch) for batch in batches]).to(x.device)
        return scores.clamp(min=SMALLEST_PROBABILITY).log() if self.averages else scores

    def _scores(self, x: Tensor) -> Tensor:
        cells = x.T.contiguous()
        cases = torch.where(cells.isnan(), _MISSING, _WITHIN)
        if self.width:
            listed, slots = (cells[:, :, None] == self.categories[:, None]).max(dim=2)
            cases = torch.where(listed, _FIRST_CATEGORY + slots, cases)
        cells, cases = cells.index_select(0, self.columns), cases.index_select(0, self.columns)
        cases += (cells <= self.bounds[:, :1]) | (cells > self.bounds[:, 1:])
        holds = torch.cat([self.outcomes.new_ones(1, len(x)), self.outcomes.gather(1, cases)])
        met = holds.index_select(0, self.rules[:, 0])
        for conditions in self.rules.T[1:]:
            met &= holds.index_select(0, conditions)
        return (self.weights.T @ met.view(torch.uint8).to(self.weights)).T
