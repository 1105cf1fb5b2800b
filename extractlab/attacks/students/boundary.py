"""A student that makes up its own questions, on its own decision boundary. It needs no rows at all.

A label says most where the student is undecided. Finding such inputs costs no query, since the student is
searched and not the victim.
"""

import copy
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from extractlab.attacks.budgets import FIRST, fine_budgets
from extractlab.attacks.interface import Attack, Budgets, Knowledge, Snapshot, Workspace
from extractlab.attacks.soap import Soap
from extractlab.attacks.students.learner import SCALE_VALUES, Composed
from extractlab.attacks.students.student import made_up_rows
from extractlab.models.architectures.mlp import Standardise
from extractlab.models.training import check_finite, cosine
from extractlab.seeds import generator
from extractlab.targets.offers import Offer
from extractlab.targets.oracle import Oracle
from extractlab.targets.random_inputs import random_inputs

HIDDEN, BATCH, RATE, WARM_UP_STEPS = (64, 64), 256, 0.015, 5
DECAY = 20.0  # of the weights, over the root of the number of labels: the first few need it most
FEWEST_STEPS, MOST_STEPS, LABELS_PER_STEP = (
    20,
    150,
    40,
)  # of a round, which starts from the last one's weights
BISECTIONS = 4  # the student's boundary is too far from the victim's for more to help
UNGUIDED = 0.25  # the share of a round that is off the boundary, to find classes and regions that it lacks
NOISE = 0.4  # added to an attacker's own rows, in spreads, so that few rows give many different lines
SEARCH_SPREAD = 3.0  # while only one class is known, inputs are drawn this many times further out
MOST_VALUES = 2**25  # of the questions that it keeps for training: 128 MiB


class Boundary(Attack):
    name = "boundary"
    title = "Boundary learner"
    needs = (Offer.ANY_INPUT,)
    compares_defenses = False
    incremental = True

    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        student = _BoundaryStudent(knowledge, workspace.device)
        for _ in budgets:
            left = MOST_VALUES // knowledge.input_dim if oracle.remaining is None else oracle.remaining
            allowed = student.asked + left
            for total in (*fine_budgets(max(student.asked, FIRST - 1), allowed), allowed):
                while total > student.asked:
                    student.learn(oracle, total - student.asked)
                    workspace.watch({"queries": oracle.queries})
            yield Snapshot(Composed(student.scaling, copy.deepcopy(student.network)))


class _Network(nn.Module):
    """A ReLU network in which each layer is one matrix with its bias as the last row, as SOAP needs."""

    def __init__(self, widths: tuple[int, ...], source: torch.Generator) -> None:
        super().__init__()
        shapes = pairwise(widths)
        self.layers = nn.ParameterList(
            torch.randn(inputs + 1, outputs, generator=source) / (2 * inputs) ** 0.5
            for inputs, outputs in shapes
        )

    def forward(self, x: Tensor) -> Tensor:
        for depth, layer in enumerate(self.parameters()):
            x = torch.addmm(layer[-1], x.relu() if depth else x.to(layer), layer[:-1])
        return x


class _BoundaryStudent:
    """The student, and the questions that it has asked."""

    def __init__(self, knowledge: Knowledge, device: str) -> None:
        self._knowledge, self._source = knowledge, generator(knowledge.seed, "boundary")
        self._most = max(FIRST, MOST_VALUES // knowledge.input_dim)
        sample = max(2, SCALE_VALUES // knowledge.input_dim)
        rows = (
            made_up_rows(knowledge, min(sample, 2000)) if knowledge.rows is None else knowledge.rows[:sample]
        )
        self.scaling = Standardise(rows, torch.float32)
        self.network = _Network((knowledge.input_dim, *HIDDEN, knowledge.classes), self._source).to(device)
        self._optimiser, self._steps = Soap(self.network.parameters()), 0
        self._x = torch.zeros(0, knowledge.input_dim, device=device)
        self._y = torch.zeros(0, dtype=torch.int64, device=device)
        self.asked = 0

    def learn(self, oracle: Oracle, count: int) -> None:
        """Ask about up to `count` more inputs, and train on all the answers."""
        x = self._questions(min(count, self._most // 4))
        y, self.asked = oracle.labels(x), self.asked + len(x)
        self._x = torch.cat([self._x, self.scaling(x).to(self._x)])[-self._most :]
        self._y = torch.cat([self._y, y.to(self._y)])[-self._most :]
        self._train()

    def _draw(self, count: int, spread: float = 1.0) -> Tensor:
        """Inputs, (count, d), like the attacker's rows if it has any, and else random."""
        knowledge, centre = self._knowledge, self.scaling.centre
        x = random_inputs(count, knowledge.input_dim, knowledge.examples, self._source, knowledge.bounds)
        if (rows := knowledge.rows) is not None:
            x = rows[torch.randint(len(rows), (count,), generator=self._source)] + NOISE * (x - centre)
        x = centre + spread * (x - centre)
        return x if knowledge.bounds is None else x.clamp(*knowledge.bounds)

    @torch.no_grad()
    def _questions(self, count: int) -> Tensor:
        """Inputs, (count, d): most lie where the student's label changes, between two that were drawn."""
        if len(self._y.unique()) < 2:
            return self._draw(count, SEARCH_SPREAD if self.asked else 1.0)
        drawn = self._draw(max(2 * count, 512))
        labels = self._labels(drawn)
        # Every class is an end as often as any other, however rare it is.
        weights, guided = 1 / labels.bincount()[labels].double(), count - int(UNGUIDED * count)
        ends = torch.multinomial(weights, 8 * count, replacement=True, generator=self._source).view(2, -1)
        ends = ends[:, labels[ends[0]] != labels[ends[1]]][:, :guided]
        if not ends.shape[1]:
            return self._draw(count, SEARCH_SPREAD)
        near, far, label = drawn[ends[0]], drawn[ends[1]], labels[ends[0]]
        for _ in range(BISECTIONS):
            middle = (near + far) / 2
            same = (self._labels(middle) == label)[:, None]
            near, far = torch.where(same, middle, near), torch.where(same, far, middle)
        return torch.cat([(near + far) / 2, self._draw(count)])[:count]

    def _labels(self, x: Tensor) -> Tensor:
        return self.network(self.scaling(x)).argmax(dim=1).cpu()

    @torch.enable_grad()
    def _train(self) -> None:
        steps = min(MOST_STEPS, FEWEST_STEPS + len(self._y) // LABELS_PER_STEP)
        for step in range(steps):
            rows = torch.randint(len(self._y), (min(BATCH, 2 * len(self._y)),), generator=self._source)
            loss = cross_entropy(self.network(self._x[rows]), self._y[rows])
            self._steps += 1
            rate = RATE * cosine(step, steps) * min(1.0, self._steps / WARM_UP_STEPS)
            self._optimiser.step(loss, rate)
            for layer in self.network.parameters():
                layer.detach().mul_(1 - rate * DECAY / len(self._y) ** 0.5)
        check_finite(self.network)
