"""Runs the default audit and two extractions beside an earlier commit, with the same seeds.

An audit uses every core, so the two take turns. Their extractions run at the same time, on a core each.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from victims import build

ROOT, RELEASE = Path(__file__).parents[1], "22c5606"
CASES = ("balanced", "digits")
MOST_QUERIES, MOST_AUDIT_TIME = 1.05, 2.5  # as ratios to the earlier commit's
# It uses only the public function, so that it runs on any commit.
EXTRACT = """
import json, sys, time, numpy, torch, extractlab
torch.set_num_threads(1)
stored, extract = dict(numpy.load(sys.argv[1])), extractlab.extract
inputs, parts = stored.pop("inputs", None), list(stored.values())
def label(x):
    for weight, bias in zip(parts[:-2:2], parts[1:-2:2]):
        x = numpy.maximum(x @ weight.T + bias, 0)
    return (x @ parts[-2].T + parts[-1]).argmax(axis=1)
started = time.process_time()
result = extract(label, parts[0].shape[1], seed=int(sys.argv[2]), inputs=inputs)
print(json.dumps({"queries": result.queries, "seconds": time.process_time() - started}))
"""


def python(code: Path, folder: Path, *arguments: object) -> str:
    """Run Python in `folder` with the package in `code`, and return what it prints."""
    environment = {k: v for k, v in os.environ.items() if k not in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI")}
    environment["PYTHONPATH"] = str(code)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True, stderr=subprocess.DEVNULL)


def audits(sides: dict[str, Path], seeds: list[int], scratch: Path) -> bool:
    """Print the audits' times, and return whether those and the accuracies are within bounds."""
    seconds, within = dict.fromkeys(sides, 0.0), True
    for turn, seed in enumerate(seeds):
        accuracies = {}
        for side in reversed(sides) if turn % 2 else sides:
            (folder := scratch / f"{side}-{seed}").mkdir()
            started = time.perf_counter()
            python(sides[side], folder, "-m", "extractlab", "audit", "--seed", seed, "--out", "audit")
            seconds[side] += (took := time.perf_counter() - started)
            print(f"Default audit, seed {seed}, {side}: {took:.0f} s", flush=True)
            table = pd.read_csv(folder / "audit/results.csv")
            accuracies[side] = table.groupby(["attack", "defense", "strength"]).student_accuracy
        before = accuracies["before"]
        difference = (accuracies["now"].mean() - before.mean()).abs()
        within &= bool((difference <= before.max() - before.min()).all())
        print(f"  The mean accuracies differ by at most {100 * difference.max():.2f} points.")
    print(f"The audits take {seconds['now'] / seconds['before']:.2f} times as long.\n")
    return within and seconds["now"] <= MOST_AUDIT_TIME * seconds["before"]


def extractions(sides: dict[str, Path], case: str, seeds: list[int], scratch: Path) -> bool:
    """Print the ratios of queries and of processor time, and return whether the queries are within bounds."""
    runs = []
    for seed in seeds:
        subject, path = build(case, seed), scratch / f"{case}-{seed}.npz"
        inputs = {} if subject.examples is None else {"inputs": subject.examples.numpy()}
        np.savez(path, *(part.numpy() for part in subject.victim.network.state_dict().values()), **inputs)
        with ThreadPoolExecutor() as pool:
            pair = {
                side: pool.submit(python, code, scratch, "-c", EXTRACT, path, seed)
                for side, code in sides.items()
            }
        runs += ({"side": side, **json.loads(future.result())} for side, future in pair.items())
    totals = pd.DataFrame(runs).groupby("side").sum()
    queries, seconds = totals.loc["now"] / totals.loc["before"]
    print(f"{case}: {queries:.3f} times the queries, and {seconds:.2f} times the processor time", flush=True)
    return queries <= MOST_QUERIES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE, help="the earlier commit")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run(["git", "archive", "-o", scratch / "code.tar", options.commit], cwd=ROOT, check=True)
        with tarfile.open(scratch / "code.tar") as archive:
            archive.extractall(scratch / "code", filter="data")
        sides = {"before": scratch / "code", "now": ROOT}
        for code in sides.values():  # so that neither is timed while its modules are compiled
            python(code, scratch, "-m", "compileall", "-q", code / "extractlab")
        passed = [extractions(sides, case, options.seeds, scratch) for case in CASES]
        passed.append(audits(sides, options.seeds, scratch))
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
