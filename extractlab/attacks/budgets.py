"""The rising budgets at which copies are made. They are the same for every attack, so that curves compare."""

from collections.abc import Iterator, Sequence
from itertools import count, pairwise, takewhile

FIRST = 10
STEPS_PER_DOUBLING = 4  # so that a price is known to within a fifth
WITHOUT_BUDGET = 40_960  # where an attack that could ask for ever stops, if it is given no budget
_BELOW_FIRST = (2, 4, 7)


def rising_budgets(most: int, growth: int = 2) -> list[int]:
    """From 10, each `growth` times the last, and then `most` itself."""
    return [*takewhile(lambda budget: budget < most, (FIRST * growth**step for step in count())), most]


def fine_budgets(above: int, below: int) -> list[int]:
    """The finer steps that lie strictly between two budgets."""
    return [budget for budget in takewhile(lambda budget: budget < below, _fine()) if budget > above]


def with_half_steps(budgets: Sequence[int], above: int) -> tuple[int, ...]:
    """The budgets, and the middle of each step that ends `above` so many queries."""
    return tuple(sorted({*budgets, *((low + high) // 2 for low, high in pairwise(budgets) if high > above)}))


def floor_budget(queries: int) -> int:
    """The largest fine step that is not over `queries`, or 0."""
    return max(fine_budgets(0, queries + 1), default=0)


def is_fine_budget(budget: int | None) -> bool:
    return budget is not None and budget >= FIRST and bool(fine_budgets(budget - 1, budget + 1))


def _fine() -> Iterator[int]:
    yield from _BELOW_FIRST
    yield from (round(FIRST * 2 ** (step / STEPS_PER_DOUBLING)) for step in count())
