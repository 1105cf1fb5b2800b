"""Runs the default audit as a user would, and prints its time, its memory and its headline results.

The baseline, timed in the same run, is the bare training of as many students, one after another.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil

SAMPLE_SECONDS = 1.0
BASELINE_STUDENTS = 5


def memory(process: psutil.Process) -> int:
    """Bytes held by a process and all its descendants. Shared pages count once where the system can tell."""
    total = 0
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            usage = each.memory_full_info()
            total += getattr(usage, "pss", usage.rss)
    return total


def run_audit(folder: Path, seed: int) -> tuple[float, int]:
    """Its seconds, and its peak memory in bytes."""
    command = [sys.executable, "-m", "extractlab", "audit", "--seed", str(seed), "--out", "audit"]
    environment = {k: v for k, v in os.environ.items() if k not in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI")}
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as audit:
        while audit.poll() is None:
            peak = max(peak, memory(audit))
            time.sleep(SAMPLE_SECONDS)
    if audit.returncode:
        sys.exit(f"The audit ended with status {audit.returncode}.")
    return time.perf_counter() - started, peak


def bare_student_seconds() -> float:
    # Imported after the audit: pages of PyTorch shared with this process would lower the audit's share.
    import torch

    from extractlab.data.public.catalog import load_digits
    from extractlab.data.splits import split
    from extractlab.models.architectures.blueprint import Blueprint
    from extractlab.models.training import Recipe, train

    torch.set_num_threads(1)
    pool, seconds = split(load_digits(), 0).pool, []
    for seed in range(BASELINE_STUDENTS):
        started = time.perf_counter()
        train(Blueprint().build(pool.x, 10, seed), pool.x, pool.y, Recipe.for_rows(len(pool)), seed)
        seconds.append(time.perf_counter() - started)
    return sorted(seconds)[len(seconds) // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--report", type=Path, help="where to keep a copy of report.html")
    arguments = parser.parse_args()
    seed = arguments.seed
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = run_audit(Path(folder), seed)
        table = pd.read_csv(Path(folder, "audit", "results.csv"))
        if arguments.report:
            shutil.copy(Path(folder, "audit", "report.html"), arguments.report)
    students, extraction = table[table.attack != "cryptanalytic"], table.iloc[-1]
    baseline = len(students) * bare_student_seconds()
    accuracy = students.groupby(["attack", "defense", "strength"]).student_accuracy.mean()
    print(f"Default audit, seed {seed}, {os.cpu_count()} cores")
    print(f"  time: {seconds:.0f} s, {seconds / baseline:.1f} times the bare training ({baseline:.0f} s)")
    print(f"  peak memory: {peak / 2**30:.2f} GiB")
    print(f"  victim accuracy: {extraction.victim_accuracy:.1%}")
    print(f"  labels changed by ADS-C: {table[table.defense == 'ads-c'].labels_changed.sum()}")
    for attack in ("soft", "hard"):
        undefended, strongest = (accuracy[attack, defense].iloc[-1] for defense in ("none", "ads-c"))
        print(f"  {attack} student: {undefended:.1%} undefended, {strongest:.1%} under the strongest ADS-C")
    print(
        f"  label-only copy: {extraction.status}, {extraction.queries:,} queries, {extraction.seconds:.0f} s"
    )
    print(
        f"  its agreement on random inputs: {extraction.random_agreement:.3%} "
        f"(most common label: {extraction.random_majority_share:.1%})"
    )


if __name__ == "__main__":
    main()
