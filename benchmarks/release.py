"""Runs an audit with this code and with an earlier commit, and compares their times and their prices.

Any further arguments go to both audits, such as --model and --data with absolute paths. The default is the
demo. An audit uses every core, so the two take turns. Exits with 1 on a miss.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT, RELEASE = Path(__file__).parents[1], "b8b2644"
STEPS_PER_DOUBLING, MOST_STEPS = 4, 2  # of a budget, by which a price may lie above the earlier one
SAMPLE_SECONDS = 0.5


def audit(code: Path, folder: Path, arguments: list[str]) -> tuple[float, float, dict]:
    """The seconds and the processor seconds of an audit by the package in `code`, and its prices."""
    environment = {k: v for k, v in os.environ.items() if k not in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI")}
    subprocess.run([sys.executable, "-m", "compileall", "-q", code / "extractlab"], check=True)
    command = [sys.executable, "-m", "extractlab", "audit", *arguments, "--out", "audit"]
    folder.mkdir()
    started, used = time.perf_counter(), {}
    # Ray ends its workers without waiting for them, so their time is sampled while they live.
    with psutil.Popen(command, cwd=folder, env=environment | {"PYTHONPATH": str(code)}) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                for each in [process, *process.children(recursive=True)]:
                    with suppress(psutil.Error):
                        used[each.pid] = sum(each.cpu_times()[:2])
            time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        sys.exit(f"The audit ended with status {process.returncode}.")
    prices = json.loads((folder / "audit/summary.json").read_text())["prices"]
    queries = {(each["serving"], each["goal"]): each["queries"] for each in prices}
    return time.perf_counter() - started, sum(used.values()), queries


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--commit", default=RELEASE, help="the earlier commit")
    parser.add_argument("--most-time", type=float, default=1.0, help="as a ratio of processor times")
    parser.add_argument("--keep", type=Path, help="a new folder in which both audits stay")
    options, arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run(["git", "archive", "-o", scratch / "code.tar", options.commit], cwd=ROOT, check=True)
        with tarfile.open(scratch / "code.tar") as archive:
            archive.extractall(scratch / "code", filter="data")
        (folder := options.keep or scratch).mkdir(parents=True, exist_ok=True)
        wall_before, used_before, before = audit(scratch / "code", folder / "before", arguments)
        wall, used, now = audit(ROOT, folder / "now", arguments)
    print(f"Time: {wall:.0f} s against {wall_before:.0f} s, {wall / wall_before:.2f} times")
    print(f"Processor time: {used:.0f} s against {used_before:.0f} s, {used / used_before:.2f} times")
    passed = used <= options.most_time * used_before
    for key, queries in now.items():
        line = f"{' '.join(key):<28}{queries or '-':>9}"
        if earlier := before.get(key):
            steps = round(STEPS_PER_DOUBLING * math.log2(queries / earlier)) if queries else math.inf
            line += f"  was {earlier}: {steps:+} steps"
            passed &= steps <= MOST_STEPS
        print(line)
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
