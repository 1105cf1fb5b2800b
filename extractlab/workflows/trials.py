"""One trial: an attack on a defended victim, scored into a row of results.csv."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial

import torch
from torch import Tensor

from extractlab.analysis.results import Row
from extractlab.analysis.scoring import (
    Agreement,
    agreement,
    class_scores,
    predict,
    random_inputs,
    served_quality,
    share,
)
from extractlab.attacks.students.attackers import Means, distil
from extractlab.data.dataset import Dataset
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.pipeline import Pipeline, imitate
from extractlab.models.blueprint import Blueprint
from extractlab.models.training import best_device
from extractlab.models.victim import Victim
from extractlab.seeds import generator
from extractlab.targets.oracle import Oracle

# Enough for a student, which is never near 100%. On wide inputs, more would take longer than its training.
RANDOM_ROWS, FEWEST_RANDOM_ROWS, RANDOM_VALUES = 10_000, 500, 2**20


@dataclass(frozen=True)
class Arena:
    """What all the trials of an audit or a sweep share."""

    victim: Victim
    defender: Pipeline
    queries: Tensor  # (n, d): the attackers' own rows
    evaluation: Dataset
    seed: int  # of the random inputs, which are the same for every copy
    student: Blueprint = field(default_factory=Blueprint)
    picky: bool = False  # the victim fails on Gaussian inputs, so each feature is drawn from its own column
    random: Dataset = field(init=False)  # those inputs, with the victim's labels

    def __post_init__(self) -> None:
        dim = self.queries.shape[1]
        rows = min(RANDOM_ROWS, max(FEWEST_RANDOM_ROWS, RANDOM_VALUES // dim))
        source = generator(self.seed, "scoring")
        if self.picky:
            x = self.queries.gather(
                0, torch.randint(len(self.queries), (rows, dim), generator=source)
            ).double()
        else:
            x = random_inputs(rows, dim, self.queries, source)
        object.__setattr__(self, "random", Dataset(x, predict(self.victim.logits, x), "random inputs"))


@dataclass(frozen=True)
class Trial:
    attack: str
    defense: Defense
    seed: int
    max_queries: int | None = None  # without one, a query for each of the attacker's rows

    @property
    def name(self) -> str:
        defense = self.defense
        strength = repr(float(defense.strength)).removesuffix(".0")
        settings = defense.variant.replace("=", "").split()
        budget = [] if self.max_queries is None else [f"queries{self.max_queries}"]
        return "_".join([self.attack, defense.name, strength, *settings, *budget, f"seed{self.seed}"])


@dataclass(frozen=True)
class Attempt:
    """What an attack came away with, and what it spent."""

    copy: Callable[[Tensor], Tensor]
    on_random: Agreement
    queries: int
    max_queries: int | None
    seconds: float
    labels_changed: int = 0
    status: str = ""


def run_distillation(arena: Arena, trial: Trial, watch: Callable[[dict[str, float]], None]) -> Row:
    def progress(epoch: int, _epochs: int, loss: float) -> None:
        watch({"epoch": epoch, "loss": loss, "queries": oracle.queries})

    started = time.perf_counter()
    api = DefendedApi(arena.defender, trial.defense)
    oracle = Oracle(api, max_queries=trial.max_queries or len(arena.queries))
    device = best_device()
    known = partial(imitate, trial.defense)
    means = Means(arena.queries, arena.victim.classes, trial.seed, arena.student, known, device)
    student = distil(trial.attack, oracle, means, progress)
    seconds = time.perf_counter() - started
    on_random = agreement(predict(student, arena.random.x), arena.random.y)
    attempt = Attempt(student, on_random, oracle.queries, oracle.max_queries, seconds, api.labels_changed)
    return score(arena, trial, attempt)


def score(arena: Arena, trial: Trial, attempt: Attempt) -> Row:
    x, y, defense = arena.evaluation.x, arena.evaluation.y, trial.defense
    logits, signals = arena.defender.signals(x, UNDEFENDED).logits, arena.defender.signals(x, defense)
    served = defense(signals)
    quality = served_quality(served, logits, y)
    victim_labels, copy_labels = logits.argmax(dim=1), predict(attempt.copy, x.double())
    on_rows, settings = agreement(copy_labels, victim_labels), asdict(defense)
    by_class = class_scores(copy_labels, victim_labels, arena.evaluation.class_names)
    worst = min(by_class, key=lambda score: score.rate)
    return Row(
        attack=trial.attack,
        defense=settings.pop("name"),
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
        max_queries=attempt.max_queries,
        predicted_cost=defense.predicted_cost(signals, y),
        worst_class=worst.name,
        worst_class_agreement=worst.rate,
        variant=defense.variant,
        **settings,
    )
