"""Measures the driver's share of an extraction, and projects from it the speed-up with more workers.

The attack runs in this process, and each task that an actor would get is timed in processor seconds. The
projection hands each batch of tasks to N workers in order, as Ray's executor does. It leaves out what Ray
and the network cost, so it is an upper bound.
"""

import argparse
import heapq
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from victims import CASES, FASHION_FOLDER, build, obstacle

from extractlab.attacks.cryptanalysis.extraction import run_extraction
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.executor import InProcessExecutor
from extractlab.targets.oracle import Oracle
from extractlab.workflows.arguments import checked_box

WORKERS = (8, 64)


class TimingExecutor(InProcessExecutor):
    """Keeps the seconds of each task, batch by batch."""

    def __init__(self) -> None:
        self.walks: list[list[float]] = []
        self.searches: list[list[float]] = []

    def map(
        self, function: Callable[..., Any], shared: Any, tasks: Sequence[Any], **options: Any
    ) -> list[Any]:
        seconds: list[float] = []
        (self.walks if "oracle" in options else self.searches).append(seconds)

        def timed(*arguments: Any) -> Any:
            started = time.process_time()
            result = function(*arguments)
            seconds.append(time.process_time() - started)
            return result

        return super().map(timed, shared, tasks, **options)


def makespan(seconds: Sequence[float], workers: int) -> float:
    free = [0.0] * workers
    for task in seconds:
        heapq.heapreplace(free, free[0] + task)
    return max(free)


def measure(name: str, arguments: argparse.Namespace) -> str:
    subject = build(name, arguments.seed, arguments.fashion_mnist, arguments.published)
    victim, bounds = subject.victim, CASES[name].bounds
    frame = Frame.around(victim.input_dim, subject.examples, bounds and checked_box(bounds, victim.input_dim))
    oracle, executor = Oracle(victim.label, arguments.max_queries), TimingExecutor()
    started = time.process_time()
    with torch.no_grad():
        result = run_extraction(
            oracle, frame, executor, CryptanalysisSettings(arguments.seed), None, lambda _: None
        )
    whole, batches = time.process_time() - started, [*executor.walks, *executor.searches]
    walks, searches = (sum(map(sum, kind)) for kind in (executor.walks, executor.searches))
    driver = whole - walks - searches
    speed_ups = [whole / (driver + sum(makespan(batch, count) for batch in batches)) for count in WORKERS]
    cells = [
        f"`{name}`",
        f"{result.status}, {result.queries / 1e6:.2f}M",
        f"{whole:.0f}",
        *(f"{part / whole:.0%}" for part in (driver, walks, searches)),
        max(map(len, executor.walks), default=0),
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
