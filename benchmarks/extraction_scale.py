"""Measures the driver's share of an extraction, and projects from it the speed-up with more workers.

The attack runs in this process, and each task that an actor would get is timed in processor seconds. The
projection hands each batch of tasks to N workers in order, as the real crew does. It leaves out what Ray and
the network cost, so it is an upper bound.
"""

import argparse
import heapq
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from victims import CASES, FASHION_FOLDER, build, obstacle

from extractlab.attacks.cryptanalysis.extraction import attack
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.settings import Settings
from extractlab.attacks.cryptanalysis.signs import Annealed, Replica, SignProblem, anneal
from extractlab.attacks.cryptanalysis.walk import Terrain, Walked, WalkTask, walk
from extractlab.targets.oracle import Answer, Oracle
from extractlab.workflows.arguments import checked_box

WORKERS = (8, 64)
Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass(frozen=True)
class TimingCrew:
    """Keeps the seconds of each task, batch by batch."""

    answer: Answer
    walks: list[list[float]] = field(default_factory=list)
    searches: list[list[float]] = field(default_factory=list)

    def walk(self, terrain: Terrain, tasks: Sequence[WalkTask]) -> list[Walked]:
        return _timed(partial(walk, self.answer, terrain), tasks, self.walks)

    def anneal(self, problem: SignProblem, replicas: Sequence[Replica]) -> list[Annealed]:
        return _timed(partial(anneal, problem), replicas, self.searches)


def _timed(work: Callable[[Task], Result], tasks: Sequence[Task], batches: list[list[float]]) -> list[Result]:
    results = []
    batches.append([])
    for task in tasks:
        started = time.process_time()
        results.append(work(task))
        batches[-1].append(time.process_time() - started)
    return results


def makespan(seconds: Sequence[float], workers: int) -> float:
    free = [0.0] * workers
    for task in seconds:
        heapq.heapreplace(free, free[0] + task)
    return max(free)


def measure(name: str, arguments: argparse.Namespace) -> str:
    subject = build(name, arguments.seed, arguments.fashion_mnist, arguments.published)
    victim, bounds = subject.victim, CASES[name].bounds
    frame = Frame.around(victim.input_dim, subject.examples, bounds and checked_box(bounds, victim.input_dim))
    oracle, crew = Oracle(victim.label, arguments.max_queries), TimingCrew(victim.label)
    started = time.process_time()
    with torch.no_grad():
        result = attack(oracle, frame, crew, Settings(arguments.seed), None, lambda _: None)
    whole, batches = time.process_time() - started, [*crew.walks, *crew.searches]
    walks, searches = (sum(map(sum, kind)) for kind in (crew.walks, crew.searches))
    driver = whole - walks - searches
    speed_ups = [whole / (driver + sum(makespan(batch, count) for batch in batches)) for count in WORKERS]
    cells = [
        f"`{name}`",
        f"{result.status}, {result.queries / 1e6:.2f}M",
        f"{whole:.0f}",
        *(f"{part / whole:.0%}" for part in (driver, walks, searches)),
        max(map(len, crew.walks), default=0),
        *(f"{ratio:.2f}" for ratio in (*speed_ups, whole / driver)),
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["balanced", "digits"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-queries", type=int)
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_FOLDER)
    parser.add_argument("--published", type=Path, default=Path(), help="the folder of the case cifar")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    titles = ["Case", "Result", "Seconds", "Driver", "Walks", "Sign search", "Most walk tasks in a round"]
    titles += [*(f"{count} workers" for count in WORKERS), "Only the driver left"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name in arguments.cases:
        print(
            obstacle(name, arguments.fashion_mnist, arguments.published) or measure(name, arguments),
            flush=True,
        )


if __name__ == "__main__":
    main()
