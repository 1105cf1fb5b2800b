"""Moves a trained tail's boundary onto the victim's, by stochastic descent on boundary points.

A label teaches nothing once the copy has it right, but a boundary point says how far off the copy still is.
Levenberg–Marquardt takes far longer for this many weights.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, Table
from extractlab.attacks.cryptanalysis.boundary import View
from extractlab.attacks.cryptanalysis.candidate import Copy
from extractlab.attacks.cryptanalysis.fit import Marks
from extractlab.attacks.cryptanalysis.reconstruction import BATCH, SCALES, marks_near
from extractlab.attacks.cryptanalysis.soap import Soap
from extractlab.models.training import one_thread
from extractlab.targets.oracle import BudgetSpent

# Both are relative to a point's magnitude.
MISS = 1e-2  # of a copy that was trained on labels: the search for each mark starts this wide
TOLERANCE = 5e-4  # of a mark: less than the polished copy's miss
MARK_QUERIES = 10  # about what one costs
CHUNK = 4096
BATCH_MARKS, BATCH_LABELS = 1024, 384
QUADRATIC = 0.03  # in logits. Larger gaps all pull alike, as each costs agreement in proportion to its size
LEAST_LOGIT = -20.0  # below the true class's. Lower ones would underflow, which is slow
RATE, WARMUP_STEPS = 1e-2, 100


@dataclass(frozen=True)
class Examples(Table):
    features: Tensor  # (n, m)
    classes: Tensor  # (n, 2) on either side of a mark, or (n, 1) for a labelled input


def buy_marks(view: View, copy: Copy, queries: int, draws: Draws) -> Iterator[Marks]:
    """Near the copy's own boundary, for about `queries` or what is left of the budget."""
    end, classes = view.oracle.queries + queries, len(copy.network.layers[-1])
    with suppress(BudgetSpent):
        while (count := min(CHUNK, (end - view.oracle.queries) // MARK_QUERIES)) > 0:
            if not len(near := copy.boundary(count, SCALES, draws)):
                return
            for start in range(0, len(near), BATCH):
                marks = marks_near(view, copy, near[start : start + BATCH], MISS, TOLERANCE)
                yield marks[marks.classes.amax(1) < classes]


@one_thread()
@torch.enable_grad()
def polish(
    layers: list[Tensor],
    logits: Callable[[Tensor], Tensor],
    marks: Examples,
    labelled: Examples,
    steps: int,
    draws: Draws,
) -> None:
    """Fit `layers` in place, so that at each mark both its classes are level with the top of the `logits`."""
    optimiser = Soap(layers)
    for step in range(steps):
        near = marks[draws.integers(len(marks), BATCH_MARKS)]
        apart = labelled[draws.integers(len(labelled), BATCH_LABELS)]
        at_marks, at_labels = logits(torch.cat([near.features, apart.features])).tensor_split([BATCH_MARKS])
        gaps = at_marks.amax(1) - at_marks.gather(1, near.classes).amin(1)
        surprise = (at_labels - at_labels.gather(1, apart.classes)).clamp_min(LEAST_LOGIT).logsumexp(1)
        # Marks alone would shrink all logits to zero. Labels hold them up, and say which class lies where.
        loss = (gaps.square() + QUADRATIC**2).sqrt().mean() + surprise.mean()
        optimiser.step(loss, RATE * min((step + 1) / WARMUP_STEPS, 1 - step / steps))
