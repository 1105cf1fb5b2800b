"""Time and memory of loading each format, with ten times the rows against the rows themselves.

The larger tables of 50 mixed columns are also loaded by pandas, in the same run.

Each load runs in a fresh process. Time is CPU time, and memory is the rise of the peak resident size.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import PIL.Image
import psutil

from extractlab.data.loading import load_data

GROWTH = 10
TARGET = 12
PANDAS_TIME, PANDAS_MEMORY = 1.3, 2
FEATURES = 64
CLASSES = 10
WARM_UP_ROWS = 20
MB = 1e6


def table(rows: int) -> pd.DataFrame:
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, FEATURES)).round(6)).add_prefix("f")
    return frame.assign(label=[f"class {row % CLASSES}" for row in range(rows)])


def mixed_table(rows: int) -> pd.DataFrame:
    """50 columns: real numbers, some with gaps, whole numbers, booleans, categories, an id and the labels."""
    rng, words = np.random.default_rng(0), np.array([f"kind {k}" for k in range(200)], object)
    columns: dict[str, object] = {f"real{k}": rng.normal(size=rows).round(4) for k in range(15)}
    columns |= {
        f"gaps{k}": np.where(rng.random(rows) < 0.1, np.nan, rng.random(rows).round(3)) for k in range(5)
    }
    columns |= {f"count{k}": rng.integers(5000, size=rows) for k in range(12)}
    columns |= {f"flag{k}": rng.random(rows) < 0.3 for k in range(4)}
    columns |= {f"text{k}": words[rng.integers(5 + 16 * k, size=rows)] for k in range(12)}
    return pd.DataFrame(
        columns | {"ref": [f"r{k}" for k in range(rows)], "label": rng.integers(2, size=rows)}
    )


def images(rows: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(rows, 32, 32, 3), dtype=np.uint8)


def write_npz(path: Path, rows: int) -> None:
    np.savez(path, x=images(rows), y=np.arange(rows) % CLASSES)


def write_folder(path: Path, rows: int) -> None:
    for row, pixels in enumerate(images(rows)):
        (folder := path / str(row % CLASSES)).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(pixels).save(folder / f"{row}.jpg")


# By file name: the smaller number of rows, and how to write it.
FORMATS: dict[str, tuple[int, Callable[[Path, int], object]]] = {
    "images.npz": (6_000, write_npz),
    "table.csv": (10_000, lambda path, rows: table(rows).to_csv(path, index=False)),
    "decimal-commas.csv": (10_000, lambda path, rows: table(rows).to_csv(path, sep=";", decimal=",")),
    "mixed.csv": (100_000, lambda path, rows: mixed_table(rows).to_csv(path, index=False)),
    "mixed.parquet": (100_000, lambda path, rows: mixed_table(rows).to_parquet(path)),
    "table.parquet": (20_000, lambda path, rows: table(rows).to_parquet(path)),
    "jpeg-folder": (1_000, write_folder),
}


def ours(path: Path) -> int:
    return len(load_data(path).rows)


def with_pandas(path: Path) -> int:
    return len(pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path))


def measure(warm_up: Path, path: Path, rows: int, load: Callable[[Path], int] = ours) -> tuple[float, float]:
    """Seconds and bytes. The first load pays for imports, which would flatter the ratios."""
    load(warm_up)
    before, start = psutil.Process().memory_info().rss, time.process_time()
    found = load(path)
    seconds = time.process_time() - start
    assert found == rows
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["extractlab.data.loading"])
    print("| Format | Rows | Seconds | Ratio | MB | Ratio |\n|---|---|---|---|---|---|")
    worst, beside_pandas = 0.0, {}
    for name in arguments.only:
        rows, write = FORMATS[name]
        sizes = (rows, GROWTH * rows)
        with tempfile.TemporaryDirectory() as scratch, context.Pool(1, maxtasksperchild=1) as pool:
            paths = {size: Path(scratch) / f"{size}-{name}" for size in (WARM_UP_ROWS, *sizes)}
            for size, path in paths.items():
                write(path, size)
            runs = [
                [pool.apply(measure, (paths[WARM_UP_ROWS], paths[size], size)) for size in sizes]
                for _ in range(arguments.repeats)
            ]
            large = (paths[WARM_UP_ROWS], paths[sizes[1]], sizes[1], with_pandas)
            theirs = [pool.apply(measure, large) for _ in range(arguments.repeats * name.startswith("mixed"))]
        (t, m), (big_t, big_m) = ([median(run[k][j] for run in runs) for j in (0, 1)] for k in (0, 1))
        print(
            f"| `{name}` | {sizes[0]:,} → {sizes[1]:,} | {t:.3f} → {big_t:.2f} | {big_t / t:.1f} "
            f"| {m / MB:.1f} → {big_m / MB:.0f} | {big_m / m:.1f} |",
            flush=True,
        )
        worst = max(worst, big_t / t, big_m / m)
        if theirs:
            beside_pandas[name] = big_t / median(t for t, _ in theirs), big_m / median(m for _, m in theirs)
    for name, (seconds, memory) in beside_pandas.items():
        print(
            f"\n{name}: {seconds:.2f} times pandas' time (target: {PANDAS_TIME}), and {memory:.2f} times its "
            f"memory (target: {PANDAS_MEMORY})"
        )
    print(f"\nThe largest ratio is {worst:.1f}. The target is at most {TARGET}.")
    return int(worst > TARGET or any(t > PANDAS_TIME or m > PANDAS_MEMORY for t, m in beside_pandas.values()))


if __name__ == "__main__":
    sys.exit(main())
