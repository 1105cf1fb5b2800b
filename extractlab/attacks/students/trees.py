"""Boosted trees, the usual choice for a table, on labels or on log-odds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from extractlab.attacks.interface import Knowledge
from extractlab.attacks.students.learner import Composed, Function, Learner, as_logits, plain_features
from extractlab.attacks.students.linear import ridge
from extractlab.targets.offers import Offer

# Each class has trees of its own, so with many classes there are fewer rounds, at a higher rate.
TREES, FEWEST_ROUNDS, MOST_ROUNDS = 240, 20, 120
RATE_TIMES_ROUNDS, HIGHEST_RATE = 15.0, 0.35
ROWS_PER_LEAF_COUNT = 16  # small trees on few rows: they add up single features, which generalises better
FEWEST_LEAVES, MOST_LEAVES = 4, 31
LEVELS = 255
# Trees on log-odds start from this much of a linear fit, which saves a third of the queries.
LINEAR_SHARE = 0.5
SMALLEST_LEAF, ROWS_PER_LEAF_SIZE = 10, 40
MOST_OUTPUTS = 24
COMPONENTS = 48  # of a picture. Trees take time for each feature


def boosted_classifier(x: Tensor, labels: Tensor, seed: int, trees: int = TREES) -> Function:
    """Boosted trees in which every class weighs the same, as it does in the goals."""
    from sklearn.ensemble import HistGradientBoostingClassifier  # scikit-learn takes a second to import

    classes = int(labels.max()) + 1
    settings = _settings(len(x), 1 if classes == 2 else classes, seed, trees)
    model = HistGradientBoostingClassifier(class_weight="balanced", l2_regularization=1.0, **settings)
    levels = _levels(x)
    return Composed(
        levels, as_logits(model.fit(levels(x).cpu().numpy(), labels.cpu().numpy()).decision_function)
    )


def _levels(x: Tensor) -> Function:
    """Numbers each feature's values in at most `LEVELS` steps.

    The trees would do so themselves, but with weighted rows that takes them longer than all their training.
    """
    ordered = x.T.contiguous().sort(dim=1).values
    places = torch.linspace(0, len(x) - 2, min(len(x), LEVELS) - 1).round().long()
    edges = ((ordered[:, places] + ordered[:, places + 1]) / 2).contiguous()
    # An edge between equal values moves up to midway to the next value, as a tree's split would.
    above = ordered.gather(1, torch.searchsorted(ordered, edges, right=True).clamp(max=len(x) - 1))
    edges = torch.where(edges == ordered[:, places], (edges + above) / 2, edges).sort(dim=1).values
    return lambda rows: torch.searchsorted(edges, rows.T.contiguous()).T.to(rows)


def _settings(rows: int, outputs: int, seed: int, trees: int = TREES) -> dict[str, Any]:
    rounds = int(np.clip(trees // outputs, FEWEST_ROUNDS, MOST_ROUNDS))
    return {
        "max_iter": rounds,
        "learning_rate": min(HIGHEST_RATE, RATE_TIMES_ROUNDS / rounds),
        "max_leaf_nodes": int(np.clip(np.sqrt(rows / ROWS_PER_LEAF_COUNT), FEWEST_LEAVES, MOST_LEAVES)),
        "min_samples_leaf": int(np.clip(rows // ROWS_PER_LEAF_SIZE, 1, SMALLEST_LEAF)),
        "early_stopping": False,
        "random_state": seed,
    }


class Trees(Learner):
    name = "trees"
    title = "Boosted trees on labels"

    def budgets(self, most: int, growth: int = 4) -> tuple[int, ...]:
        return super().budgets(most, growth)

    def features(self, rows: Tensor, knowledge: Knowledge) -> Function:
        return plain_features(rows, knowledge, COMPONENTS, COMPONENTS)

    def fit(self, x: Tensor, answers: Tensor, seed: int) -> Function:
        return boosted_classifier(x, answers, seed)


class TreesOdds(Trees):
    name = "trees_odds"
    title = "Boosted trees on probabilities"
    needs = (Offer.PROBABILITIES,)

    def fit(self, x: Tensor, answers: Tensor, seed: int) -> Function:
        from sklearn.ensemble import HistGradientBoostingRegressor
        from sklearn.multioutput import MultiOutputRegressor

        linear = ridge(x, answers)
        rest, binary = answers - LINEAR_SHARE * linear(x), answers.shape[1] == 2
        if answers.shape[1] > MOST_OUTPUTS:
            # The classes' log-odds move together, so the trees follow only their main directions.
            directions = torch.linalg.svd(answers, full_matrices=False).Vh[:MOST_OUTPUTS]
            reduced = self.fit(x, answers @ directions.T, seed)
            return lambda rows: linear(rows) + (reduced(rows) - linear(rows) @ directions.T) @ directions
        model = HistGradientBoostingRegressor(**_settings(len(x), 1 if binary else answers.shape[1], seed))
        model, rest = (model, rest[:, 1] - rest[:, 0]) if binary else (MultiOutputRegressor(model), rest)
        trees = as_logits(model.fit(x.cpu().numpy(), rest.cpu().numpy()).predict)
        return lambda rows: LINEAR_SHARE * linear(rows) + trees(rows)
