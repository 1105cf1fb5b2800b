"""Students of an endpoint. They share the answers to the attackers' rows, which are paid for once."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from extractlab.analysis.results import EndpointRow, read_row, write_row
from extractlab.analysis.scoring import CONFIDENT, agreement, calibration_error, class_scores, predict, share
from extractlab.attacks.students.attackers import Means, distil
from extractlab.attacks.students.means import SUM_TOLERANCE, normalised
from extractlab.data.dataset import Dataset
from extractlab.errors import RunError
from extractlab.models.blueprint import Blueprint
from extractlab.models.training import best_device
from extractlab.progress import Progress
from extractlab.targets.endpoint.client import Rejected
from extractlab.targets.oracle import BudgetSpent, Oracle
from extractlab.tracking.entries import row_entry
from extractlab.tracking.runs import TrackedRun
from extractlab.workflows.audit_plan import Effort
from extractlab.workflows.remote import SMOOTHING, Session

# The denoiser is not among them: it must know the defense.
ATTACKS = {"quick": ("soft", "hard"), "standard": ("soft", "hard", "sharpen", "smoothing")}
COPIES = {"standard": 3, "thorough": 15}  # the noisy ones that smoothing asks about, for each row
SMOOTHING_SHARE = 0.1  # the most of the budget that they take, over all seeds


@dataclass(frozen=True)
class Bench:
    """What all the trials against one endpoint share."""

    session: Session
    evaluation: Dataset  # the held-out rows that were answered
    classes: int
    student: Blueprint

    @property
    def serves_logits(self) -> bool:
        """Logarithms of probabilities are logits too."""
        scores = self.session.pool.scores
        return scores is not None and not 0 <= scores.min() <= scores.max() <= 1 + SUM_TOLERANCE

    def probabilities(self, scores: Tensor) -> Tensor:
        return scores.softmax(dim=1) if self.serves_logits else scores


def run_students(
    bench: Bench, effort: Effort, seed: int, folder: Path, run: TrackedRun, progress: Progress
) -> tuple[list[EndpointRow], tuple[str, ...]]:
    """Their rows, and a sentence on each kind that could not be run."""
    session, rows, left_out = bench.session, [], {}
    attacks, pool = ATTACKS.get(effort.name, ATTACKS["standard"]), len(session.pool)
    if session.pool.scores is None:
        attacks, left_out["soft"] = (
            ("hard",),
            "It serves labels only, so no attacker that reads probabilities applies.",
        )
    spare = int(SMOOTHING_SHARE * session.endpoint.budget.max_queries) // effort.seeds
    progress.step(f"Training {len(attacks) * effort.seeds} students on the answers to {pool:,} rows")
    for attack, each in product(attacks, range(seed, seed + effort.seeds)):
        budget = pool + (min(spare, COPIES[effort.name] * pool) if attack == "smoothing" else 0)
        path, sizes = (
            folder / f"{attack}_seed{each}.json",
            (budget, len(session.held_out), len(session.random)),
        )
        row = read_row(path, EndpointRow) if path.exists() else None
        outdated = row is None or (row.max_queries, row.held_out_rows, row.random_rows) != sizes
        # A row that cannot be renewed stays, since leaving an attacker out would flatter the endpoint.
        if outdated and budget - pool <= session.endpoint.budget.remaining:
            with suppress(BudgetSpent, Rejected):
                write_row(row := _run_student(bench, attack, each, budget), path)
        if row is None:
            left_out[attack] = "Smoothing was not run for every seed: its noisy rows were not all answered."
            continue
        rows.append(row)
        run.log_trial(path.stem, row_entry(row, [path]))
        progress.update(f"Students trained: {len(rows)}")
    return rows, tuple(left_out.values())


def _run_student(bench: Bench, attack: str, seed: int, max_queries: int) -> EndpointRow:
    """Its `queries` are all that it asked for, whether or not another attacker had paid for them."""
    started = time.perf_counter()
    oracle = Oracle(_Recall(bench, labels_only=attack == "hard"), max_queries)
    device = best_device()
    means = Means(bench.session.pool.x, bench.classes, seed, bench.student, device=device)
    student = distil(attack, oracle, means)
    return score(bench, student, attack, seed, oracle.queries, max_queries, time.perf_counter() - started)


class _Recall:
    """Answers from the pool's stored ones, and asks the endpoint about any other row."""

    def __init__(self, bench: Bench, labels_only: bool) -> None:
        self._bench, pool = bench, bench.session.pool
        self._places = {hash(row.double().numpy().tobytes()): place for place, row in enumerate(pool.x)}
        self._known = pool.labels if labels_only or pool.scores is None else bench.probabilities(pool.scores)

    def __call__(self, x: NDArray[np.float64]) -> Tensor:
        places = torch.tensor([self._places.get(hash(row.tobytes()), -1) for row in x])
        answers, new = self._known[places], places < 0
        if new.any():  # only smoothing makes rows of its own
            endpoint = self._bench.session.endpoint
            scores = [
                answered.scores for answered in endpoint.answers(x[new.numpy()], SMOOTHING, scores=True)
            ]
            served = [part for part in scores if part is not None]
            if len(served) < len(scores):
                raise RunError(f"{endpoint.model.name} has stopped serving scores. Use another --out.")
            answers[new] = self._bench.probabilities(torch.from_numpy(np.concatenate(served)))
        return answers


def score(
    bench: Bench,
    copy: Callable[[Tensor], Tensor],
    attack: str,
    seed: int,
    queries: int,
    max_queries: int,
    seconds: float,
    status: str = "",
) -> EndpointRow:
    held_out, truth = bench.session.held_out, bench.evaluation.y
    labels, on_random = predict(copy, held_out.x.double()), bench.session.random.agreement(copy)
    on_rows, right = agreement(labels, held_out.labels), held_out.labels == truth
    worst = min(
        class_scores(labels, held_out.labels, bench.evaluation.class_names), key=lambda each: each.rate
    )
    scores = held_out.scores
    confidence = None if scores is None else normalised(bench.probabilities(scores)).amax(dim=1)
    return EndpointRow(
        attack=attack,
        seed=seed,
        queries=queries,
        served_accuracy=share(right),
        student_accuracy=share(labels == truth),
        agreement=on_rows.rate,
        majority_share=on_rows.majority_share,
        held_out_rows=on_rows.rows,
        random_agreement=on_random.rate if on_random else None,
        random_majority_share=on_random.majority_share if on_random else None,
        random_rows=len(bench.session.random),
        calibration_error=None if confidence is None else calibration_error(confidence, right),
        low_confidence_share=None if confidence is None else share(confidence < CONFIDENT),
        status=status,
        seconds=round(seconds, 3),
        max_queries=max_queries,
        worst_class=worst.name,
        worst_class_agreement=worst.rate,
    )
