"""The user's task: the metric by which answers are scored, and the threshold at which clients decide."""

import math
from dataclasses import dataclass
from enum import StrEnum
from numbers import Real

import torch
from torch import Tensor

from extractlab.errors import InputError
from extractlab.models.threshold import DecisionThreshold

# Classes are balanced while the commonest has at most this many times the rows of the rarest. Beyond that, a
# constant answer is right three times in four on two classes, and accuracy says little.
MOST_IMBALANCE = 3


class Metric(StrEnum):
    """A measure of answers against the true labels, from 0 to 1. Higher is better."""

    ACCURACY = "accuracy"
    BALANCED_ACCURACY = "balanced-accuracy"  # the mean recall over the classes that occur
    ROC_AUC = "roc-auc"
    AVERAGE_PRECISION = "average-precision"

    @property
    def ranks(self) -> bool:
        """Whether it scores how rows are ranked, and not the decisions. That takes two classes."""
        return self in (Metric.ROC_AUC, Metric.AVERAGE_PRECISION)

    @property
    def label(self) -> str:
        return "ROC AUC" if self is Metric.ROC_AUC else self.replace("-", " ").capitalize()


@dataclass(frozen=True)
class TaskOptions:
    """What the user gave as --metric and --threshold."""

    metric: Metric | None = None
    threshold: float | None = None

    @classmethod
    def parse(cls, metric: object = None, threshold: object = None) -> "TaskOptions":
        """The options, with the metric's name in any letter case, and with spaces or underscores."""
        name = "-".join(str(metric).lower().replace("_", " ").split())
        if metric is not None and name not in list(Metric):
            raise InputError(f"There is no metric {metric!r}. Choose from {', '.join(Metric)}.")
        if threshold is not None and not (isinstance(threshold, Real) and 0 < float(threshold) < 1):
            raise InputError(f"--threshold must be a probability between 0 and 1, not {threshold!r}.")
        return cls(None if metric is None else Metric(name), None if threshold is None else float(threshold))

    def for_labels(self, y: Tensor, classes: int) -> "Task":
        """The task of a model with that many `classes`, on data whose true labels are `y`, (n,)."""
        if classes != 2 and (self.threshold is not None or (self.metric and self.metric.ranks)):
            flag = "--threshold" if self.threshold is not None else f"--metric {self.metric}"
            raise InputError(f"{flag} is for two classes, and this model has {classes}. Leave it out.")
        counts = y.bincount(minlength=classes)
        if counts.max() <= MOST_IMBALANCE * counts[counts > 0].min():
            return Task(self.metric or Metric.ACCURACY, self.threshold)
        if classes != 2:
            return Task(self.metric or Metric.BALANCED_ACCURACY)
        return Task(self.metric or Metric.ROC_AUC, self.threshold, positive=int(counts.argmin()))


@dataclass(frozen=True)
class Task:
    """How answers are judged."""

    metric: Metric
    threshold: float | None = None  # clients decide for `positive` from this probability on. None: top class
    positive: int = 1  # of two classes: the rarer one if they are unbalanced
    is_served: bool = False  # an endpoint's labels are the decisions, whatever its probabilities say

    @property
    def rule(self) -> DecisionThreshold | None:
        return None if self.threshold is None else DecisionThreshold(self.threshold, self.positive)

    def decisions(self, probabilities: Tensor) -> Tensor:
        """The class that a client acts on: (n, K) -> (n,)."""
        return self.rule.decisions(probabilities) if self.rule else probabilities.argmax(dim=1)

    def score(self, probabilities: Tensor, y: Tensor, metric: Metric | None = None) -> float | None:
        """The score of answers, (n, K), in the task's metric or in `metric`.

        It is None for a ranking of rows whose true labels, (n,), are all the same.
        """
        if not (metric := metric or self.metric).ranks:
            right = (self.decisions(probabilities) == y).double()
            if metric is Metric.ACCURACY:
                return float(right.mean())
            rows = y.bincount()
            return float((y.bincount(weights=right) / rows)[rows > 0].mean())
        if len(y.unique()) < 2:
            return None
        is_positive, scores = (y == self.positive).cpu(), probabilities[:, self.positive].cpu()
        if metric is Metric.ROC_AUC:
            return _roc_auc(is_positive, scores)
        from sklearn.metrics import average_precision_score  # it takes a second to import

        return float(average_precision_score(is_positive, scores))

    def constant_score(self, y: Tensor) -> float | None:
        """The score of always answering with the most common of the true labels, (n,)."""
        constant = torch.zeros(len(y), max(2, int(y.max()) + 1), dtype=torch.float64)
        constant[:, y.bincount().argmax()] = 1
        return self.score(constant, y)


def _roc_auc(is_positive: Tensor, scores: Tensor) -> float:
    """The share of pairs in which the positive row has the higher score. A tie counts as half.

    An audit takes about a thousand of these, and scikit-learn's would cost it two seconds.
    """
    if not scores.isfinite().all():
        raise ValueError("A score is NaN or infinity.")
    positive, negative = scores[is_positive].sort().values, scores[~is_positive]
    lower = sum(int(torch.searchsorted(positive, negative, right=each).sum()) for each in (False, True))
    pairs = 2 * len(positive) * len(negative)
    return (pairs - lower) / pairs if pairs else math.nan
