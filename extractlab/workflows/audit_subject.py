"""All that an audit settles before it writes or starts anything: its victim, its rows and its doubts."""

from dataclasses import dataclass, replace

import torch
from ray import cloudpickle

from extractlab.data.dataset import Dataset
from extractlab.data.loading import load_digits
from extractlab.data.splits import Splits, split
from extractlab.defenses.penalty import Calibration, calibrate
from extractlab.errors import InputError
from extractlab.models.blueprint import Blueprint
from extractlab.models.training import one_thread
from extractlab.models.victim import Victim, train_demo_victim
from extractlab.progress import Progress
from extractlab.seeds import derive_seed
from extractlab.workflows.audit_plan import Effort
from extractlab.workflows.check import check_sources
from extractlab.workflows.folder import content_hash
from extractlab.workflows.opening import Sources
from extractlab.workflows.reach import PICKY, is_picky, unmodelled

NOTABLE_REPEATS = 0.01  # of the evaluation rows
CNN_PROXY_DECAY = 0.02  # with less it grows overconfident, and the penalty then favours the top class


@dataclass(frozen=True)
class Auditee:
    victim: Victim
    splits: Splits
    data_hash: str
    student: Blueprint
    proxy: Blueprint
    seconds_per_row: float = 0.0
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    untested: str | None = None  # why label-only extraction is not run, if it is not
    picky: bool = False  # the victim fails on random inputs


def prepare(sources: Sources, effort: Effort, seed: int, progress: Progress) -> Auditee:
    if sources.model is None and sources.data is None:
        digits, (student, proxy) = load_digits(), effort.blueprints(None)
        progress.step("Training a demo network on scikit-learn's digits")
        splits = split(digits, seed)
        victim = train_demo_victim(splits.pool.x, splits.pool.y, int(digits.y.max()) + 1, seed)
        return Auditee(victim, splits, _data_hash(digits), student, proxy)
    progress.update("Checking the model on the data")
    victim, data, check = check_sources(sources)
    splits, (student, proxy) = split(data.rows, seed, data.test), effort.blueprints(data.rows.image)
    _check_portable(victim)
    picky = is_picky(victim, splits.pool.x)
    warnings = (*check.warnings, *_leaks(splits))
    for line in (*check.lines(), *(f"Warning:  {warning}" for warning in warnings)):
        progress.step(line)
    return Auditee(
        victim,
        splits,
        _data_hash(data.rows, data.test),
        student,
        proxy,
        check.seconds_per_row,
        (f"Its outputs were read as {check.outputs}.", *check.notes),
        warnings,
        PICKY if picky else unmodelled(victim, data.rows.image),
        picky,
    )


def build_penalty(victim: Victim, splits: Splits, proxy: Blueprint, seed: int) -> Calibration:
    """In float64 a row's penalty is the same in any batch, but convolutions would take many times as long."""
    dtype = torch.float64 if proxy.architecture.startswith("mlp") else torch.float32
    if proxy.recipe is None and proxy.architecture.startswith("cnn"):
        recipe = replace(proxy.recipe_for(len(splits.proxy)), weight_decay=CNN_PROXY_DECAY)
        proxy = replace(proxy, recipe=recipe)
    with one_thread():
        trained = proxy.fit(splits.proxy.x, splits.proxy.y, victim.classes, derive_seed(seed, "proxy"), dtype)
        return calibrate(trained, splits.holdout.x, victim.logits(splits.holdout.x))


def _data_hash(rows: Dataset, test: Dataset | None = None) -> str:
    tensors = [rows.x, rows.y, *((test.x, test.y) if test else ())]
    return content_hash(tensors, repr((rows.image, rows.class_names)))


def _check_portable(victim: Victim) -> None:
    try:
        cloudpickle.dumps(victim)
    except Exception as error:  # whatever the user's object raises
        raise InputError(
            f"{victim.name} cannot be sent to Ray's workers: {error}. Give the model's file instead, or a "
            "function that opens its connections and locks when it is called."
        ) from error


def _leaks(splits: Splits) -> list[str]:
    found = []
    if not splits.from_test:
        found.append(
            "The evaluation rows may have trained the model, since the data has no test part. If so, its "
            "accuracy here is too high, and copies look worse beside it than they are."
        )
    if splits.repeated > NOTABLE_REPEATS * len(splits.evaluation):
        found.append(
            f"{splits.repeated:,} of the {len(splits.evaluation):,} evaluation rows also occur among the "
            "others, so they may have trained the model."
        )
    return found
