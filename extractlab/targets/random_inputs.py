"""Random inputs, on which copies are scored and about which an attacker without rows asks."""

import torch
from torch import Tensor

from extractlab.models.architectures.mlp import feature_scales, without_gaps
from extractlab.models.schema import Schema

_EXAMPLE_VALUES, _FEWEST_EXAMPLES = 2**24, 500  # more would not change the means and spreads
_HELD_VALUES, _FEWEST_HELD = 2**23, 40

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
