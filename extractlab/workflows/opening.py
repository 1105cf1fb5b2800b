"""Opens a user's model and data together, and names all that is wrong with either in one message."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from extractlab.data.dataset import Data, Dataset
from extractlab.data.loading import load_data
from extractlab.data.matching import match_features, match_labels
from extractlab.errors import InputError, RowsNeeded
from extractlab.evaluation.task import Task, TaskOptions
from extractlab.models.options import AS_STORED, ModelOptions
from extractlab.models.victim import Victim
from extractlab.workflows.models import open_model

TRIED_ROWS = 8


@dataclass(frozen=True)
class Sources:
    """What the user gave: paths, names or Python objects."""

    model: object = None
    data: object = None
    target: str | None = None
    options: ModelOptions = field(default_factory=ModelOptions)
    task: TaskOptions = field(default_factory=TaskOptions)


def open_sources(sources: Sources, *, labelled: bool = True) -> tuple[Victim, Data | None]:
    problems: list[str] = []
    data = victim = None
    if sources.data is not None:
        with _collecting(problems):
            data = load_data(sources.data, sources.target, labelled=labelled)
    elif sources.target is not None:
        problems.append("--target names a column of --data. Give both.")
    with _collecting(problems):
        try:
            victim = open_model(sources.model, sources.options, data.rows if data else None)
        except RowsNeeded:
            if not problems:  # or else rows were given, and what is wrong with them has been said
                raise
    if victim is not None and data is not None:
        with _collecting(problems):
            data = match_features(data, victim.feature_names)
            victim.check_inputs(scored_rows(data).x[:TRIED_ROWS], data.rows.name)
        if labelled:
            with _collecting(problems):
                data = match_labels(data, victim.classes, victim.class_names)
    if problems or victim is None:
        raise InputError(" Also: ".join(problems))
    return victim, data


def open_for_sweep(model: Path, data: Data) -> tuple[Victim, Data]:
    """A sweep file's model, which gets rows as they are stored, and the data in its columns and classes."""
    victim = open_model(model, AS_STORED, data.rows)
    data = match_features(data, victim.feature_names)
    for part in data.parts:
        victim.check_inputs(part.x, part.name)
    return victim, match_labels(data, victim.classes, victim.class_names)


def task_of(options: TaskOptions, data: Data, classes: int) -> Task:
    """The task, whose defaults follow from all the labelled rows, so that every command has the same."""
    return options.for_labels(torch.cat([part.y for part in data.parts]), classes)


def scored_rows(data: Data) -> Dataset:
    """The test pair where there is one, else all rows."""
    return data.rows if data.test is None else data.test


@contextmanager
def _collecting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        problems.append(str(error))
