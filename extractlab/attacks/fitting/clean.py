"""Recognises coarse scores and ADS-C by what they serve, and gets clean probabilities out of ADS-C.

ADS-C adds no penalty where a rival that the penalty favours is already closer than its floor. The favour
changes sign when two classes swap, so that holds on one side of every boundary, and bisection gets there.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

SAME_GAP = 1e-5  # in log-units: above what a float32 answer loses, and far below any floor
LARGEST_FLOOR = 0.5  # a larger gap that repeats comes from rounding, or from a forest's votes
GRID_VALUES, GRID_TOLERANCE = 2000, 1e-3  # how many margins suggest a grid, and how far off it any may lie
FLOOR_SHARE, FEWEST_AT_FLOOR = 0.2, 4  # ADS-C at a strength worth having takes most rows to its floor
MOST_STEPS = 16  # of a bisection between two inputs, which the floor of 0.05 ends in about nine
SETTLING_STEPS = 11  # of one that settles for a nearly clean answer
SPARE_STEPS = 2  # beyond those that a bisection needs as a rule
SETTLING_SHARE = 0.1  # of a guided bisection's reach: the margin for which it settles at most
ERROR_MARGINS = 2.5  # a guided bisection looks this many of the student's errors to either side


def gaps(served: Tensor) -> Tensor:
    """How far each rival is behind the top class, in log-units and from the closest: (n, K) -> (n, K - 1)."""
    logs = served.log().sort(dim=1, descending=True).values
    return logs[:, :1] - logs[:, 1:]


def grid_step(served: Tensor) -> float:
    """The step in whose middles all margins of `served`, (n, K), lie. It is 0 if there is none."""
    rises = gaps(served[:GRID_VALUES]).flatten()[:GRID_VALUES].sort().values.diff()
    # Most margins on a grid repeat another one.
    if not 1 <= len(steps := rises[rises > GRID_TOLERANCE]) < len(rises) / 2:
        return 0.0
    step = float(steps.min())
    return step if ((gaps(served) / step).frac() - 0.5).abs().max() < 10 * GRID_TOLERANCE else 0.0


def find_floor(served: Tensor) -> float | None:
    """The gap that keeps repeating in answers to random inputs, (n, K), if one does."""
    closest = gaps(served)[:, 0].sort().values
    closest = closest[(closest > SAME_GAP) & (closest <= LARGEST_FLOOR)].contiguous()
    repeats = torch.searchsorted(closest, closest + SAME_GAP) - torch.arange(
        len(closest), device=closest.device
    )
    if not len(closest) or repeats.max() < max(FEWEST_AT_FLOOR, FLOOR_SHARE * len(served)):
        return None
    floor = float(closest[repeats.argmax() + repeats.max() // 2])
    others = served[((gaps(served) - floor).abs() > SAME_GAP).all(dim=1)].amin(dim=1)
    others = others[others > 0]
    return floor if 2 * len(others.unique()) >= len(others) else None  # in coarse answers, all values repeat


def are_clean(served: Tensor, floor: float) -> Tensor:
    """Which answers, (n, K), got no penalty: the top two are within the floor, and no rival is at it."""
    behind = gaps(served)
    return (behind[:, 0] < floor) & ((behind - floor).abs() > SAME_GAP).all(dim=1)


def bisect_to_clean(
    ask: Callable[[Tensor], Tensor],
    near: Tensor,
    far: Tensor,
    labels: Tensor,
    floor: float,
    steps: int,
    budget: int,
    settles: bool = False,
) -> tuple[Tensor, Tensor]:
    """The inputs with clean answers that lie between `near` and `far`, (n, d), and those answers.

    `labels`, (n,), are those of `near`. Each pair takes at most `steps` queries, and all at most `budget`.
    If it `settles`, a pair that encloses the boundary in its last steps gives its nearly clean end.
    """
    found, answers = [], None
    ends = torch.stack([near, far], dim=1)
    for step in range(steps):
        ends, labels = ends[:budget], labels[:budget]
        if not len(ends):
            break
        served, budget = ask(middle := (ends[:, 0] + ends[:, 1]) / 2), budget - len(ends)
        answers = served.new_zeros(len(ends), 2, served.shape[1]) if answers is None else answers[: len(ends)]
        moved = torch.arange(len(ends), device=ends.device), (served.argmax(dim=1) != labels).long()
        ends[moved], answers[moved], done = middle, served, are_clean(served, floor)
        found.append((middle[done], served[done]))
        if settles and step >= steps - 1 - SPARE_STEPS:
            encloses = ~done & answers.any(dim=2).all(dim=1)
            taken = encloses[:, None] & _nearly_clean(answers)
            found.append((ends[taken], answers[taken]))
            done = done | encloses
        ends, answers, labels = ends[~done], answers[~done], labels[~done]
    return torch.cat([x for x, _ in found]), torch.cat([served for _, served in found])


def _nearly_clean(answers: Tensor) -> Tensor:
    """Which of two answers on either side of a boundary, (n, 2, K), got next to no penalty: (n, 2).

    On one side, the class across the boundary reaches the floor first and stays the runner-up. The penalty
    there is as small as the true margin. On the other side, the penalty pushes that class away.
    """
    top, second = answers.topk(2).indices.unbind(dim=2)
    stays = second == top.flip(1)
    return stays & ~stays.flip(1)


def guided_steps(reach: float, floor: float) -> int:
    """The queries after which a segment of that reach, in log-units, is taken to have missed the boundary."""
    return math.ceil(math.log2(2 * reach / floor)) + SPARE_STEPS
