"""Places each threshold more finely than the grid can, once the rules are known."""

from collections.abc import Generator

import numpy as np

from extractlab.attacks.trees.ledger import RuleBook
from extractlab.attacks.trees.rules import Floats, Row, Span, Split, with_cell
from extractlab.attacks.trees.scale import Scale
from extractlab.attacks.trees.space import Space

# Halvings of a step of the grid. The first leaves about a ten-millionth of a column's rows in doubt. The
# second goes down to neighbouring floats, since a threshold may be the very value that a real row has.
FINE, EXACT = 10, 64


def polish(
    space: Space, book: RuleBook, scale: Scale, done: set[Split], halvings: int
) -> Generator[Floats, Floats, None]:
    """Bisect all splits that are not `done`, in step, each at the corner of its heaviest rule."""
    corners: dict[Split, Row] = {}
    for number in sorted(book.numbers.values(), key=lambda each: np.abs(book.weights[each]).max()):
        spans = (each for each in book.rules[number] if isinstance(each, Span))
        corners |= {
            split: book.corners[number] for each in spans for split in each.splits if split not in done
        }
    if not corners:
        return
    done.update(corners)
    sides = [
        np.array(
            [with_cell(row, column, level + step) for (column, level), row in corners.items()], np.uint16
        )
        for step in (0, 1)
    ]
    (lows, highs), (below, above) = map(space.rows, sides), map(book.scores, sides)
    cells = np.arange(len(corners)), np.array([column for column, _ in corners])
    for _ in range(halvings):
        middles = space.accepted((lows + highs) / 2, lows)
        asked = ((lows[cells] < middles[cells]) & (middles[cells] < highs[cells])).nonzero()[0]
        if not len(asked):
            break
        scores = scale.scores((yield middles[asked]))
        is_below = np.abs(scores - below[asked]).sum(axis=1) < np.abs(scores - above[asked]).sum(axis=1)
        lows[asked[is_below]], highs[asked[~is_below]] = middles[asked[is_below]], middles[asked[~is_below]]
    cuts = np.minimum((lows[cells] + highs[cells]) / 2, np.nextafter(highs[cells], -np.inf))
    for (column, level), cut in zip(corners, cuts, strict=True):
        space.cuts[column][level] = cut
