"""Who does the parallel work. The attack hands out tasks, and gets the same results from any crew."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from extractlab.attacks.cryptanalysis.signs import Annealed, Replica, SignProblem, anneal
from extractlab.attacks.cryptanalysis.walk import Terrain, Walked, WalkTask, walk
from extractlab.targets.oracle import Answer


class Crew(Protocol):
    """Results come back in the order of the tasks."""

    def walk(self, terrain: Terrain, tasks: Sequence[WalkTask]) -> list[Walked]: ...

    def anneal(self, problem: SignProblem, replicas: Sequence[Replica]) -> list[Annealed]: ...


@dataclass(frozen=True)
class LocalCrew:
    """Runs every task in this process."""

    answer: Answer

    def walk(self, terrain: Terrain, tasks: Sequence[WalkTask]) -> list[Walked]:
        return [walk(self.answer, terrain, task) for task in tasks]

    def anneal(self, problem: SignProblem, replicas: Sequence[Replica]) -> list[Annealed]:
        return [anneal(problem, replica) for replica in replicas]
