"""How long an audit should take, from a few timed steps on this machine."""

import math
import os
import time
from dataclasses import replace

import torch

from extractlab.data.dataset import Dataset
from extractlab.models.blueprint import Blueprint
from extractlab.models.training import one_thread

TIMED_BATCHES = 4
START_SECONDS = 45  # Ray, its workers and the report
TRIAL_SECONDS = 1.0  # queries, scoring and tracking
ATTACK_SECONDS_PER_QUERY = 4e-5  # of the extraction's own work, for layers of a few dozen neurons


@one_thread()
def training_seconds(blueprint: Blueprint, rows: Dataset, classes: int) -> float:
    """For one network on one core, or on the GPU."""
    recipe, device = blueprint.recipe_for(len(rows)), "cuda" if torch.cuda.is_available() else "cpu"
    few = rows.take(torch.arange(min(len(rows), TIMED_BATCHES * recipe.batch_size)))
    ends: list[float] = []
    brief = replace(blueprint, recipe=replace(recipe, epochs=3, learning_rate=1e-4))
    brief.fit(few.x, few.y, classes, 0, device=device, progress=lambda *_: ends.append(time.perf_counter()))
    return min(ends[1] - ends[0], ends[2] - ends[1]) * recipe.epochs * len(rows) / len(few)


def expectation(
    students: int, training: float, answering: float, queries: int, seconds_per_row: float
) -> str:
    """`training` and `answering` are the seconds of one student, and of the victim on all rows."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    trials = math.ceil(students / cores) * (training + TRIAL_SECONDS)
    text = (
        f"Expect about {_duration(START_SECONDS + 2 * training + answering + trials)} for {students} students"
    )
    text += f" on {cores} cores"
    if queries:
        most = queries * (seconds_per_row + ATTACK_SECONDS_PER_QUERY)
        text += f", and about {_duration(most)} more if label-only extraction uses its whole budget"
    return text


def _duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes} minute{'s' * (minutes > 1)}"
