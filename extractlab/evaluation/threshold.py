"""Lets an attacker on labels learn the decisions at the clients' threshold, which probabilities give away."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from extractlab.attacks.interface import Attack, Budgets, Knowledge, Snapshot, Workspace
from extractlab.evaluation.task import Task
from extractlab.targets.offers import Offer
from extractlab.targets.oracle import Oracle


def at_threshold(attack: Attack, task: Task) -> Attack:
    """`attack`, taking the `task`'s decisions for the labels. Unless those are served, it reads scores."""
    assert task.rule is not None
    shift = torch.zeros(2, dtype=torch.float64)
    shift[task.positive] = task.rule.log_odds

    class AtThreshold(type(attack)):  # type: ignore[misc]
        needs: ClassVar[tuple[Offer, ...]] = (*attack.needs, *[Offer.PROBABILITIES] * (not task.is_served))

        def run(
            self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
        ) -> Iterator[Snapshot]:
            def decide(rows: NDArray) -> Tensor:
                return task.decisions(oracle.probabilities(torch.from_numpy(rows)))

            decided = oracle if task.is_served else Oracle(decide, oracle.remaining)
            for snapshot in attack.run(decided, knowledge, budgets, workspace):
                # The copy's own boundary is where it is to cross the threshold.
                yield replace(snapshot, model=partial(_shifted, snapshot.model, shift))
                decided.max_queries = oracle.max_queries

    return AtThreshold()


def _shifted(model: Callable[[Tensor], Tensor], shift: Tensor, x: Tensor) -> Tensor:
    logits = model(x)
    return logits + shift.to(logits)
