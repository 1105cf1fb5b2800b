"""The two kinds of actor."""

from typing import Any

import ray
import torch

from extractlab.actors.tab import Tab
from extractlab.attacks.cryptanalysis.signs import Annealed, Replica, SignProblem, anneal
from extractlab.attacks.cryptanalysis.walk import Terrain, Walked, WalkTask, walk
from extractlab.targets.oracle import Answer


class SignReplica:
    """Runs replicas of the sign search. It never sees the oracle."""

    def __init__(self) -> None:
        # Ray shows an actor only the GPU that it was given, but shows all of them to one that has none.
        self._device = "cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu"

    def anneal(self, problem: SignProblem, replica: Replica) -> Annealed:
        return anneal(problem.to(self._device), replica)


class DualPointWorker(SignReplica):
    """Walks the decision boundary, querying its own copy of the oracle. It can stand in for a replica."""

    def __init__(self, answer: Answer) -> None:
        super().__init__()
        self._answer = answer

    def walk(self, terrain: Terrain, tab: Tab, **task: Any) -> Walked:
        """The task comes field by field, since Ray fetches only arguments from the object store."""
        return walk(tab.around(self._answer), terrain.to(self._device), WalkTask(**task))
