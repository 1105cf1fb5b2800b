"""A student of the served labels, which no defense that keeps the label can affect."""

import copy
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from extractlab.attacks.interface import Budgets, Knowledge, Snapshot, Workspace
from extractlab.attacks.students.student import MOST_VALUES, QueryPool, Student, TrainingSet
from extractlab.models.training import check_finite, cosine
from extractlab.seeds import derive_seed, generator
from extractlab.targets.oracle import Oracle
from extractlab.targets.random_inputs import random_inputs

FEWEST_STEPS, MOST_STEPS, LABELS_PER_STEP = 500, 8000, 10
BATCH = 256
RATE = 1e-2


class Hard(Student):
    name = "hard"
    title = "Student of labels"

    def training_sets(self, pool: QueryPool, knowledge: Knowledge, device: str) -> Iterator[TrainingSet]:
        while True:
            yield TrainingSet(*pool.ask())

    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        """Yield a student for each budget. Without rows, it streams random inputs, which may be millions."""
        if knowledge.rows is not None or None in budgets:
            yield from super().run(oracle, knowledge, budgets, workspace)
            return
        stream = _Stream(oracle, knowledge, workspace)
        for _ in budgets:
            yield Snapshot(stream.train(oracle.remaining or 0))


class _Stream:
    """Trains one student on ever more labels, in bounded memory and a bounded number of steps."""

    def __init__(self, oracle: Oracle, knowledge: Knowledge, workspace: Workspace) -> None:
        self._oracle, self._knowledge, self._watch = oracle, knowledge, workspace.watch
        self._seed = derive_seed(knowledge.seed, "student")
        self._shuffle = generator(self._seed, "batches")
        self._student: nn.Module | None = None
        self._draw = partial(
            random_inputs,
            dim=knowledge.input_dim,
            examples=knowledge.examples,
            source=generator(knowledge.seed, "student queries"),
            bounds=knowledge.bounds,
            schema=knowledge.schema,
        )

    def train(self, labels: int) -> nn.Module:
        """A copy of the student after `labels` more labels.

        The rows come in rounds, which share the steps. Batches grow where that is needed to use every row.
        """
        knowledge = self._knowledge
        rounds = min(labels, math.ceil(labels * knowledge.input_dim / MOST_VALUES))
        sizes = [labels // rounds + (index < labels % rounds) for index in range(rounds)]
        steps = math.ceil(min(MOST_STEPS, FEWEST_STEPS + labels // LABELS_PER_STEP) / rounds)
        x = self._draw(sizes[0])
        student = self._student = self._student or knowledge.student.build(x, knowledge.classes, self._seed)
        optimiser = torch.optim.Adam(student.parameters(), fused=True)
        for index, size in enumerate(sizes):
            x = self._draw(size) if index else x
            y, batches = self._oracle.labels(x), min(steps, math.ceil(size / BATCH))
            self._watch({"queries": self._oracle.queries})
            for step in range(steps):
                if step % batches == 0:
                    epoch = torch.randperm(size, generator=self._shuffle).to(x.device).tensor_split(batches)
                rows = epoch[step % batches]
                optimiser.param_groups[0]["lr"] = RATE * cosine(index * steps + step, rounds * steps)
                with torch.enable_grad():
                    cross_entropy(student(x[rows]), y[rows]).backward()
                optimiser.step()
                optimiser.zero_grad()
        check_finite(student)
        return copy.deepcopy(student).eval()
