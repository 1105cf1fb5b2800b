"""Groups runs so that they take less time. Each gives what it would have given alone."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from extractlab.attacks.budgets import is_fine_budget
from extractlab.attacks.interface import Knowledge, Watch, Workspace
from extractlab.evaluation.experiment import Experiment
from extractlab.evaluation.runs import Outcome, Run
from extractlab.models.joint_training import is_small
from extractlab.models.training import best_device, one_thread

# Fewer small students take only seconds, and keep a line each on Tune's table. Larger batches gain no more.
FEWEST_BATCHED, LARGEST_BATCH = 16, 18


def batches(runs: Sequence[Run], knowledge: Knowledge, wanted: int) -> list[list[Run]]:
    """The `runs`, each alone or, if they are trials of small students, in about `wanted` batches.

    The curves of small students go together if they have the same steps.
    An attack that works in rounds passes each smaller budget that ends one, so those trials become one run.
    """
    alone = []
    by_budget, by_attack, curves = (defaultdict[object, list[Run]](list) for _ in range(3))
    small = knowledge.rows is not None and is_small(knowledge.student, knowledge.rows.numel())
    for run in runs:
        if small and run.attack.trains_jointly():
            (curves if run.budgets else by_budget)[tuple(run.steps)].append(run)
        elif not run.budgets and run.attack.incremental and all(map(is_fine_budget, run.steps)):
            by_attack[run.attack, run.serving, run.seeds].append(run)
        else:
            alone.append([run])
    found = alone + [
        [replace(each[0], trials=tuple(trial for run in each for trial in run.trials))]
        for each in by_attack.values()
    ]
    together = sum(map(len, by_budget.values()))
    size = min(LARGEST_BATCH, math.ceil(together / wanted)) if together >= FEWEST_BATCHED else 1
    found += (
        each[start : start + size] for each in by_budget.values() for start in range(0, len(each), size)
    )
    for alike in curves.values():
        size = max(1, LARGEST_BATCH // len(alike[0].seeds))
        found += (alike[start : start + size] for start in range(0, len(alike), size))
    places = {run.name: place for place, run in enumerate(runs)}
    return sorted(found, key=lambda batch: places[batch[0].name])


def batch_name(batch: Sequence[Run]) -> str:
    """A name that no run has, unless the batch is that run alone."""
    first = batch[0]
    others = len(batch) - 1 if first.budgets else len(batch) * len(first.steps) - 1
    return first.name + (f"_and_{others}_more" if others else "")


@dataclass(frozen=True)
class Finished:
    """What a worker returns. Tune's table and TensorBoard show its numbers, which are of the last trial."""

    outcome: Outcome
    processor_seconds: float
    queries: int | None = None
    student_accuracy: float | None = None
    agreement: float | None = None


@one_thread()  # a trial has reserved one core
def carry_out_batch(experiment: Experiment, batch: Sequence[Run], watch: Watch) -> Finished:
    """What a worker does. It is in this module so that workers need not import the report's libraries."""
    started = time.process_time()
    outcome = experiment.carry_out(batch, Workspace(device=best_device(), watch=watch))
    seconds = time.process_time() - started
    if not outcome.results:
        return Finished(outcome, seconds)
    *_, last = outcome.results.values()
    return Finished(outcome, seconds, last.queries, last.student_accuracy, last.agreement)
