"""A student of the served labels, which no defense that keeps the label can affect."""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from extractlab.attacks.interface import Budgets, Knowledge, Snapshot, Workspace
from extractlab.attacks.students.student import MOST_VALUES, QueryPool, Student, TrainingSet
from extractlab.models.descent import Adam, Batch, cosine, minimise
from extractlab.models.training import check_finite
from extractlab.seeds import derive_seed, generator
from extractlab.targets.oracle import Oracle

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
        for student in _streamed_students(oracle, knowledge, workspace, len(budgets)):
            yield Snapshot(student)


def _streamed_students(
    oracle: Oracle, knowledge: Knowledge, workspace: Workspace, count: int
) -> Iterator[nn.Module]:
    """`count` copies of one student, each after it has learnt from all the labels that the oracle allows.

    The rows come in rounds that fit in memory and share the steps. Batches grow so that every row is used.
    """
    seed, source = derive_seed(knowledge.seed, "student"), generator(knowledge.seed, "student queries")
    shuffle, student = generator(seed, "batches"), None

    def batches(x: Tensor, sizes: list[int], steps: int) -> Iterator[Batch]:
        for index, size in enumerate(sizes):
            x = knowledge.sample(size, source) if index else x
            y, parts = oracle.labels(x), min(steps, math.ceil(size / BATCH))
            workspace.watch({"queries": oracle.queries})
            for step in range(steps):
                if step % parts == 0:
                    epoch = torch.randperm(size, generator=shuffle).to(x.device).tensor_split(parts)
                yield x[epoch[step % parts]], y[epoch[step % parts]]

    def learn(student: nn.Module | None, labels: int) -> nn.Module:
        rounds = min(labels, math.ceil(labels * knowledge.input_dim / MOST_VALUES))
        sizes = [labels // rounds + (index < labels % rounds) for index in range(rounds)]
        steps = math.ceil(min(MOST_STEPS, FEWEST_STEPS + labels // LABELS_PER_STEP) / rounds)
        first = knowledge.sample(sizes[0], source)
        network = student or knowledge.student.build(first, knowledge.classes, seed)
        minimise(
            lambda x, y: cross_entropy(network(x), y),
            Adam(network.parameters()),
            batches(first, sizes, steps),
            lambda step: RATE * cosine(step, rounds * steps),
        )
        check_finite(network)
        return network

    for _ in range(count):
        student = learn(student, oracle.remaining or 0)
        yield copy.deepcopy(student).eval()
