"""Measures the driver's share of an extraction, and projects from it more workers and a larger network.

The attack runs in this process, and each task that an actor would get is timed in processor seconds. The
projection hands each batch of tasks to N workers in order, as Ray's executor does. It leaves out what Ray
and the network cost, so it is an upper bound. `--actors` then runs the attack on two real actors.
"""

import argparse
import heapq
import re
import resource
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from victims import CASES, FASHION_FOLDER, build, obstacle

from extractlab.attacks.cryptanalysis.extraction import run_extraction
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.attacks.recovery import Extraction
from extractlab.evaluation.alignment import align
from extractlab.evaluation.metrics import agreement, predict
from extractlab.executor import InProcessExecutor
from extractlab.rows.numbers import NUMBERS
from extractlab.seeds import generator
from extractlab.targets.oracle import Oracle
from extractlab.workflows.arguments import checked_box
from extractlab.workflows.extract.api import extract

WORKERS = (2, 8, 64)
PAPERS_WIDTHS = (3072, 256, 256, 256, 64, 10)
SCORED_BATCHES, BATCH_ROWS = 10, 10_000


class TimingExecutor(InProcessExecutor):
    """Keeps the seconds of each task, batch by batch."""

    def __init__(self) -> None:
        self.batches: list[list[float]] = []

    def map(
        self, function: Callable[..., Any], shared: Any, tasks: Sequence[Any], **options: Any
    ) -> list[Any]:
        seconds: list[float] = []
        self.batches.append(seconds)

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


def projection(widths: Sequence[int], result: Extraction, duals: int, whole: float, peak_gib: float) -> str:
    """Scale a run to the papers' network, on the assumption that its layers are no harder to see.

    The subspace takes a full normal for each neuron of layer 1, and a normal takes queries for each input.
    The rest takes dual points in step with the weights above layer 1. Each costs queries and memory in step
    with the width, and time in step with its square.
    """

    def ratio(size: Callable[[Sequence[int]], float]) -> float:
        return size(PAPERS_WIDTHS) / size(widths)

    normals, width = ratio(lambda each: each[0] * each[1]), ratio(lambda each: each[1])
    points = ratio(lambda each: sum(a * b for a, b in pairwise(each[1:])))
    subspace = next((stage for stage in result.stages if stage.name == "subspace"), None)
    if subspace is None or not duals:
        return "The run has no subspace or no dual points to project from."
    share = subspace.seconds / sum(stage.seconds for stage in result.stages)
    queries = subspace.queries * normals + (result.queries - subspace.queries) * points * width
    seconds = whole * (share * normals**2 + (1 - share) * points * width**2)
    return (
        f"Projected for {'-'.join(map(str, PAPERS_WIDTHS))}: {queries / 1e6:,.0f}M queries, "
        f"{duals * points:,.0f} dual points, {seconds / 3600:.1f} processor hours, "
        f"at most {peak_gib * points * width:.0f} GiB"
    )


def measure(name: str, arguments: argparse.Namespace) -> None:
    subject = build(name, arguments.seed, arguments.fashion_mnist, arguments.published)
    victim, bounds, messages = subject.victim, CASES[name].bounds, list[str]()
    frame = Frame.around(victim.input_dim, subject.examples, bounds and checked_box(bounds, victim.input_dim))
    oracle, executor = Oracle(victim.label, arguments.max_queries), TimingExecutor()
    settings, started = CryptanalysisSettings(arguments.seed), time.process_time()
    result = run_extraction(oracle, frame, executor, settings, None, messages.append)
    whole, peak_gib = (
        time.process_time() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    )
    source, labels = generator(arguments.seed, "benchmark"), []
    for _ in range(SCORED_BATCHES):
        unseen = NUMBERS.sample(BATCH_ROWS, victim.input_dim, subject.examples, source, bounds)
        labels.append(torch.stack([predict(result.model, unseen), predict(victim.logits, unseen)]))
    score = agreement(*torch.cat(labels, 1))
    found = ", ".join(
        f"{each.found} of {each.neurons}" for each in align(result.model, victim.network, unseen)
    )
    print(f"{name}: {result.status}, {result.queries:,} queries, {whole:.0f} s, {peak_gib:.1f} GiB")
    print(f"  agreement {score.rate:.3%} (most common label {score.majority_share:.0%}), neurons {found}")
    print("  " + ", ".join(f"{each.name} {each.queries:,} in {each.seconds:.0f} s" for each in result.stages))
    driver = whole - sum(map(sum, executor.batches))
    print(f"  the driver's share {driver / whole:.0%}, up to {max(map(len, executor.batches))} tasks at once")
    for count in WORKERS:
        seconds = driver + sum(makespan(batch, count) for batch in executor.batches)
        print(f"  projected speed-up with {count} workers: {whole / seconds:.2f}")
    duals = [
        int(count.replace(",", "")) for count in re.findall(r"([\d,]+) dual points", "\n".join(messages))
    ]
    print(f"  {projection(CASES[name].widths, result, max(duals, default=0), whole, peak_gib)}", flush=True)
    if arguments.actors:
        options = {"seed": arguments.seed, "max_queries": arguments.max_queries, "bounds": bounds}
        torch.set_num_threads(2)  # as by default on two cores: the driver has them while the actors wait
        started = time.perf_counter()
        again = extract(victim.label, victim.input_dim, inputs=subject.examples, workers=2, **options)
        seconds = time.perf_counter() - started
        torch.set_num_threads(1)
        print(f"  two actors: {again.queries:,} queries, {seconds:.0f} s, speed-up {whole / seconds:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["balanced", "digits"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-queries", type=int)
    parser.add_argument("--actors", action="store_true", help="also time two actors, from Ray's start on")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_FOLDER)
    parser.add_argument(
        "--published", type=Path, default=Path(), help="the folder of mnist's and cifar's files"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.cases:
        if reason := obstacle(name, arguments.fashion_mnist, arguments.published):
            print(f"{name} is skipped: {reason}")
            continue
        with torch.no_grad():
            measure(name, arguments)


if __name__ == "__main__":
    main()
