"""What a replica saves by keeping freed memory, on a batch through ADS-C: python benchmarks/allocator.py"""

import time

import torch

from extractlab.defenses.penalty import Penalty
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.registry import DEFENSES
from extractlab.models.architectures.mlp import mlp
from extractlab.models.victim import Victim
from extractlab.serve.deployment import keep_freed_memory

WIDTHS, ROWS, REQUESTS = (64, 64, 64, 10), 4096, 100


def milliseconds(pipeline: Pipeline, x: torch.Tensor) -> float:
    """The processor time to answer one request."""
    started = time.process_time()
    for _ in range(REQUESTS):
        pipeline.serve(x.clone())
    return (time.process_time() - started) / REQUESTS * 1000


def main() -> None:
    torch.set_num_threads(1)
    victim, plus, minus = (mlp(WIDTHS, seed=seed, dtype=torch.float64).eval() for seed in range(3))
    pipeline = Pipeline(Victim(victim, "mlp").logits, penalty=Penalty(plus, minus, 0.1))
    pipeline, x = (
        pipeline.behind(DEFENSES["ads-c"](strength=3.0)),
        torch.rand(ROWS, WIDTHS[0], dtype=torch.float64),
    )
    print(f"With glibc's defaults: {milliseconds(pipeline, x):.1f} ms")
    keep_freed_memory()
    print(f"Keeping freed memory: {milliseconds(pipeline, x):.1f} ms")


if __name__ == "__main__":
    main()
