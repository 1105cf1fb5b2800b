"""The only view of a victim that an attack gets: it counts queries and holds the budget."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from extractlab.errors import InputError
from extractlab.targets.meter import Meter

Answer = Callable[[NDArray[np.float64]], Any]

# Victims that are small enough to extract run fastest while a batch stays in the processor's cache.
BATCH_ROWS = 2048
MAX_CLASSES = 100_000  # a copy has one output for every label up to the largest


@dataclass(frozen=True, eq=False)
class TensorLabels:
    """The `Answer` of a model that extractlab runs itself. Its rows and labels stay on their device."""

    labels: Callable[[Tensor], Tensor]  # (n, d) float64, which it must not change -> (n,) int64

    def __call__(self, rows: Any) -> Any:
        return self.labels(rows) if isinstance(rows, Tensor) else self.labels(torch.from_numpy(rows)).numpy()


def relayed(answer: Answer, relay: Callable[[Any], Any]) -> Answer:
    """A `relay` that passes its rows on to `answer`, as an answer of the same kind."""
    return TensorLabels(relay) if isinstance(answer, TensorLabels) else relay


class BudgetSpent(Exception):
    """A request would pass the query budget, so it is not answered."""


class Oracle:
    """Passes rows to `answer`, which maps an (n, ...) float64 array to n labels or n probability rows.

    A row counts as soon as it is sent, whether or not an answer comes back. The count is the `meter`'s, so it
    includes what earlier runs have sent, and it is written before each batch goes out.
    """

    def __init__(self, answer: Answer, max_queries: int | None = None, *, meter: Meter | None = None) -> None:
        self.answer = answer  # for executors to give their workers. Calling it directly counts nothing
        self.max_queries = max_queries
        self.lost = 0  # how many of the queries had their answers lost with a worker, in this run
        self._meter = meter or Meter()
        self._reserve = 0

    @property
    def queries(self) -> int:
        return self._meter.count

    @property
    def cut_off(self) -> bool:
        """Whether the victim has stopped answering before the budget was spent, as an endpoint may."""
        return False

    @property
    def remaining(self) -> int | None:
        """Queries left, or None without a budget."""
        return None if self.max_queries is None else self.max_queries - self.queries

    @property
    def available(self) -> int | None:
        """Queries left outside the reserve that `keeping` holds back, or None without a budget."""
        remaining = self.remaining
        return None if remaining is None else max(0, remaining - self._reserve)

    @contextmanager
    def keeping(self, reserve: int) -> Iterator[None]:
        """Within the block, refuse any request that would leave fewer than `reserve` queries."""
        before, self._reserve = self._reserve, max(self._reserve, reserve)
        try:
            yield
        finally:
            self._reserve = before

    def check_budget(self, rows: int) -> None:
        """Raise BudgetSpent unless `rows` more queries may be sent."""
        if self.available is not None and rows > self.available:
            raise BudgetSpent(f"{rows:,} queries were needed and {self.remaining:,} were left")

    def limited(self, max_queries: int) -> "Oracle":
        """An oracle for one task in this process, with a budget of its own. Its queries also count here.

        The caller checks that this oracle's budget has room for them.
        """
        return Oracle(relayed(self.answer, self._send), max_queries)

    def charge(self, rows: int) -> None:
        """Count `rows` queries that a worker in another process may send on this oracle's behalf."""
        self.check_budget(rows)
        self._meter.add(rows)

    def refund(self, rows: int) -> None:
        """Take back `rows` queries that were charged, and surely never sent."""
        self._meter.add(-rows)

    def write_off(self, rows: int) -> None:
        """Note that the answers to `rows` charged queries were lost. The queries still count."""
        self.lost += rows

    def labels(self, x: Tensor) -> Tensor:
        """The served class of each row: (n, ...) -> (n,) int64, on the device of `x`."""
        if isinstance(self.answer, TensorLabels) and len(x):
            self.check_budget(len(x))
            batches = x.detach().double().split(BATCH_ROWS if x.is_cpu else len(x))
            return torch.cat([self._send(batch) for batch in batches])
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

    def _send(self, rows: Any) -> Any:
        self._meter.add(len(rows))
        return self.answer(rows)

    def _ask(self, x: Tensor) -> list[NDArray[Any]]:
        self.check_budget(len(x))
        rows = x.detach().to("cpu", torch.float64).numpy()
        answers = []
        for start in range(0, len(rows), BATCH_ROWS):
            # Copies in both directions: a victim may scale its input in place or reuse its output.
            batch = rows[start : start + BATCH_ROWS].copy()
            answer = _as_array(self._send(batch))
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
