"""Random inputs, on which copies are scored and about which an attacker without rows asks."""

from enum import StrEnum

import torch
from torch import Tensor

from extractlab.rows.interface import Box, Rows
from extractlab.rows.numbers import NUMBERS
from extractlab.seeds import generator

_HELD_VALUES, _FEWEST_HELD = 2**23, 40
_SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS, _SAMPLE_VALUES = 10_000, 500, 2**22  # they resolve 0.01%, unless wide


class Draw(StrEnum):
    """The samples of made-up rows that a run's trials share. An endpoint's run folder holds their answers."""

    SCORING = "random"
    TRAINING = "spare"  # for attackers without data
    SHUFFLED = "shuffled"  # scores copies of a model that rejects the others


def shared_inputs(
    draw: Draw, pool: Tensor, seed: int, bounds: Box | None = None, inputs: Rows = NUMBERS
) -> Tensor:
    """A sample, (m, d), like the `pool`, (n, d), which may be empty.

    A model's file and its endpoint get the same rows, so that their audits give the same prices.
    """
    dim, source = pool.shape[1], generator(seed, f"remote {draw}")
    count = fitting_in_memory(min(_SAMPLE_ROWS, max(_FEWEST_SAMPLE_ROWS, _SAMPLE_VALUES // dim)), dim)
    if draw is Draw.SHUFFLED:  # each feature is from another real row
        return pool.gather(
            0, torch.randint(max(1, len(pool)), (count * bool(len(pool)), dim), generator=source)
        )
    return inputs.sample(count, dim, pool if len(pool) else None, source, bounds)


def fitting_in_memory(rows: int, dim: int) -> int:
    """That many random inputs, or fewer if they are large pictures."""
    return min(rows, max(_FEWEST_HELD, _HELD_VALUES // dim))


def inside(x: Tensor, bounds: Box | None) -> Tensor:
    """Which rows of `x`, (n, d), an API with these bounds would take: (n,) bool."""
    low, high = bounds or (-torch.inf, torch.inf)
    return ((x >= low) & (x <= high)).all(dim=1)
