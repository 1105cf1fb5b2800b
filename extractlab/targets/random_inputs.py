"""Random inputs, on which copies are scored and about which an attacker without rows asks."""

from enum import StrEnum

import torch
from torch import Tensor

from extractlab.models.architectures.mlp import feature_scales, without_gaps
from extractlab.models.schema import Schema
from extractlab.seeds import generator

_EXAMPLE_VALUES, _FEWEST_EXAMPLES = 2**24, 500  # more would not change the means and spreads
_HELD_VALUES, _FEWEST_HELD = 2**23, 40
_SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS, _SAMPLE_VALUES = 10_000, 500, 2**22  # they resolve 0.01%, unless wide

Box = tuple[float, float]  # the lowest and the highest value of every feature


def random_inputs(
    rows: int,
    dim: int,
    examples: Tensor | None,
    source: torch.Generator,
    bounds: Box | None = None,
    schema: Schema | None = None,
) -> Tensor:
    """Inputs, (rows, dim): uniform in `bounds`, else Gaussian with the spread of `examples`, or N(0, 1).

    With a `schema`, they are only rows that it allows.
    """
    if schema is not None:
        return schema.randomised(random_inputs(rows, dim, examples, source, bounds), source)
    if bounds is not None:
        return torch.empty(rows, dim, dtype=torch.float64).uniform_(*bounds, generator=source)
    noise = torch.randn((rows, dim), generator=source, dtype=torch.float64)
    if examples is None:
        return noise
    centre, spread = moments(examples)
    return centre + spread * noise


class Draw(StrEnum):
    """The samples of made-up rows that a run's trials share. An endpoint's run folder holds their answers."""

    SCORING = "random"
    TRAINING = "spare"  # for attackers without data
    SHUFFLED = "shuffled"  # scores copies of a model that rejects the others


def shared_inputs(
    draw: Draw, pool: Tensor, seed: int, bounds: Box | None = None, schema: Schema | None = None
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
    return random_inputs(count, dim, pool if len(pool) else None, source, bounds, schema)


def fitting_in_memory(rows: int, dim: int) -> int:
    """That many random inputs, or fewer if they are large pictures."""
    return min(rows, max(_FEWEST_HELD, _HELD_VALUES // dim))


def moments(examples: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's mean and spread in `examples`: (n, d) -> (d,), (d,)."""
    examples = examples[: max(_FEWEST_EXAMPLES, _EXAMPLE_VALUES // examples.shape[1])].double()
    return without_gaps(examples).mean(dim=0), feature_scales(examples)


def inside(x: Tensor, bounds: Box | None) -> Tensor:
    """Which rows of `x`, (n, d), an API with these bounds would take: (n,) bool."""
    low, high = bounds or (-torch.inf, torch.inf)
    return ((x >= low) & (x <= high)).all(dim=1)
