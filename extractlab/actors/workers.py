"""The two kinds of actor."""

import torch

from extractlab.cryptanalysis.signs import Annealed, Replica, SignProblem, anneal
from extractlab.cryptanalysis.walk import Terrain, Walked, WalkTask, walk
from extractlab.oracle import Answer


class DualPointWorker:
    """Walks the decision boundary, querying its own copy of the oracle."""

    def __init__(self, answer: Answer, device: str) -> None:
        self._answer, self._device = answer, _available(device)

    def walk(self, terrain: Terrain, task: WalkTask) -> Walked:
        return walk(self._answer, terrain.to(self._device), task)


class SignReplica:
    """Runs replicas of the sign search. It never sees the oracle."""

    def __init__(self, device: str) -> None:
        self._device = _available(device)

    def anneal(self, problem: SignProblem, replica: Replica) -> Annealed:
        return anneal(problem.to(self._device), replica)


def _available(device: str) -> str:
    """Ray shows an actor only the GPU that it was given, whatever the driver's is numbered."""
    return "cuda" if device.startswith("cuda") and torch.cuda.is_available() else "cpu"
