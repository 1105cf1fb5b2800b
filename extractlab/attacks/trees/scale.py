"""What a model's trees add up, and how precisely it serves the sum."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import helmert
from scipy.special import softmax

from extractlab.attacks.trees.rules import Floats

# Errors under these are taken for rounding. A library that adds its leaves in float32 loses about 1e-5.
LOG_ODDS_NOISE, PROBABILITY_NOISE = 1e-4, 1e-6
FLOAT32_STEP = 2.0**-24
STEPS_OF_NOISE = 3  # a rule's weight is a sum of several rounded answers
COARSEST = 0.03  # with more noise in the log-odds, the weights of most rules cannot be told from it
SMALLEST = 1e-30
MOST_DIGITS = 7


@dataclass(frozen=True)
class Scale:
    """The scale on which the rules add up. A row's K probabilities are K - 1 scores on it."""

    classes: int
    averages: bool = False  # the trees add probabilities, as in a random forest, and not log-odds
    odds_step: float = 0.0  # to which the served log-odds are rounded
    probability_step: float = 0.0

    @classmethod
    def of(cls, served: Floats) -> "Scale":
        """The scale of a model that adds log-odds, and has `served` these probabilities, (n, K)."""
        steps = (10.0**-digits for digits in range(MOST_DIGITS + 1))
        step = next((each for each in steps if _are_multiples(served[:, -1], each, 1e-3)), 0.0)
        return cls(served.shape[1], False, 0.0 if step else odds_step(served), step)

    @cached_property
    def _basis(self) -> Floats:
        return helmert(self.classes)

    @property
    def noise(self) -> float:
        """The least error that counts."""
        if self.averages:
            return PROBABILITY_NOISE
        return max(LOG_ODDS_NOISE, STEPS_OF_NOISE * max(self.odds_step, 4 * self.probability_step))

    @property
    def is_too_coarse(self) -> bool:
        return self.noise > COARSEST

    def scores(self, served: Floats) -> Floats:
        """(n, K) -> (n, K - 1)."""
        return (served if self.averages else np.log(served.clip(SMALLEST))) @ self._basis.T

    def tolerances(self, served: Floats) -> Floats:
        """How far each row's scores may be off. Few digits are left of a small probability that is 1 - p."""
        if self.averages:
            return np.full(len(served), self.noise)
        steps = np.full(self.classes, max(self.probability_step, SMALLEST))
        steps[0] += FLOAT32_STEP * (self.classes == 2)
        lost = STEPS_OF_NOISE * (steps / served.clip(SMALLEST)).max(axis=1)
        return np.where(lost < 1, np.maximum(self.noise, lost), np.inf)

    def for_classes(self, weights: Floats) -> Floats:
        """Weights or scores with a column for each class, which add up to 0: (n, K - 1) -> (n, K)."""
        return weights @ self._basis

    def probabilities(self, scores: Floats) -> Floats:
        own = self.for_classes(scores)
        return (own + 1 / self.classes).clip(0, 1) if self.averages else softmax(own, axis=1)


def _are_multiples(values: Floats, step: float, slack: float) -> bool:
    """Values far below the step are no evidence of it, so some must reach it."""
    ratios = values / step
    return bool((np.abs(ratios - ratios.round()) < slack).all() and ratios.max() > 0.5)


def odds_step(served: Floats) -> float:
    """The step of the log-odds against the top class, or 0 if they have none."""
    logs = np.log(served[(served[:, 0] > 0.01) & (served.min(axis=1) > SMALLEST)])  # 1 - p loses digits
    ordered = np.sort(logs, axis=1)
    margins = np.unique(ordered[:, -1:] - ordered[:, :-1])
    gaps = np.diff(margins)
    gaps = np.sort(gaps[gaps > LOG_ODDS_NOISE / 2])[:24]
    # Large steps leave too few gaps to compare, but each margin is then at the edge or the middle of a step.
    if len(gaps) and _are_multiples(margins, gaps[0] / 2, 1e-3):
        return float(gaps[0])
    for parts in range(1, 1 + len(gaps) // 2):
        if (step := gaps[0] / parts) > LOG_ODDS_NOISE and len(gaps) > 3 and _are_multiples(gaps, step, 0.02):
            return float(step)
    return 0.0


def votes_for_averaging(squares: Floats) -> int:
    """How many more of the `squares` add up as probabilities than as log-odds.

    A square, (4, K), holds the answers to a row, to it with one cell changed, with another, and with both.
    Unless a rule reads both cells, the two changes add up exactly on the scale on which the trees do.
    """
    signs = np.array([1, -1, -1, 1])[:, None]
    squares = squares[squares.min(axis=(1, 2)) > 1e-3]
    logs = np.log(squares)
    odds = np.ptp((signs * logs).sum(axis=1), axis=1)
    plain = np.ptp((signs * squares).sum(axis=1) / squares[:, 0], axis=1)
    are_exact, are_off = np.minimum(odds, plain) < 1e-5, np.maximum(odds, plain) > 1e-4
    return int(np.sign(odds - plain)[are_exact & are_off].sum())
