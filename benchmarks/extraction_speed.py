"""Times the label-only attack. Each figure is a ratio to a baseline that is timed in the same run."""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from statistics import median

import numpy as np
import torch
from victims import CASES, build

import extractlab
from extractlab.actors import ray_executor
from extractlab.attacks.cryptanalysis.arrays import Draws
from extractlab.attacks.cryptanalysis.boundary.duals import Observations
from extractlab.attacks.cryptanalysis.boundary.known_neurons import KnownNeurons
from extractlab.attacks.cryptanalysis.boundary.precision import FLOAT64_NOISE, OraclePrecision
from extractlab.attacks.cryptanalysis.boundary.walk import SearchSpace, WalkTask, walk
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.layers.geometry import Geometry
from extractlab.attacks.cryptanalysis.layers.inputs import LayerInputs
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings, WalkSettings
from extractlab.attacks.cryptanalysis.signatures.rows import find_rows
from extractlab.attacks.cryptanalysis.workers import Workers
from extractlab.models.victim import Victim
from extractlab.runtime import ray_session
from extractlab.targets.oracle import Oracle

PUBLISHED_QUERIES, BATCH_ROWS = 39_700_000, 2048
SETTINGS = CryptanalysisSettings()
GROWTH = 10  # of the number of duals
TASK_QUERIES = 10**8  # more than any task needs, so that none is cut short


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that `work` holds in tensors at once. Resident memory is too coarse for a few megabytes."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def whole(victim: Victim, arguments: argparse.Namespace) -> None:
    batch = np.random.default_rng(arguments.seed).normal(size=(BATCH_ROWS, victim.input_dim))
    batches = -(-arguments.baseline_queries // BATCH_ROWS)
    started = time.perf_counter()
    for _ in range(batches):
        victim.label(batch)
    baseline, started = time.perf_counter() - started, time.perf_counter()
    result = extractlab.extract(victim.label, victim.input_dim, seed=arguments.seed)
    seconds = time.perf_counter() - started
    print(f"Whole extraction ({result.status}, {result.queries:,} queries): {seconds:.1f} s")
    print(f"  the victim alone, on {batches * BATCH_ROWS:,} queries: {baseline:.1f} s")
    print(f"  ratio {seconds / baseline:.2f} (target: at most 1)")


def clustering(victim: Victim, arguments: argparse.Namespace) -> None:
    shared, parts = _shared(victim), list[Observations]()
    while sum(len(part.duals) for part in parts) < GROWTH * arguments.duals:
        parts.append(walk(shared, _task(arguments.seed, len(parts)), Oracle(victim.label)))
        if not len(parts[-1].duals):
            raise RuntimeError("A walk found no dual point.")
    found, seconds, peaks = Observations.join(parts), [], []
    for count in (arguments.duals, GROWTH * arguments.duals):
        some = Observations(
            found.duals[:count], found.segments[: len(found.segments) * count // len(found.duals)]
        )
        work = partial(_cluster, some, arguments.seed)
        rows = work()
        seconds.append(median(timed(work) for _ in range(arguments.repeats)))
        peaks.append(peak_bytes(work))
        print(
            f"Clustering {count:,} duals into {rows} rows: {seconds[-1]:.2f} s, {peaks[-1] / 2**20:.1f} MiB"
        )
    print(f"  time ratio {seconds[1] / seconds[0]:.1f} (target: at most 15)")
    print(f"  memory ratio {peaks[1] / peaks[0]:.1f} (target: at most 12)")


def actors(victim: Victim, arguments: argparse.Namespace) -> None:
    shared, seconds = _shared(victim), []
    tasks = [_task(arguments.seed, index) for index in range(arguments.tasks)]
    with ray_session():
        for workers in (1, 2):
            with ray_executor(workers) as executor:
                limits = [TASK_QUERIES] * len(tasks)
                work = partial(
                    executor.map, walk, shared, tasks, oracle=Oracle(victim.label), max_queries=limits
                )
                # The first pass waits for every actor to start.
                duals = sum(len(found.duals) for found in work())
                seconds.append(median(timed(work) for _ in range(arguments.repeats)))
            print(f"{len(tasks)} walks, {duals:,} duals, workers={workers}: {seconds[-1]:.2f} s")
    print(f"  speed-up {seconds[0] / seconds[1]:.2f} (target: at least 1.6)")


def _cluster(observations: Observations, seed: int) -> int:
    """The first layer's rows from scratch, with every dual as a seed. Returns how many are solid."""
    inputs = LayerInputs.first(
        observations, torch.zeros_like(observations.duals.inferred), Draws(seed), SETTINGS
    )
    seeds = torch.arange(len(inputs.numbers)).flip(0)
    return find_rows(
        inputs.signatures(),
        inputs.ends(),
        (),
        seeds,
        SETTINGS.rows,
        first=True,
        noisy=inputs.is_noisy,
        grouping=SETTINGS.signatures,
        workers=Workers.here(),
    )[1]


def _shared(victim: Victim) -> tuple[SearchSpace, KnownNeurons, WalkSettings]:
    """What the walks of a first round share."""
    basis = torch.eye(victim.input_dim, dtype=torch.float64)
    space = SearchSpace(Frame.around(victim.input_dim, None, None), OraclePrecision(FLOAT64_NOISE), basis)
    return space, Geometry().known_neurons(SETTINGS.walk), SETTINGS.walk


def _task(seed: int, index: int) -> WalkTask:
    settings = SETTINGS.rounds
    return WalkTask((seed, index), settings.most_walkers, settings.steps, settings.near_scales)


def main() -> None:
    parts = {part.__name__: part for part in (whole, clustering, actors)}
    untrained = [name for name, case in CASES.items() if not (case.data or case.file)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--case", choices=untrained, default="balanced", help="the targets are for balanced")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--baseline-queries", type=int, default=PUBLISHED_QUERIES)
    parser.add_argument("--duals", type=int, default=1000, help="the smaller of the two numbers to cluster")
    parser.add_argument("--tasks", type=int, default=8, help="walks for the actors to share")
    parser.add_argument("--repeats", type=int, default=3, help="of clustering and actors; the median counts")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    victim = build(arguments.case, arguments.seed).victim
    print(f"Case {arguments.case}, seed {arguments.seed}, {os.cpu_count()} cores")
    with torch.no_grad():
        for name in arguments.only:
            parts[name](victim, arguments)


if __name__ == "__main__":
    main()
