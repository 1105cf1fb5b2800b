"""The three goals of a copy, the scores that decide them, and what the held-out rows can show."""

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from statistics import NormalDist

from torch import Tensor

from extractlab.evaluation.metrics import class_scores
from extractlab.evaluation.task import Metric, Task

USEFUL_SHARE, FAITHFUL_AGREEMENT, CLONE_AGREEMENT = 0.95, 0.99, 0.999
CONFIDENCE = 0.95  # of every interval
SLACK = 1e-9  # so that a score of exactly the goal reaches it, however it rounds


class Goal(StrEnum):
    """What a thief may want, from the cheapest as a rule."""

    USEFUL = "useful"
    FAITHFUL = "faithful"
    CLONE = "clone"


@cache
def wilson(rate: float, rows: float) -> tuple[float, float]:
    """Wilson's 95% interval of a share of so many rows. SciPy's would take a second of each audit."""
    rows, z = max(1, round(rows)), NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    hits, total = round(rate * rows), rows + z**2
    centre, half = (hits + z**2 / 2) / total, z * math.sqrt(hits * (rows - hits) / rows + z**2 / 4) / total
    return min(centre - half if hits else 0.0, rate), max(centre + half if hits < rows else 1.0, rate)


@dataclass(frozen=True)
class ClassAgreement:
    """How often a copy repeats the model's decisions, averaged over the classes that the model gives."""

    rate: float
    rows: int
    classes: int
    effective_rows: float  # as many rows of equally common classes would show as much

    @classmethod
    def of(cls, copied: Tensor, decisions: Tensor) -> "ClassAgreement":
        scores = class_scores(copied, decisions, None)
        effective = len(scores) ** 2 / sum(1 / each.rows for each in scores)
        return cls(sum(each.rate for each in scores) / len(scores), len(decisions), len(scores), effective)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        return wilson(self.rate, self.effective_rows)

    def leaves_open(self, goal: float) -> bool:
        """Whether the copy may reach `goal`, on rows too few to show that even of a flawless one.

        With no error in n rows, the error rate is under 3/n at 95% confidence.
        """
        too_few = self.classes < 2 or 3 / self.effective_rows > 1 - goal + SLACK
        return too_few and self.interval[1] >= goal


@dataclass(frozen=True)
class CopyScores:
    """What decides which goals a copy reaches."""

    score: float | None  # in the task's metric; None without true labels of two classes
    agreement: ClassAgreement | None  # on the held-out rows; None if there are none
    random_agreement: ClassAgreement | None  # None if an endpoint answered no random input
    never_predicts: tuple[str, ...] = ()  # classes that the model gives on the held-out rows


@dataclass(frozen=True)
class Baseline:
    """What copies are held against: the model's own score, and a constant answer's."""

    task: Task
    model_score: float | None
    constant_score: float | None
    interval: tuple[float, float] | None = None  # of the model's score, by the bootstrap
    rarest_rows: int = 0  # held-out rows of the rarest true class; all rows if the metric is accuracy

    @property
    def useful_score(self) -> float | None:
        """The score from which a copy is useful. None if the model is no better than a constant answer."""
        model, constant = self.model_score, self.constant_score
        if model is None or constant is None or model <= constant:
            return None
        return constant + USEFUL_SHARE * (model - constant)

    @property
    def beats_constant(self) -> bool:
        """Whether the model is better than a constant answer, by more than its interval."""
        return self.useful_score is not None and (self.interval or (1, 1))[0] > (self.constant_score or 0)

    def figure(self, goal: Goal, scores: CopyScores) -> float | None:
        """The one number by which a copy comes closer to `goal`."""
        if goal is Goal.USEFUL:
            return scores.score
        on_rows = scores.agreement.rate if scores.agreement else None
        if goal is Goal.FAITHFUL:
            return on_rows
        on_random = scores.random_agreement.rate if scores.random_agreement else None
        if on_random is not None and on_rows is not None and on_rows < FAITHFUL_AGREEMENT - SLACK:
            return min(on_random, on_rows)  # a clone is faithful too
        return on_random

    def needed(self, goal: Goal) -> float | None:
        """The `figure` that `goal` takes."""
        if goal is Goal.USEFUL:
            return self.useful_score
        return FAITHFUL_AGREEMENT if goal is Goal.FAITHFUL else CLONE_AGREEMENT

    def reaches(self, goal: Goal, scores: CopyScores) -> bool:
        figure, needed = self.figure(goal, scores), self.needed(goal)
        return figure is not None and needed is not None and figure >= needed - SLACK

    def top(self, goal: Goal, scores: CopyScores) -> float:
        """The top of the 95% interval of the copy's `figure`, or 1 if that was not measured."""
        if goal is Goal.USEFUL:
            return (self._score_interval(scores) or (0, 1))[1]
        on_rows, on_random = (
            each.interval[1] if each else 1 for each in (scores.agreement, scores.random_agreement)
        )
        if goal is Goal.FAITHFUL:
            return on_rows
        return min(on_rows, on_random) if on_rows < FAITHFUL_AGREEMENT - SLACK else on_random

    def is_clearly_short(self, goal: Goal, scores: CopyScores) -> bool:
        return self.top(goal, scores) < (self.needed(goal) or 0) - SLACK

    def has_learnt(self, scores: CopyScores) -> bool:
        """Whether a copy clearly beats a constant answer: in its score, or in repeating the decisions."""
        interval, seen = self._score_interval(scores), scores.agreement or scores.random_agreement
        if interval and self.constant_score is not None and interval[0] > self.constant_score:
            return True
        if seen is None or seen.classes < 2:
            return False
        return seen.rate >= FAITHFUL_AGREEMENT or seen.interval[0] > 1 / seen.classes

    def _score_interval(self, scores: CopyScores) -> tuple[float, float] | None:
        """A ranking's score varies no more than a share of the rarest class's rows would."""
        if scores.score is None:
            return None
        balanced = self.task.metric is Metric.BALANCED_ACCURACY and self.constant_score
        # There a constant answer scores 1 / classes, and each class has at least the rarest one's rows.
        return wilson(min(1, scores.score), self.rarest_rows / (balanced or 1))
