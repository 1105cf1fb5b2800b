"""Groups runs so that they take less time. Each gives what it would have given alone."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from extractlab.attacks.budgets import is_fine_budget
from extractlab.attacks.interface import Knowledge
from extractlab.evaluation.runs import Run
from extractlab.models.joint_training import is_small

# Fewer small students take only seconds, and keep a line each on Tune's table. Larger batches gain no more.
FEWEST_BATCHED, LARGEST_BATCH = 16, 18


def batches(runs: Sequence[Run], knowledge: Knowledge, wanted: int) -> list[list[Run]]:
    """The `runs`, each alone or, if they are trials of small students, in about `wanted` batches.

    An attack that works in rounds passes each smaller budget that ends one, so those trials become one run.
    """
    alone, by_budget, by_attack = [], defaultdict(list), defaultdict(list)
    small = knowledge.rows is not None and is_small(knowledge.student, knowledge.rows.numel())
    for run in runs:
        if not run.budgets and small and run.attack.trains_jointly():
            by_budget[tuple(run.steps)].append(run)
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
    places = {run.name: place for place, run in enumerate(runs)}
    return sorted(found, key=lambda batch: places[batch[0].name])
