"""Rows whose answers are bought once, kept in the run's folder, and shared by whoever needs them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from extractlab.storage import check_version, reading_own, write_atomic
from extractlab.targets.endpoint.client import BATCH_ROWS, Endpoint
from extractlab.targets.oracle import BudgetSpent

SAMPLE_FORMAT = 1
WITNESS_ROWS = 128  # asked again on resuming
SCORE_TOLERANCE = 1e-3  # far above what float32 changes from one batch or replica to another
FIRST_PURCHASE = 64


class Sample:
    """Answers to the first of `rows`, (n, d). Scores are kept for all if `scored`, else for the witnesses."""

    def __init__(self, rows: Tensor, purpose: str, path: Path, scored: bool = False) -> None:
        self.rows, self._purpose, self._path = rows, purpose, path
        self._scored = len(rows) if scored else WITNESS_ROWS
        self.labels, self._scores = torch.zeros(0, dtype=torch.int64), torch.zeros(0, dtype=torch.float64)
        if path.exists():
            self._load()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def x(self) -> Tensor:
        return self.rows[: len(self)]

    @property
    def scores(self) -> Tensor | None:
        """The scores as served, (len, K), if there are any for every row."""
        return self._scores if len(self._scores) == len(self) > 0 else None

    def buy(self, endpoint: Endpoint, count: int) -> None:
        """Have answers to `count` rows, or to as many as both budgets allow."""
        before = len(self)
        try:
            with suppress(BudgetSpent):
                for rows in self.rows[before : min(count, before + endpoint.budget.remaining)].split(
                    BATCH_ROWS
                ):
                    wanted = len(self._scores) == len(self) < self._scored
                    x = rows.double().numpy()
                    for answered in endpoint.answers(x, self._purpose, scores=wanted, leftovers=True):
                        if wanted and answered.scores is not None and len(self._scores) == len(self):
                            self._scores = torch.cat([self._scores, torch.from_numpy(answered.scores)])
                        self.labels = torch.cat([self.labels, torch.from_numpy(answered.labels)])
        finally:
            if len(self) > before:
                tensors = {"labels": self.labels, "scores": self._scores}
                write_atomic(self._path, save(tensors, {"format_version": str(SAMPLE_FORMAT)}))

    def still_holds(self, endpoint: Endpoint, purpose: str) -> bool | None:
        """Whether the witnesses get the answers that they got before. None if no query was left to ask."""
        x, start = self.x[: min(WITNESS_ROWS, endpoint.budget.remaining)].double().numpy(), 0
        with suppress(BudgetSpent):
            for answered in endpoint.answers(x, purpose, scores=True, leftovers=True):
                part = slice(start, start := start + len(answered.labels))
                if not np.array_equal(answered.labels, self.labels[part].numpy()):
                    return False
                before = self._scores[part].numpy()
                now = before[:0] if answered.scores is None else answered.scores
                if len(now) != len(before) or (len(now) and not _are_close(now, before)):
                    return False
        return True if start else None

    def _load(self) -> None:
        with reading_own(self._path), safe_open(self._path, "pt") as file:
            check_version(self._path, int(file.metadata()["format_version"]), SAMPLE_FORMAT)
            self.labels, self._scores = (file.get_tensor(name).clone() for name in ("labels", "scores"))


def _are_close(now: np.ndarray, before: np.ndarray) -> bool:
    return now.shape == before.shape and np.allclose(now, before, SCORE_TOLERANCE, SCORE_TOLERANCE)


def buy_in_step(endpoint: Endpoint, wanted: Sequence[tuple[Sample, int]]) -> None:
    """Buy answers for all the samples side by side, because a key's budget may end at any moment."""
    most, count = max(rows for _, rows in wanted), FIRST_PURCHASE
    while count < 2 * max(most, FIRST_PURCHASE):
        for sample, rows in wanted:
            sample.buy(endpoint, min(count, rows))
        count *= 2
