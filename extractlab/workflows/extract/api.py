"""`extractlab.extract`: check the arguments, choose an executor, and run the attack."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from extractlab.actors import ray_executor
from extractlab.attacks.cryptanalysis import extraction
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.attacks.fitting.extraction import run_fitting
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.interface import Workspace
from extractlab.attacks.recovery import Extraction
from extractlab.errors import InputError
from extractlab.executor import Executor, InProcessExecutor
from extractlab.models.architectures.stages import shape_of
from extractlab.runtime import ray_session
from extractlab.targets.meter import metering
from extractlab.targets.oracle import Answer, Oracle
from extractlab.workflows.arguments import (
    checked_box,
    checked_count,
    checked_device,
    checked_image,
    checked_inputs,
    checked_probabilities,
    checked_reads,
)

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
    reads: str = "labels",
    image: tuple[int, int, int] | None = None,
    architecture: nn.Module | None = None,
) -> Extraction:
    """Copy a classifier: a ReLU or Leaky ReLU network from its labels, or any from its probabilities.

    `label` maps an (n, input_dim) float64 NumPy array to n integer labels or, with `reads="probabilities"`,
    to (n, K) probabilities. It is never sent more than
    `max_queries` rows, nor a row outside `bounds`, which is (low, high): numbers, or one per feature.
    `inputs` are example rows that set the centre and scale of the search, N(0, 1) without them.
    `workers` is the number of Ray actors for dual points or replicas; 0 runs in this process. They take
    GPUs if Ray has any, and `device` is where this process computes.
    `cross_layer=False` leaves out the handling of neurons that never switch, for comparison.
    With probabilities, `image` is (channels, height, width) if a row is a picture, channel by channel, so
    that convolutions are tried too. The attacker is told the layers of `architecture`, a module for
    flat rows.
    """
    granted = architecture is not None
    if checked_reads(reads, cross_layer, granted) == "probabilities":
        checked = _checked(label, input_dim, seed, max_queries, bounds, inputs, workers, device)
        return _fitted(label, checked, image, architecture)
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
    given = _checked(label, input_dim, seed, max_queries, bounds, inputs, workers, device)
    settings = replace(settings or CryptanalysisSettings(), seed=given.seed)
    frame = Frame.around(given.input_dim, given.examples, given.box).to(given.device)
    progress = progress or (lambda _: None)
    with metering(folder) as meter, local_executor(given.workers, progress) as executor, torch.no_grad():
        oracle = Oracle(label, given.max_queries, meter=meter)
        return extraction.run_extraction(oracle, frame, executor, settings, folder, progress)


@dataclass(frozen=True)
class _Arguments:
    input_dim: int
    seed: int
    max_queries: int | None
    box: tuple[Tensor, Tensor] | None
    examples: Tensor | None
    workers: int
    device: torch.device


def _checked(
    label: object,
    input_dim: int,
    seed: int,
    max_queries: int | None,
    bounds: Bounds | None,
    inputs: ArrayLike | None,
    workers: int,
    device: str,
) -> _Arguments:
    if not callable(label):
        raise InputError(f"`label` must be a function from rows to labels, not {type(label).__name__}.")
    input_dim = checked_count("input_dim", input_dim, 1)
    return _Arguments(
        input_dim,
        checked_count("seed", seed, 0),
        None if max_queries is None else checked_count("max_queries", max_queries, 0),
        None if bounds is None else checked_box(bounds, input_dim),
        None if inputs is None else checked_inputs(inputs, input_dim),
        checked_count("workers", workers, 0),
        checked_device(device),
    )


def _fitted(answer: Answer, given: _Arguments, image: object, architecture: nn.Module | None) -> Extraction:
    """The copy from probabilities."""
    granted = None
    if architecture is not None:
        if not isinstance(architecture, nn.Module):
            raise InputError(f"`architecture` must be a torch.nn.Module, not {type(architecture).__name__}.")
        network = copy.deepcopy(architecture).to("cpu", torch.float64).eval()
        try:
            granted = shape_of(network, network, given.input_dim)
        except RuntimeError as error:
            raise InputError(
                f"`architecture` must take flat rows of {given.input_dim} values, as it would "
                f"after an nn.Unflatten: {error}"
            ) from error
    picture = (
        checked_image(image, given.input_dim) if image is not None else granted.image if granted else None
    )
    space = InputSpace.around(given.input_dim, given.examples, given.box, picture)
    with local_executor(given.workers, lambda _: None) as executor:
        oracle, workspace = (
            Oracle(partial(checked_probabilities, answer), given.max_queries),
            Workspace(executor, str(given.device)),
        )
        return run_fitting(oracle, space, given.seed, workspace, granted)


@contextmanager
def local_executor(workers: int, progress: Callable[[str], None]) -> Iterator[Executor]:
    """The executor for a local model: that many Ray actors, or this process for 0."""
    if not workers:
        yield InProcessExecutor()
        return
    with ray_session(), ray_executor(workers, progress) as executor:
        yield executor
