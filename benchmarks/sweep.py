"""Times a distillation sweep against the bare training of its students, divided by the cores.

The clock starts with the first trial, so Ray's start-up and the teacher's training are left out, and stops
when the report is written and tracked. It needs idle cores.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ray

from extractlab.evaluation.batches import LARGEST_BATCH
from extractlab.models.training import one_thread
from extractlab.progress import Progress
from extractlab.runtime import ray_session
from extractlab.tune.reading import read_spec
from extractlab.workflows.runner import BATCHES_PER_CORE
from extractlab.workflows.sweep.command import sweep_file
from extractlab.workflows.sweep.data import load_sweep_data
from extractlab.workflows.sweep.plan import SweepOptions

TARGET, SMALL_TARGET = 1.25, 1.0
EPOCHS, SMALL_EPOCHS = 60, 91  # a cnn should take several seconds, and an mlp has its default 1,000 steps
BARE_REPEATS = 3  # before the sweep, and again after it
SPEC = """
format_version: 1
kind: distillation
name: benchmark
data: {{name: digits}}
teacher: {{architecture: mlp-wide}}
proxy: {{architecture: cnn, recipe: {{epochs: 5}}}}
student: {{architecture: {student}, recipe: {{epochs: {epochs}}}}}
seeds: {seeds}
grids:
  - {{defense: [ads, ads-c], strength: [0.35, 1, 3, 10]}}
"""


@one_thread()
def bare_seconds(path: Path) -> list[float]:
    """Of training one student on one core, with no oracle, defense, scoring, Ray or MLflow."""
    spec = read_spec(path)
    data = load_sweep_data(spec)
    student, seconds = spec.student.blueprint(data.train.inputs), []
    for seed in range(1 + BARE_REPEATS):
        started = time.perf_counter()
        student.fit(data.train.x, data.train.y, data.classes, seed)
        seconds.append(time.perf_counter() - started)
    return seconds[1:]  # the first one also loads parts of PyTorch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, help="of each student")
    parser.add_argument("--small", action="store_true", help="96 mlp students, in place of 24 cnn ones")
    options = parser.parse_args()
    student, seeds, target = ("mlp", 12, SMALL_TARGET) if options.small else ("cnn", 3, TARGET)
    epochs = options.epochs or (SMALL_EPOCHS if options.small else EPOCHS)
    with tempfile.TemporaryDirectory() as name, ray_session(), Progress() as progress:
        folder = Path(name)
        os.chdir(folder)
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        (path := folder / "sweep.yaml").write_text(
            SPEC.format(student=student, epochs=epochs, seeds=list(range(seeds)))
        )
        cores, bare = int(ray.cluster_resources()["CPU"]), bare_seconds(path)
        sweep_file(path, SweepOptions(out=folder / "out"), progress)
        ended = time.time()
        bare += bare_seconds(path)
        files = list((folder / "out/trials").glob("*.json"))
        ends = [file.stat().st_mtime for file in files]
        attacks = [json.loads(file.read_bytes())["seconds"] for file in files]
    # A batch ends at once, and each of its students has a share of its time.
    size = min(LARGEST_BATCH, math.ceil(len(files) / (BATCHES_PER_CORE * cores))) if options.small else 1
    started = min(end - size * seconds for end, seconds in zip(ends, attacks, strict=True))
    ideal = len(files) * statistics.median(bare) / cores
    ratio = (ended - started) / ideal
    print(f"{len(files)} trials on {cores} cores; one bare training takes {statistics.median(bare):.2f} s")
    print(f"Bare training divided by the cores:       {ideal:6.1f} s")
    print(f"Queries and training within the trials:   {sum(attacks) / cores:6.1f} s")
    print(f"Scoring, Tune, MLflow and idle workers:   {max(ends) - started - sum(attacks) / cores:6.1f} s")
    print(f"Report:                                   {ended - max(ends):6.1f} s")
    print(f"Sweep / bare: {ratio:.2f} (target: at most {target})")
    sys.exit(ratio > target)


if __name__ == "__main__":
    main()
