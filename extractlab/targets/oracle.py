"""The only view of a victim that an attack gets: it counts queries and holds the budget."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from extractlab.errors import InputError

Answer = Callable[[NDArray[np.float64]], Any]

# Victims that are small enough to extract run fastest while a batch stays in the processor's cache.
BATCH_ROWS = 2048
MAX_CLASSES = 100_000  # a copy has one output for every label up to the largest


class BudgetSpent(Exception):
    """A request would pass the query budget, so it is not answered."""


class Oracle:
    """Passes rows to `answer`, which maps an (n, ...) float64 array to n labels or n probability rows.

    A row counts as soon as it is sent, whether or not an answer comes back.
    """

    def __init__(self, answer: Answer, max_queries: int | None = None, *, spent: int = 0) -> None:
        self._answer = answer
        self.max_queries = max_queries
        self._sent = spent
        self._reserve = 0

    @property
    def queries(self) -> int:
        return self._sent

    @property
    def cut_off(self) -> bool:
        """Whether the victim has stopped answering before the budget was spent, as an endpoint may."""
        return False

    @property
    def remaining(self) -> int | None:
        """Queries left, or None without a budget."""
        return None if self.max_queries is None else self.max_queries - self.queries

    @contextmanager
    def keeping(self, reserve: int) -> Iterator[None]:
        """Within the block, refuse any request that would leave fewer than `reserve` queries."""
        before, self._reserve = self._reserve, max(self._reserve, reserve)
        try:
            yield
        finally:
            self._reserve = before

    def charge(self, rows: int) -> None:
        """Count `rows` queries that a worker has sent on this oracle's behalf."""
        self._check_budget(rows)
        self._sent += rows

    def labels(self, x: Tensor) -> Tensor:
        """The served class of each row: (n, ...) -> (n,) int64, on the device of `x`."""
        answers = [_as_labels(answer) for answer in self._ask(x)]
        if not answers:
            return torch.zeros(0, dtype=torch.int64, device=x.device)
        return torch.from_numpy(np.concatenate(answers) if len(answers) > 1 else answers[0]).to(x.device)

    def probabilities(self, x: Tensor) -> Tensor:
        """The served probabilities: (n, ...) -> (n, K) float64, on the device of `x`."""
        answers = self._ask(x)
        if not answers:
            return torch.zeros(0, 0, dtype=torch.float64, device=x.device)
        if answers[0].ndim != 2:
            raise InputError("The oracle serves labels only, but this attack needs probabilities.")
        return torch.from_numpy(np.concatenate(answers).astype(np.float64)).to(x.device)

    def _check_budget(self, rows: int) -> None:
        if self.remaining is not None and rows > max(0, self.remaining - self._reserve):
            raise BudgetSpent(f"{rows:,} queries were needed and {self.remaining:,} were left")

    def _ask(self, x: Tensor) -> list[NDArray[Any]]:
        self._check_budget(len(x))
        rows = x.detach().to("cpu", torch.float64).numpy()
        answers = []
        for start in range(0, len(rows), BATCH_ROWS):
            # Copies in both directions: a victim may scale its input in place or reuse its output.
            batch = rows[start : start + BATCH_ROWS].copy()
            self._sent += len(batch)
            answer = _as_array(self._answer(batch))
            if answer.ndim not in (1, 2) or len(answer) != len(batch):
                raise InputError(
                    f"The oracle answered {len(batch)} rows with shape {answer.shape}. "
                    "It must return one label for each row."
                )
            answers.append(answer)
        return answers


def _as_array(answer: Any) -> NDArray[Any]:
    try:
        return np.array(answer.detach().cpu().numpy() if isinstance(answer, Tensor) else answer)
    except ValueError as error:
        raise InputError(
            f"The oracle's answers differ in shape. It must return one label for each row: {error}"
        ) from error


def _as_labels(answer: NDArray[Any]) -> NDArray[np.int64]:
    if answer.dtype.kind not in "biuf":
        raise InputError(f"The oracle returned {answer.dtype} values. Labels must be integers from 0.")
    if answer.ndim == 2:
        if np.isnan(answer).any():
            raise InputError("The oracle returned NaN among its scores, so its label is not defined.")
        answer = answer[:, 0] if answer.shape[1] == 1 else answer.argmax(axis=1)
    if answer.dtype.kind == "f" and not (np.isfinite(answer) & (answer == np.round(answer))).all():
        raise InputError("The oracle returned fractions or NaN. Labels must be integers from 0.")
    if answer.min() < 0:
        raise InputError(f"The oracle returned the label {answer.min()}. Labels must be integers from 0.")
    if answer.max() >= MAX_CLASSES:
        raise InputError(
            f"The oracle returned the label {answer.max()}. Number the classes from 0, below {MAX_CLASSES:,}."
        )
    return answer.astype(np.int64, copy=False)
