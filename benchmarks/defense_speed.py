"""Times a defended ResNet batch against its three bare forward passes, and each defense's own arithmetic."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from extractlab.defenses.hashing import input_keys
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import Penalty
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.registry import make_defense, usual_defenses
from extractlab.defenses.signals import Signals
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.victim import Victim
from extractlab.rows.pictures import Image, Pictures

TARGET = 1.1
CIFAR, CLASSES, SERVED_ROWS = Image(3, 32, 32), 10, 4096
ADS_C = make_defense("ads-c", 3)
RELAXED = make_defense("ads-c", 3, gate=0.9, enforcement=0.9, min_strength=0.05, input_step=1)


def timed(work: Callable[[], object]) -> float:
    """In CPU seconds, which on one thread are wall seconds less the waiting for a busy machine."""
    started = time.process_time()
    work()
    return time.process_time() - started


def resnet_batch(rows: int, repeats: int) -> float:
    """Returns the larger of the two median ratios. Weights do not change the time, so they are random."""
    x = torch.randint(256, (rows, CIFAR.size)).float()
    teacher, plus, minus = (
        Blueprint(name, Pictures(CIFAR)).build(x, CLASSES, seed).eval()
        for seed, name in enumerate(("resnet56", "resnet20", "resnet20"))
    )
    pipeline = Pipeline(
        Victim(teacher, "ResNet-56").logits, UNDEFENDED, Penalty(plus, minus, 1e-3), b"benchmark"
    )
    jobs = [lambda: [network(x) for network in (teacher, plus, minus)]]
    jobs += [partial(pipeline.behind(defense).serve, x) for defense in (ADS_C, RELAXED)]
    rounds = [[timed(job) for job in jobs] for _ in range(repeats + 1)][1:]  # the first one warms up
    print(f"Three bare passes over {rows} images: {median(each[0] for each in rounds):.2f} s")
    medians = []
    for column, defense in enumerate((ADS_C, RELAXED), start=1):
        ratios = [each[column] / each[0] for each in rounds]
        medians.append(median(ratios))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"ads-c {defense.variant}: {medians[-1]:.2f} times that ({spread}). The target is {TARGET}.")
    return max(medians)


def arithmetic() -> None:
    images = torch.randint(256, (SERVED_ROWS, CIFAR.size), dtype=torch.uint8)
    seconds = timed(lambda: input_keys(images, b"benchmark"))
    print(f"\nKeys of {SERVED_ROWS:,} images: {1000 * seconds:.0f} ms\n")
    keys, batches = input_keys(images, b"benchmark"), []
    for classes in (10, 100, 1000):
        logits, penalty, proxy = 5 * torch.randn(3, SERVED_ROWS, classes, dtype=torch.float64)
        batches.append(Signals(logits, penalty, (logits + proxy / 5).softmax(dim=1), keys))
    print(f"| ms for {SERVED_ROWS:,} rows | 10 classes | 100 | 1,000 |\n|---|---|---|---|")
    for defense in {each.name: each for each in (UNDEFENDED, ADS_C, *usual_defenses())}.values():
        cells = (f"{1000 * min(timed(partial(defense, each)) for _ in range(2)):,.0f}" for each in batches)
        print(f"| {defense.name} | {' | '.join(cells)} |")


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    worst = resnet_batch(arguments.rows, arguments.repeats)
    arithmetic()
    return int(worst > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
