"""Walkers for an endpoint. They mostly wait for it, so they are threads, not Ray actors.

They then share one budget and one rate limit, and the key never leaves this process.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

from extractlab.attacks.cryptanalysis.crew import LocalCrew
from extractlab.attacks.cryptanalysis.walk import Terrain, Walked, WalkTask, walk
from extractlab.models.training import one_thread


@dataclass(frozen=True)
class ThreadCrew(LocalCrew):
    workers: int
    interrupt: Callable[[], None]  # makes `answer` raise from then on

    def walk(self, terrain: Terrain, tasks: Sequence[WalkTask]) -> list[Walked]:
        if min(self.workers, len(tasks)) < 2:
            return super().walk(terrain, tasks)
        with one_thread(), ThreadPoolExecutor(self.workers) as pool:
            futures = [pool.submit(walk, self.answer, terrain, task) for task in tasks]
            try:
                for future in as_completed(futures):
                    future.result()
            except BaseException:  # Ctrl-C too: the others would go on querying to the end of their tasks
                self.interrupt()
                raise
        return [future.result() for future in futures]
