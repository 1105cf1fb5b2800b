"""`extractlab.extract`: check the arguments, choose an executor, and run the label-only attack."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from numpy.typing import ArrayLike

from extractlab.actors import ray_executor
from extractlab.attacks.cryptanalysis import extraction
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.attacks.recovery import Extraction
from extractlab.errors import InputError
from extractlab.executor import Executor, InProcessExecutor
from extractlab.runtime import ray_session
from extractlab.targets.meter import metering
from extractlab.targets.oracle import Answer, Oracle
from extractlab.workflows.arguments import checked_box, checked_count, checked_device, checked_inputs

Bounds = tuple[ArrayLike, ArrayLike]


def extract(
    label: Answer,
    input_dim: int,
    *,
    seed: int = 0,
    max_queries: int | None = None,
    bounds: Bounds | None = None,
    inputs: ArrayLike | None = None,
    workers: int = 0,
    device: str = "cpu",
    cross_layer: bool = True,
) -> Extraction:
    """Copy a ReLU or Leaky ReLU classifier from its labels alone.

    `label` maps an (n, input_dim) float64 NumPy array to n integer labels. It is never sent more than
    `max_queries` rows, nor a row outside `bounds`, which is (low, high): numbers, or one per feature.
    `inputs` are example rows that set the centre and scale of the search, N(0, 1) without them.
    `workers` is the number of Ray actors that collect dual points; 0 runs in this process. They take
    GPUs if Ray has any, and `device` is where this process computes.
    `cross_layer=False` leaves out the handling of neurons that never switch, for comparison.
    """
    return run_extraction(
        label,
        input_dim,
        seed=seed,
        max_queries=max_queries,
        bounds=bounds,
        inputs=inputs,
        workers=workers,
        device=device,
        settings=CryptanalysisSettings(cross_layer=bool(cross_layer)),
    )


def run_extraction(
    label: Answer,
    input_dim: int,
    *,
    seed: int = 0,
    max_queries: int | None = None,
    bounds: Bounds | None = None,
    inputs: ArrayLike | None = None,
    workers: int = 0,
    device: str = "cpu",
    settings: CryptanalysisSettings | None = None,
    folder: Path | None = None,
    progress: Callable[[str], None] | None = None,
) -> Extraction:
    """`extract`, which also keeps its rounds in `folder` and goes on from those that are there."""
    if not callable(label):
        raise InputError(f"`label` must be a function from rows to labels, not {type(label).__name__}.")
    input_dim, workers = checked_count("input_dim", input_dim, 1), checked_count("workers", workers, 0)
    max_queries = None if max_queries is None else checked_count("max_queries", max_queries, 0)
    settings = replace(settings or CryptanalysisSettings(), seed=checked_count("seed", seed, 0))
    box = None if bounds is None else checked_box(bounds, input_dim)
    examples = None if inputs is None else checked_inputs(inputs, input_dim)
    frame = Frame.around(input_dim, examples, box).to(checked_device(device))
    progress = progress or (lambda _: None)
    with metering(folder) as meter, local_executor(workers, progress) as executor, torch.no_grad():
        oracle = Oracle(label, max_queries, meter=meter)
        return extraction.run_extraction(oracle, frame, executor, settings, folder, progress)


@contextmanager
def local_executor(workers: int, progress: Callable[[str], None]) -> Iterator[Executor]:
    """The executor for a local model: that many Ray actors, or this process for 0."""
    if not workers:
        yield InProcessExecutor()
        return
    with ray_session(), ray_executor(workers, progress) as executor:
        yield executor
