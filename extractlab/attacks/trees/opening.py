"""The first questions, which tell whether the rules can be solved for at all.

Each function here yields rows to ask about, and is sent their probabilities.
"""

from collections.abc import Generator

import numpy as np
import torch

from extractlab.attacks.trees.rules import Floats
from extractlab.attacks.trees.scale import SMALLEST, Scale, votes_for_averaging
from extractlab.attacks.trees.space import Space
from extractlab.rows.numbers import moments

NUDGED_ROWS = 16
NUDGE = 2e-4  # of a column's spread: too little to cross most thresholds, and enough for float32 to show
COMMON = 0.01  # of the examples
FEW_VALUES = 8  # with a smaller spread, even trees often answer differently for the next whole number
FEWEST_REPEATED = 0.6  # less one row, so that a few rows do not rule out trees by chance
FINEST_ROUNDING = 1e-5  # probabilities in larger steps often add up by chance
SQUARES, MOST_ROUNDS, CLEAR_LEAD = 16, 5, 3


def is_constant(
    space: Space, rows: Floats, served: Floats, rng: np.random.Generator
) -> Generator[Floats, Floats, bool]:
    """Whether answers stay the same when some of the `rows` move a little.

    It takes rows with different answers, since a defense may give one answer to many. Half of them are the
    least sure, since a sure answer may not move even in a network.
    """
    distinct = np.unique(np.log(served.clip(SMALLEST)).round(9), axis=0, return_index=True)[1]
    unsure, others = np.split(distinct[np.argsort(served[distinct].max(axis=1))], [NUDGED_ROWS // 2])
    chosen = np.concatenate([unsure, rng.permutation(others)])[:NUDGED_ROWS]
    nudged = _nudged(space, rows[chosen], rng)
    if nudged is None:
        return True
    are_repeated = np.isclose((yield nudged), served[chosen], rtol=1e-10, atol=0).all(axis=1)
    return bool(are_repeated.sum() + 1 >= FEWEST_REPEATED * len(chosen))


def find_scale(
    space: Space, rows: Floats, served: Floats, rng: np.random.Generator
) -> Generator[Floats, Floats, Scale]:
    """The scale of a piecewise constant model, which has `served` these probabilities for the `rows`."""
    scale, lead = Scale.of(served), 0
    if scale.odds_step or scale.probability_step > FINEST_ROUNDING:
        return scale
    unsure = np.argsort(served.max(axis=1), kind="stable")[: max(1, len(rows) // 2)]
    for _ in range(MOST_ROUNDS * (rows.shape[1] > 1)):
        chosen = rng.choice(unsure, SQUARES)
        answers = yield _squares(space, rows[chosen], rows, rng)
        squares = np.concatenate([served[chosen][None], answers.reshape(3, SQUARES, -1)]).transpose(1, 0, 2)
        if abs(lead := lead + votes_for_averaging(squares)) >= CLEAR_LEAD:
            break
    return Scale(scale.classes, averages=True) if lead > 0 else scale


def _nudged(space: Space, rows: Floats, rng: np.random.Generator) -> Floats | None:
    """The rows with a few numbers moved a little. None if they have no numbers that could move so little."""
    examples = torch.from_numpy(space.examples)
    centres, spreads = (each.numpy() for each in moments(examples))
    spreads, towards = spreads * ~np.array(space.categorical), np.where(rows < centres, 1, -1)
    moved = space.accepted(rows + NUDGE * spreads * towards, rows)
    if not (np.abs(moved - rows) > 0).any():  # there are only small whole numbers
        moved = space.accepted(rows + towards * ((spreads == spreads.max()) & (spreads > FEW_VALUES)), rows)
    can_move = np.abs(moved - rows) > 0
    # A value that many rows share, such as 0, often has a threshold right beside it.
    is_rare = can_move & np.array([(space.examples == row).mean(axis=0) < COMMON for row in rows])
    can_move = np.where(is_rare.any(axis=1, keepdims=True), is_rare, can_move)
    few = np.argsort(np.argsort(-rng.random(rows.shape) * can_move, axis=1), axis=1) < 2
    return np.where(few & can_move, moved, rows) if can_move.any() else None


def _squares(space: Space, rows: Floats, others: Floats, rng: np.random.Generator) -> Floats:
    """The (n, d) `rows` with one cell changed, with another, and with both: (3n, d)."""
    targets = others[rng.integers(len(others), size=len(rows))]
    blended = space.accepted(rows + (targets - rows) * 0.03 ** rng.random((len(rows), 1)), targets)
    moved = np.where(np.isnan(blended), targets, blended)
    ranks = np.argsort(np.argsort(-rng.random(rows.shape) * (moved != rows), axis=1), axis=1)
    return np.vstack([np.where(mask, moved, rows) for mask in (ranks == 0, ranks == 1, ranks < 2)])
