"""Runs the label-only attack on each case and seed, and prints what it cost and how good the copies are."""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor
from victims import CASES, DEFAULT_CASES, FASHION_FOLDER, Case, Subject, build, obstacle

import extractlab
from extractlab.attacks.recovery import StageCost
from extractlab.evaluation.alignment import LayerAlignment, align
from extractlab.evaluation.metrics import Agreement, agreement, predict
from extractlab.rows.numbers import NUMBERS
from extractlab.seeds import generator
from extractlab.targets.local import RANDOM_ROWS

FORMAT_VERSION = 1
BATCH_ROWS = 10_000


@dataclass(frozen=True)
class Run:
    case: str
    seed: int
    max_queries: int | None
    cross_layer: bool
    status: str
    reason: str
    queries: int
    seconds: float
    peak_bytes: int  # resident, of the whole process
    random_inputs: Agreement
    held_out: Agreement | None
    victim_accuracy: float | None
    widths: tuple[int, ...]
    row_error: float | None  # over the neurons that were found
    alignment: tuple[LayerAlignment, ...]
    stages: tuple[StageCost, ...]

    def total(self, field: str) -> int:
        return sum(getattr(layer, field) for layer in self.alignment)


def measure(
    name: str, seed: int, max_queries: int | None, cross_layer: bool, fashion: Path, published: Path
) -> Run:
    torch.set_num_threads(1)
    case, subject = CASES[name], build(name, seed, fashion, published)
    victim, queries = subject.victim, 0

    def label(x: np.ndarray) -> np.ndarray:
        nonlocal queries
        queries += len(x)
        return victim.label(x)

    started = time.perf_counter()
    result = extractlab.extract(
        label,
        victim.input_dim,
        seed=seed,
        max_queries=max_queries,
        bounds=case.bounds,
        inputs=subject.examples,
        cross_layer=cross_layer,
    )
    seconds = time.perf_counter() - started
    if result.queries != queries:
        raise RuntimeError(f"The attack reports {result.queries:,} queries, but it sent {queries:,}.")
    source = generator(seed, "benchmark")
    unseen = (_unseen(case, subject, source) for _ in range(RANDOM_ROWS // BATCH_ROWS))
    copied, true = zip(*((predict(result.model, x), predict(victim.logits, x)) for x in unseen), strict=True)
    on_random, on_rows = agreement(torch.cat(copied), torch.cat(true)), None
    if subject.held_out is not None:
        on_rows = agreement(predict(result.model, subject.held_out), predict(victim.logits, subject.held_out))
    refuted = result.status == "exact" and any(score and score.rate < 1 for score in (on_random, on_rows))
    layers = align(result.model, victim.network, _unseen(case, subject, source))
    return Run(
        case=name,
        seed=seed,
        max_queries=max_queries,
        cross_layer=cross_layer,
        status="wrongly called exact" if refuted else result.status,
        reason=result.reason,
        queries=queries,
        seconds=seconds,
        peak_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024),
        random_inputs=on_random,
        held_out=on_rows,
        victim_accuracy=subject.accuracy,
        widths=result.widths,
        row_error=max((layer.row_error for layer in layers if layer.row_error is not None), default=None),
        alignment=layers,
        stages=result.stages,
    )


def _unseen(case: Case, subject: Subject, source: torch.Generator) -> Tensor:
    return NUMBERS.sample(BATCH_ROWS, case.widths[0], subject.examples, source, case.bounds)


def describe(run: Run) -> str:
    held_out = f", held out {run.held_out.rate:.3%}" if run.held_out else ""
    error = "none" if run.row_error is None else f"{run.row_error:.1e}"
    found = " ".join(f"{layer.found}/{layer.neurons}" for layer in run.alignment)
    return (
        f"{run.case} seed {run.seed}: {run.status}, {run.queries:,} queries, "
        f"agreement {run.random_inputs.rate:.3%} (most common label {run.random_inputs.majority_share:.1%})"
        f"{held_out}, found {found}, wrong signs {run.total('wrong_signs')}, row error {error}, "
        f"{run.seconds:.0f} s{'' if run.status == 'exact' else f'. {run.reason}'}"
    )


def table(names: Sequence[str], runs: Sequence[Run], crashes: Counter[str]) -> str:
    rows = []
    for name in names:
        own = [run for run in runs if run.case == name]
        statuses = Counter(run.status for run in own) + Counter(crashed=crashes[name])
        errors = [np.inf if run.row_error is None else run.row_error for run in own]
        rows.append(
            {
                "Case": name,
                "Status": ", ".join(f"{count} {status}" for status, count in statuses.most_common()),
                "Queries": _cell([run.queries for run in own], max, ",.0f"),
                "Agreement": _cell([run.random_inputs.rate for run in own], min, ".3%"),
                "Most common label": _cell([run.random_inputs.majority_share for run in own], max, ".1%"),
                "Held-out agreement": _cell([run.held_out.rate for run in own if run.held_out], min, ".3%"),
                "Neurons found": _cell(
                    [run.total("found") / run.total("neurons") for run in own], min, ".1%"
                ),
                "Wrong signs": _cell([run.total("wrong_signs") for run in own], max, "g"),
                "Row error": _cell(errors, max, ".1e"),
                "Seconds": _cell([run.seconds for run in own], max, ".0f"),
                "GiB": _cell([run.peak_bytes / 2**30 for run in own], max, ".1f"),
            }
        )
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(values: Sequence[float], worst: Callable[[Sequence[float]], float], style: str) -> str:
    return f"{median(values):{style}} ({worst(values):{style}})" if values else "–"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=DEFAULT_CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--jobs", type=int, default=1, help="processes, of one thread each")
    parser.add_argument("--max-queries", type=int)
    parser.add_argument("--no-cross-layer", dest="cross_layer", action="store_false")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_FOLDER, help="the folder of idx files")
    parser.add_argument("--published", type=Path, default=Path(), help="for mnist and cifar")
    parser.add_argument("--out", type=Path, default=Path("runs/extraction.jsonl"), help="runs are appended")
    arguments = parser.parse_args()
    names, folders = [], (arguments.fashion_mnist, arguments.published)
    for name in arguments.cases:
        if reason := obstacle(name, *folders):
            print(f"{name} is skipped: {reason}")
        else:
            names.append(name)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    runs, crashes = [], Counter[str]()
    pool = ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    try:
        pending = {
            pool.submit(measure, name, seed, arguments.max_queries, arguments.cross_layer, *folders): (
                name,
                seed,
            )
            for name in names
            for seed in arguments.seeds
        }
        for future in as_completed(pending):
            name, seed = pending[future]
            if error := future.exception():
                traceback.print_exception(error)
                crashes[name] += 1
                fields = {"case": name, "seed": seed, "status": "crashed", "reason": repr(error)}
                print(f"{name} seed {seed}: crashed. {error!r}", flush=True)
            else:
                runs.append(future.result())
                fields = asdict(runs[-1])
                print(describe(runs[-1]), flush=True)
            with arguments.out.open("a") as file:
                print(json.dumps({"format_version": FORMAT_VERSION, **fields}), file=file)
    finally:
        pool.shutdown(cancel_futures=True)
    if names:
        print(f"\nMedian (worst) over {len(arguments.seeds)} seeds.\n\n{table(names, runs, crashes)}")
    sys.exit(1 if crashes else 0)


if __name__ == "__main__":
    main()
