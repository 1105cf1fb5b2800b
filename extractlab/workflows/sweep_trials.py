"""The trials of an extraction sweep: the attack at each setting, and a student for each budget and seed."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from extractlab.analysis.copy_record import confirmed_status
from extractlab.analysis.results import CRYPTANALYTIC, SweepRow
from extractlab.analysis.scoring import held_out_agreement, predict, random_agreement, random_inputs, share
from extractlab.attacks.cryptanalysis.settings import Settings
from extractlab.attacks.students.streaming import distil_stream
from extractlab.models.training import one_thread
from extractlab.seeds import generator
from extractlab.targets.oracle import Oracle
from extractlab.tune.extraction_spec import ExtractionGrid
from extractlab.workflows.extract import run_extraction
from extractlab.workflows.subject import Subject


@dataclass(frozen=True)
class SweepTrial:
    attack: str
    seed: int
    max_queries: int
    settings: Mapping[str, Any]  # fields of the attack's Settings; none for a student

    @property
    def name(self) -> str:
        parts = [self.attack, self.max_queries, *self.settings.values(), f"seed{self.seed}"]
        return "_".join(map(str, parts))


def sweep_trials(grid: ExtractionGrid) -> dict[str, SweepTrial]:
    axes = grid.attack_axes
    attacks = [(CRYPTANALYTIC, dict(zip(axes, values, strict=True))) for values in product(*axes.values())]
    trials = (
        SweepTrial(attack, seed, budget, settings)
        for budget, (attack, settings), seed in product(
            grid.max_queries, [*attacks, ("hard", {})], grid.seeds
        )
    )
    return {trial.name: trial for trial in trials}


@one_thread()
def run_sweep_trial(
    subject: Subject, trial: SweepTrial, watch: Callable[[dict[str, float]], None]
) -> SweepRow:
    victim, started, sent = subject.victim, time.perf_counter(), 0

    def label(x: NDArray[np.float64]) -> NDArray[np.int64]:
        nonlocal sent
        sent += len(x)
        watch({"queries": sent})
        return victim.label(x)

    if trial.attack != CRYPTANALYTIC:
        oracle, source = Oracle(label, trial.max_queries), generator(trial.seed, "student queries")
        draw = partial(
            random_inputs,
            dim=victim.input_dim,
            examples=subject.examples,
            source=source,
            bounds=subject.bounds,
        )
        student = distil_stream(oracle, draw, trial.max_queries, victim.classes, trial.seed)
        return _score(subject, trial, student, oracle.queries, time.perf_counter() - started)
    extraction = run_extraction(
        label,
        victim.input_dim,
        seed=trial.seed,
        max_queries=trial.max_queries,
        bounds=subject.bounds,
        inputs=None if subject.examples is None else subject.examples.numpy(),
        settings=Settings(**trial.settings),
    )
    row = _score(subject, trial, extraction.model, extraction.queries, time.perf_counter() - started)
    status = confirmed_status(extraction.status, (row.agreement, row.random_agreement))
    return replace(row, status=status, modelled=extraction.modelled)


def _score(subject: Subject, trial: SweepTrial, copy: nn.Module, queries: int, seconds: float) -> SweepRow:
    victim, data = subject.victim, subject.held_out
    on_random = random_agreement(copy, victim, subject.examples, subject.seed, bounds=subject.bounds)
    on_rows = held_out_agreement(copy, victim, data.x if data else None, subject.bounds)
    victim_accuracy, copy_accuracy = (
        share(predict(network, data.x) == data.y) if data else None for network in (victim.logits, copy)
    )
    return SweepRow(
        attack=trial.attack,
        seed=trial.seed,
        max_queries=trial.max_queries,
        **trial.settings,
        queries=queries,
        victim_accuracy=victim_accuracy,
        served_accuracy=victim_accuracy,
        student_accuracy=copy_accuracy,
        held_out_rows=on_rows.rows if on_rows else 0,
        agreement=(on_rows or on_random).rate,
        majority_share=(on_rows or on_random).majority_share,
        random_agreement=on_random.rate,
        random_majority_share=on_random.majority_share,
        seconds=round(seconds, 3),
    )
