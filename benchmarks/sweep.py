"""Times a distillation sweep against the bare training of its students, divided by the cores.

The clock starts with the first trial, so Ray's start-up and the teacher's training are left out, and stops
when the report is written and tracked. It needs idle cores.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ray

from extractlab.models.training import one_thread
from extractlab.progress import Progress
from extractlab.runtime import ray_session
from extractlab.tune.reading import read_spec
from extractlab.workflows.sweep.command import sweep_file
from extractlab.workflows.sweep.data import load_sweep_data
from extractlab.workflows.sweep.plan import SweepOptions

TARGET = 1.25
BARE_REPEATS = 3  # before the sweep, and again after it
SPEC = """
format_version: 1
kind: distillation
name: benchmark
data: {{name: digits}}
teacher: {{architecture: mlp-wide}}
proxy: {{architecture: cnn, recipe: {{epochs: 5}}}}
student: {{architecture: cnn, recipe: {{epochs: {epochs}}}}}
seeds: [0, 1, 2]
grids:
  - {{defense: [ads, ads-c], strength: [0.35, 1, 3, 10]}}
"""


@one_thread()
def bare_seconds(path: Path) -> list[float]:
    """Of training one student on one core, with no oracle, defense, scoring, Ray or MLflow."""
    spec = read_spec(path)
    data = load_sweep_data(spec)
    student, seconds = spec.student.blueprint(data.train.image), []
    for seed in range(1 + BARE_REPEATS):
        started = time.perf_counter()
        student.fit(data.train.x, data.train.y, data.classes, seed)
        seconds.append(time.perf_counter() - started)
    return seconds[1:]  # the first one also loads parts of PyTorch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--epochs", type=int, default=60, help="of each student: it should take several seconds"
    )
    epochs = parser.parse_args().epochs
    with tempfile.TemporaryDirectory() as name, ray_session(), Progress() as progress:
        folder = Path(name)
        os.chdir(folder)
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        (path := folder / "sweep.yaml").write_text(SPEC.format(epochs=epochs))
        cores, bare = int(ray.cluster_resources()["CPU"]), bare_seconds(path)
        sweep_file(path, SweepOptions(out=folder / "out"), progress)
        ended = time.time()
        bare += bare_seconds(path)
        files = list((folder / "out/trials").glob("*.json"))
        ends = [file.stat().st_mtime for file in files]
        attacks = [json.loads(file.read_bytes())["seconds"] for file in files]
    started = min(end - seconds for end, seconds in zip(ends, attacks, strict=True))
    ideal = len(files) * statistics.median(bare) / cores
    ratio = (ended - started) / ideal
    print(f"{len(files)} trials on {cores} cores; one bare training takes {statistics.median(bare):.2f} s")
    print(f"Bare training divided by the cores:       {ideal:6.1f} s")
    print(f"Queries and training within the trials:   {sum(attacks) / cores:6.1f} s")
    print(f"Scoring, Tune, MLflow and idle workers:   {max(ends) - started - sum(attacks) / cores:6.1f} s")
    print(f"Report:                                   {ended - max(ends):6.1f} s")
    print(f"Sweep / bare: {ratio:.2f} (target: at most {TARGET})")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
