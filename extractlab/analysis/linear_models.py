"""Notices a linear model whose price for a clone from labels is too high."""

from collections.abc import Sequence

from extractlab.attacks.students.boundary import Boundary
from extractlab.attacks.students.linear import LinearOdds
from extractlab.attacks.students.linear_boundary import MOST_WEIGHTS, LinearBoundary
from extractlab.evaluation.curves import Point
from extractlab.evaluation.goals import Baseline, Goal


def linear_warnings(points: Sequence[Point], baseline: Baseline) -> list[str]:
    """A sentence if a linear student cloned the model from its probabilities, but none did from labels."""
    if not _is_underpriced(points, baseline):
        return []
    cause = (
        f"ended after {asked:,} queries. An audit without --quick, or with --thorough, gives it more"
        if (asked := _asked(points))
        else f"did not run: it takes models of up to {MOST_WEIGHTS:,} weights"
    )
    return [
        "The model is linear, so about ten labels for each of its weights buy a clone. The price of a clone "
        f"from labels may be too high here, since the attacker that does this {cause}."
    ]


def linear_attack_missing(points: Sequence[Point], baseline: Baseline) -> bool:
    """Whether the model is linear, and the attacker that is made for that did not run."""
    return _is_underpriced(points, baseline) and not _asked(points)


def _is_underpriced(points: Sequence[Point], baseline: Baseline) -> bool:
    cloned = {point.attack for point in points if baseline.reaches(Goal.CLONE, point.scores)}
    searched = any(point.attack == Boundary.name for point in points)
    return searched and LinearOdds.name in cloned and LinearBoundary.name not in cloned


def _asked(points: Sequence[Point]) -> int:
    return max((point.queries for point in points if point.attack == LinearBoundary.name), default=0)
