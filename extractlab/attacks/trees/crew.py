"""Runs many searches in step, so that one request holds a row for each."""

from collections.abc import Hashable, Iterator

import numpy as np

from extractlab.attacks.trees.descent import RowDescent
from extractlab.attacks.trees.ledger import MOST_ROWS, Row
from extractlab.attacks.trees.mending import Mender
from extractlab.attacks.trees.rules import Floats

MOST_PASSES = 32  # over the wrong rows for one request. A rule that needs no query makes room for more
PLAIN_COLUMNS = 2  # a row that differs from the anchor in more gets a wider tolerance


class Crew:
    """The running searches. A new row and those asked for its sake are a family, with one at a time."""

    def __init__(self, mender: Mender) -> None:
        self.mender, self.ledger = mender, mender.ledger
        self.running: dict[int, Iterator[Row | None]] = {}  # by family
        self._families, self._distances = np.zeros(MOST_ROWS, np.intp), np.zeros(MOST_ROWS)
        self._claims: dict[Hashable, RowDescent] = {}
        self._count = 0

    def advance(self, size: int) -> dict[Row, int]:
        """The rows that up to `size` searches need next, each with its family."""
        wanted: dict[Row, int] = {}
        for family in list(self.running):
            self._step(family, wanted)
        ledger = self.ledger
        for _ in range(MOST_PASSES):
            before = ledger.changes
            for place in self._nearest_wrong():
                family = int(self._families[place])
                if len(self.running) < size and family not in self.running and ledger.wrong[place]:
                    self.running[family] = RowDescent(self.mender, ledger.rows[place], self._claims).steps()
                    self._step(family, wanted)
            if ledger.changes == before or len(self.running) >= size:
                break
        return wanted

    def record(self, wanted: dict[Row, int], scores: Floats, tolerances: Floats) -> list[bool]:
        """Enter the answers, and say which are wrong. A row of the family 0 starts a new one."""
        space, rows, families = self.mender.space, list(wanted), np.array(list(wanted.values()))
        steps = np.abs(np.array(rows) - self.mender.anchor)
        away = (steps > 0).sum(axis=1)
        # The rounding errors of the rules add up in a row that meets many.
        places = self.ledger.record(rows, scores, tolerances * np.maximum(1, away / PLAIN_COLUMNS))
        sizes = [
            1 if is_category else max(1, len(each))
            for each, is_category in zip(space.values, space.categorical, strict=True)
        ]
        self._distances[places] = away + (steps / sizes).clip(max=1).mean(axis=1)
        self._families[places] = np.where(families, families, self._count + 1 + np.arange(len(rows)))
        self._count += len(rows)
        return self.ledger.wrong[places].tolist()

    def _step(self, family: int, wanted: dict[Row, int]) -> None:
        try:
            if (row := next(self.running[family])) is not None:
                wanted.setdefault(row, family)
        except StopIteration:
            del self.running[family]

    def _nearest_wrong(self) -> list[int]:
        """Each family's wrong row that is nearest to the anchor. Rows with the same error have one cause."""
        places = self.ledger.wrong.nonzero()[0]
        places = places[np.argsort(self._distances[places], kind="stable")]
        places = places[np.sort(np.unique(self._families[places], return_index=True)[1])]
        errors = (self.ledger.errors[places].sum(axis=1) / self.ledger.noise).round()
        return places[np.sort(np.unique(errors, return_index=True)[1])].tolist()
