"""One trial: an attack on a defended victim, scored into a row of results.csv."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from extractlab.analysis.results import Row
from extractlab.analysis.scoring import Agreement, agreement, predict, random_agreement, served_quality, share
from extractlab.data.dataset import Dataset
from extractlab.defenses.defense import DefendedApi, Defense
from extractlab.defenses.penalty import Penalty
from extractlab.distillation.attackers import ATTACKERS, distil
from extractlab.models.victim import Victim
from extractlab.oracle import Oracle

# Enough for a student, which is never near 100%. On wide inputs, more would take longer than its training.
STUDENT_RANDOM_ROWS = 10_000


@dataclass(frozen=True)
class Arena:
    """What all the trials of an audit share."""

    victim: Victim
    penalty: Penalty
    queries: Tensor  # (n, d): the attackers' own rows
    evaluation: Dataset
    seed: int  # of the random inputs, which are the same for every copy


@dataclass(frozen=True)
class Trial:
    attack: str
    defense: Defense
    seed: int

    @property
    def name(self) -> str:
        return f"{self.attack}_{self.defense.name}_{self.defense.strength:g}_seed{self.seed}"


@dataclass(frozen=True)
class Attempt:
    """What an attack came away with, and what it spent."""

    copy: Callable[[Tensor], Tensor]
    on_random: Agreement
    queries: int
    seconds: float
    labels_changed: int = 0
    status: str = ""


def run_distillation(arena: Arena, trial: Trial) -> Row:
    started = time.perf_counter()
    api = DefendedApi(arena.victim.logits, arena.penalty, trial.defense)
    oracle = Oracle(api, max_queries=len(arena.queries))
    student = distil(ATTACKERS[trial.attack], oracle, arena.queries, arena.victim.classes, trial.seed)
    seconds = time.perf_counter() - started
    on_random = random_agreement(student, arena.victim, arena.queries, arena.seed, STUDENT_RANDOM_ROWS)
    return score(arena, trial, Attempt(student, on_random, oracle.queries, seconds, api.labels_changed))


def score(arena: Arena, trial: Trial, attempt: Attempt) -> Row:
    x, y = arena.evaluation.x, arena.evaluation.y
    logits = arena.victim.logits(x)
    served = trial.defense(logits, arena.penalty(x))
    quality = served_quality(served, logits, y)
    victim_labels, copy_labels = logits.argmax(dim=1), predict(attempt.copy, x)
    on_rows = agreement(copy_labels, victim_labels)
    return Row(
        attack=trial.attack,
        defense=trial.defense.name,
        strength=trial.defense.strength,
        seed=trial.seed,
        queries=attempt.queries,
        victim_accuracy=share(victim_labels == y),
        served_accuracy=quality.accuracy,
        student_accuracy=share(copy_labels == y),
        agreement=on_rows.rate,
        majority_share=on_rows.majority_share,
        random_agreement=attempt.on_random.rate,
        random_majority_share=attempt.on_random.majority_share,
        served_kl=quality.kl,
        calibration_error=quality.calibration_error,
        low_confidence_share=quality.low_confidence_share,
        labels_changed=attempt.labels_changed
        + int((served.probabilities.argmax(dim=1) != victim_labels).sum()),
        status=attempt.status,
        seconds=round(attempt.seconds, 3),
    )
