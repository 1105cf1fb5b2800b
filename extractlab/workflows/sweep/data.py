"""Who gets which rows in a distillation sweep. The test rows are disjoint from all the others."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.data.dataset import Data, Dataset, check_labels
from extractlab.data.loading import load_dataset
from extractlab.data.public.catalog import load_named
from extractlab.data.splits import apart
from extractlab.errors import InputError
from extractlab.models.image import Image
from extractlab.models.victim import Victim
from extractlab.seeds import generator
from extractlab.tune.distillation_spec import DataSpec, DistillationSweep
from extractlab.workflows.opening import open_for_sweep

MIN_ROWS = 2  # in each part: fewer have no spread to normalise by


@dataclass(frozen=True)
class SweepData:
    """The rows of a distillation sweep, by what they are used for."""

    name: str
    classes: int
    train: Dataset  # trains the teacher and, without its labels, is the attackers' queries
    proxy: Dataset  # the part of it that trains the proxy
    holdout: Dataset  # the rest of it, for the proxy's gradient
    test: Dataset  # scores the teacher and every student
    teacher: Victim | None  # where the sweep file gives one


def load_sweep_data(spec: DistillationSweep) -> SweepData:
    source, seed = spec.data, spec.setup_seed
    train, test = (
        load_named(source.name, source.root, source.download) if source.name else _split(source, seed)
    )
    teacher, classes = None, int(torch.cat([train.y, test.y]).max()) + 1
    if spec.teacher.model:
        teacher, matched = open_for_sweep(spec.teacher.model, Data(train, test))
        (train, test), classes = matched.parts, teacher.classes
    train = train.take(_shuffled(train, seed, "training rows")[: source.train_rows])
    test = test.take(_shuffled(test, seed, "test rows")[: source.test_rows])
    held = round(spec.holdout * len(train))
    if min(held, len(train) - held, len(test)) < MIN_ROWS:
        raise InputError(
            f"{train.name} gives {len(train) - held} rows for the proxy, {held} for the holdout and "
            f"{len(test)} for the test, and each needs {MIN_ROWS}. Give more rows, or change the shares."
        )
    check_labels(train, classes)
    proxy, holdout = (
        replace(train, x=train.x[rows], y=train.y[rows]) for rows in (slice(held, None), slice(held))
    )
    return SweepData(source.name or train.name, classes, train, proxy, holdout, test, teacher)


def check_fit(spec: DistillationSweep, data: SweepData) -> None:
    """Refuse networks that do not suit the data now, rather than after the teacher's training."""
    for role, network in (("teacher", spec.teacher), ("proxy", spec.proxy), ("student", spec.student)):
        if network.weights and not network.weights.is_file():
            raise InputError(f"There is no file at {network.weights}. Check {role}.weights.")
        try:
            network.blueprint(data.train.image)
        except InputError as error:
            raise InputError(f"{role}: {error} If the rows are pictures, give data.image.") from error


def _split(source: DataSpec, seed: int) -> tuple[Dataset, Dataset]:
    assert source.file
    data = load_dataset(source.file)
    if source.image:
        image = Image(**source.image.model_dump())
        if image.size != data.x.shape[1]:
            raise InputError(
                f"data.image has {image.size} values, but a row of {data.name} has {data.x.shape[1]}."
            )
        data = replace(data, image=image)
    order, test_rows = _shuffled(data, seed, "splits"), round(source.test_share * len(data))
    train, test = data.take(order[test_rows:]), data.take(order[:test_rows])
    return train.take(apart(train.x, test.x)), test


def _shuffled(data: Dataset, seed: int, purpose: str) -> Tensor:
    """A random order of the rows. Some sets are stored class by class, so their first rows are no sample."""
    return torch.randperm(len(data), generator=generator(seed, purpose))
