"""Measures what the driver spends on a sweep of trivial trials, and how that grows with ten times as many.

Each size runs in a process of its own, through the code of a real sweep: Tune, the trials' files and MLflow.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path
from types import SimpleNamespace

import psutil

from extractlab.attacks.interface import Knowledge
from extractlab.attacks.students.soft import Soft
from extractlab.evaluation.experiment import Experiment
from extractlab.evaluation.result import DEFENSE_COLUMNS, Result, write_results
from extractlab.evaluation.runs import Outcome, Run, Trial
from extractlab.evaluation.store import Store
from extractlab.progress import Progress
from extractlab.runtime import ray_session
from extractlab.tracking.runs import tracked_run
from extractlab.workflows.runner import Runner

TARGET = 12
COUNTS = {"seed": 0, "queries": 1, "max_queries": 1, "labels_changed": 0}
TEXTS = {"attack": "soft", "defense": "none", "status": "", "worst_class": "", "variant": ""}
RESULT = Result.from_row(dict.fromkeys(DEFENSE_COLUMNS, 0.0) | COUNTS | TEXTS)


@dataclass(frozen=True)
class Cost:
    seconds: float
    driver_seconds: float  # of processor time
    peak_bytes: int
    added_bytes: int  # to the driver's peak by the trials


def measure(trials: int) -> Cost:
    class Instant(Experiment):
        """An experiment whose trials take no time. Defined here, it reaches the workers by value."""

        def carry_out(self, runs: Sequence[Run], _: object) -> Outcome:
            return Outcome((), {trial.name: RESULT for run in runs for trial in run.trials})

    with tempfile.TemporaryDirectory() as name, ray_session(), Progress() as progress:
        os.chdir(folder := Path(name))
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        with tracked_run("sweep", "scale", "scale") as run:
            resident, started, used = (
                psutil.Process().memory_info().rss,
                time.perf_counter(),
                time.process_time(),
            )
            store = Store(
                Instant(SimpleNamespace(reference_rows=None), Knowledge(1, 2)), folder, DEFENSE_COLUMNS
            )
            ended = Runner(store, run, progress).on_tune(
                [Run.of_trial(Soft(), Trial(f"trial{n}", n, 1)) for n in range(trials)]
            )
            assert not ended.failures, ended.failures
            write_results(list(ended.results.values()), DEFENSE_COLUMNS, folder / "results.csv")
        seconds, driver_seconds = time.perf_counter() - started, time.process_time() - used
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, driver_seconds, peak, peak - resident)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100, help="the smaller sweep's")
    sizes = [factor * parser.parse_args().trials for factor in (1, 10)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        small, large = costs = list(pool.map(measure, sizes))
    for size, cost in zip(sizes, costs, strict=True):
        print(
            f"{size:,} trials: {cost.seconds:.1f} s. The driver used {cost.driver_seconds / size:.3f} s of "
            f"processor time a trial, and {cost.peak_bytes / 2**20:,.0f} MiB, of which the trials added "
            f"{cost.added_bytes / 2**20:,.0f}."
        )
    ratios = {field.name: getattr(large, field.name) / getattr(small, field.name) for field in fields(Cost)}
    print(f"Ten times the trials (target: at most {TARGET}):")
    print("\n".join(f"  {name}: {ratio:.1f}" for name, ratio in ratios.items()))
    sys.exit(max(ratios.values()) > TARGET)


if __name__ == "__main__":
    main()
