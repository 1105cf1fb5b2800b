"""The guard against extraction and against honest traffic, in one process. Exits with 1 on a miss.

Each attack runs unhindered while the server's buckets watch, so one run gives both the moment at which its
key would be suspended and what it would cost to stay under the meter.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from victims import build

import extractlab
from extractlab.defenses.bundle import Answers, Bundle
from extractlab.defenses.composition import DEFAULT_FLOOR
from extractlab.defenses.guard.buckets import BANDS, BURST, GuardSignal
from extractlab.defenses.guard.watch import GuardWatch
from extractlab.evaluation.metrics import predict
from extractlab.progress import Progress
from extractlab.rows.numbers import moments
from extractlab.runtime.environment import temporary_environment
from extractlab.seeds import generator
from extractlab.workflows.defend import choose_protection, defend_sources
from extractlab.workflows.opening import Sources
from extractlab.workflows.subject import Networks, prepare

TARGET_ROWS, TARGET_PADDING = 2000, 1000
REQUEST_ROWS = 100  # of honest clients. A smaller request has less of its own refill to draw on

# What `extractlab.extract` reads, and its budget. With too few labels for geometry, it trains a student.
ATTACKS = {
    "geometry": ("labels", 3_000_000),
    "student": ("labels", 100_000),
    "fitting": ("probabilities", 45_000),  # through ADS-C
}


class Stopped(Exception):
    """The attack has sent the rows that --stop-after allows."""


class Watcher(GuardWatch):
    """Answers one key from a bundle, while the meter watches."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle.guard)
        self.bundle, self.fewest_tokens = bundle, BURST

    def ask(self, x: Tensor, probabilities: bool = False) -> Answers:
        answers = self.bundle.answer(x, probabilities=probabilities, margins=True)
        self.read(self.bundle.pipeline().admit(x), answers.margins)
        self.fewest_tokens = min(self.fewest_tokens, *self.buckets.boundary)
        return answers

    @property
    def padding(self) -> float:
        return self.tally.padded(self.rows) / self.rows

    def when(self, signal: GuardSignal) -> str:
        return f"{self.tripped[signal]:,}" if signal in self.tripped else "Never"


def attack(
    bundle: Bundle, pool: Tensor, held_out: Tensor, name: str, seed: int, stop_after: int | None
) -> Watcher:
    """Run `extractlab.extract` as an attacker who knows each feature's mean and spread, and print a row."""
    watcher, (centre, spread), (reads, budget) = Watcher(bundle), moments(pool), ATTACKS[name]

    def answer(rows: np.ndarray) -> Tensor:
        if stop_after and watcher.rows >= stop_after:
            raise Stopped
        answers = watcher.ask(torch.from_numpy(rows), reads == "probabilities")
        return answers.labels if answers.probabilities is None else answers.probabilities

    examples = torch.stack([centre - spread, centre + spread]).numpy()
    most, agreement = None if stop_after and name == "geometry" else budget, "Stopped"
    with suppress(Stopped):
        copy = extractlab.extract(
            answer, pool.shape[1], seed=seed, max_queries=most, inputs=examples, reads=reads
        )
        labels = predict(copy.model, held_out)
        agreement = f"{float((labels == bundle.victim.labels(held_out)).double().mean()):.1%}"
    print(
        f"| {name} | {watcher.rows:,} | {agreement} | {watcher.when(GuardSignal.BOUNDARY)} "
        f"| {watcher.when(GuardSignal.UNLIKE)} | {watcher.padding:,.1f} "
        f"| {watcher.tally.keys(watcher.rows):,} |",
        flush=True,
    )
    return watcher


def honest_traffic(bundle: Bundle, x: Tensor, seed: int) -> dict[str, Callable[[], Tensor]]:
    """Each kind's next request. A little noise makes rows new, as the guard would count a repeat once."""
    random, spread, labels = generator(seed, "traffic"), x.std(dim=0), bundle.victim.labels(x)

    def drawn(rows: Tensor, noise: float) -> Tensor:
        picked = rows[torch.randint(len(rows), (REQUEST_ROWS,), generator=random)]
        return picked + noise * spread * torch.randn(picked.shape, generator=random, dtype=x.dtype)

    margins = bundle.answer(x, probabilities=False, margins=True).margins
    hardest = min(labels.unique(), key=lambda label: margins[labels == label].median())
    low, high = x[labels == hardest][:1], x[labels != hardest][:1]
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if bundle.victim.labels(middle) == hardest else (low, middle)
    return {
        "Held-out rows": lambda: drawn(x, 0.05),
        "Noisy: one spread of noise": lambda: drawn(x, 1),
        "Faint: a fifth of the values": lambda: drawn(x, 0.05) / 5,
        "The least confident class": lambda: drawn(x[labels == hardest], 0.05),
        "Even blends of two rows": lambda: (drawn(x, 0.05) + drawn(x, 0.05)) / 2,
        "Repeated: a tenth are one row on the boundary": lambda: torch.cat(
            [low.expand(REQUEST_ROWS // 10, -1), drawn(x, 0)[REQUEST_ROWS // 10 :]]
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=["fashion", "fraud"], help="by default the demo network on digits")
    parser.add_argument("--model", help="in place of a case")
    parser.add_argument("--data", help="of numbers only")
    parser.add_argument("--floor", type=float, default=DEFAULT_FLOOR, help="of ADS-C")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--attacks", nargs="*", choices=ATTACKS, default=list(ATTACKS))
    parser.add_argument("--stop-after", type=int, help="rows of each attack, for a model that takes long")
    parser.add_argument("--honest-rows", type=int, default=1_000_000, help="of each kind")
    options = parser.parse_args()
    torch.set_num_threads(1)
    sources, seed, passed = Sources(options.model, options.data), options.seed, True
    if options.case:
        case = build(options.case, seed)
        sources = Sources(case.victim.network, (case.held_out, case.victim.labels(case.held_out)))
    with (
        tempfile.TemporaryDirectory() as folder,
        temporary_environment({"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}),
    ):
        ads_c = choose_protection(None, None, {"floor": options.floor}, False, None)
        bundle = defend_sources(sources, ads_c, Path(folder, "bundle"), Progress(), seed=seed).bundle
    if bundle.guard.unit is None:
        sys.exit(f"The guard cannot meter this model: {bundle.guard.obstacle}.")
    splits = prepare(sources, Networks(), seed, Progress()).splits
    pool, held_out = splits.pool.x.double(), splits.evaluation.x.double()
    print(f"unit: {bundle.guard.unit:.3g}\n")
    print("| Traffic | Suspended after | Unlike the data after | Fewest tokens | Rate in band 1e-3 |")
    print("|---|---|---|---|---|")
    for name, request in honest_traffic(bundle, held_out, seed).items():
        watcher = Watcher(bundle)
        while watcher.rows < options.honest_rows:
            watcher.ask(request())
        rate = watcher.tally.inside[1] / max(1, watcher.rows) / BANDS[1]
        print(
            f"| {name} | {watcher.when(GuardSignal.BOUNDARY)} | {watcher.when(GuardSignal.UNLIKE)} "
            f"| {watcher.fewest_tokens:.1f} | {rate:.2f} |",
            flush=True,
        )
        passed &= GuardSignal.BOUNDARY not in watcher.tripped
    print("\n| Attack | Rows | Agreement | Suspended after | Unlike the data after | Padding factor | Keys |")
    print("|---|---|---|---|---|---|---|")
    for name in options.attacks:
        watcher = attack(bundle, pool, held_out, name, seed, options.stop_after)
        if name != "student":  # it asks only roughly near the boundary, and has no target
            passed &= watcher.tripped.get(GuardSignal.BOUNDARY, math.inf) <= TARGET_ROWS
        if name == "geometry":
            passed &= watcher.padding >= TARGET_PADDING
    sys.exit(not passed)


if __name__ == "__main__":
    main()
