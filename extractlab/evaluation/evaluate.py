"""Runs an attack against a target and scores each copy. Every command's numbers come from here."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from extractlab.attacks.interface import Attack, Budgets, Family, Knowledge, Snapshot, Workspace
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.pipeline import imitate
from extractlab.errors import InputError
from extractlab.evaluation.copy_record import CopyRecord, SavedCopy, record_copy, rescored, with_overheads
from extractlab.evaluation.fallback import best_copy
from extractlab.evaluation.goals import Scorer
from extractlab.evaluation.metrics import (
    CONFIDENT,
    Agreement,
    agreement,
    agreement_on,
    calibration_error,
    class_scores,
    predict,
    served_kl,
    share,
)
from extractlab.evaluation.result import Result, attack_column
from extractlab.evaluation.task import Task
from extractlab.models.joint_training import JointTrainer
from extractlab.targets.interface import Reference, Target
from extractlab.targets.offers import Client
from extractlab.targets.oracle import Oracle


@dataclass(frozen=True)
class ScoredCopy:
    """A copy and its scores."""

    result: Result
    model: Callable[[Tensor], Tensor] | None = None  # None where only the result was stored
    record: CopyRecord | None = None  # of an attack that recovers weights


@dataclass(frozen=True)
class Attempt:
    """An attack, with some knowledge, against a target."""

    target: Target
    attack: Attack
    knowledge: Knowledge
    task: Task | None = None  # if given, each result also has the scores that a price list needs


@dataclass(frozen=True)
class MadeCopy:
    """A copy that is still to be scored, and what it has cost so far."""

    snapshot: Snapshot
    oracle: Oracle
    seconds: float


@contextmanager
def copies_in_step(
    attempts: Sequence[Attempt], budgets: Budgets, workspace: Workspace
) -> Iterator[Iterator[list[MadeCopy]]]:
    """For each of the rising `budgets`, a copy from each attempt. Their small students are trained together.

    The queries are counted here, and an oracle refuses any beyond the budget of the copy that is being made.
    """
    trainer = JointTrainer()
    oracles: list[Oracle] = []
    runs: list[Iterator[Snapshot]] = []
    workspace = replace(workspace, trainer=trainer)

    def steps() -> Iterator[list[MadeCopy]]:
        limits, seconds = [oracle.max_queries for oracle in oracles], 0.0
        for budget in budgets:
            for oracle, most in zip(oracles, limits, strict=True):
                oracle.max_queries = min((each for each in (budget, most) if each is not None), default=None)
            started = time.perf_counter()
            snapshots = [next(run) for run in runs]
            trainer.finish()
            seconds += (time.perf_counter() - started) / len(runs)
            yield [MadeCopy(*pair, seconds) for pair in zip(snapshots, oracles, strict=True)]

    with ExitStack() as stack:
        for attempt in attempts:
            target, attack, knowledge = attempt.target, attempt.attack, attempt.knowledge
            if reason := attack.applies(target.offers, knowledge):
                raise InputError(f"The attack {attack.name} does not apply to this model: {reason}.")
            oracles.append(
                stack.enter_context(target.oracle(Client(attack.purpose, attack.needs, workspace.folder)))
            )
            runs.append(attack.run(oracles[-1], _knowing_defense(target, knowledge), budgets, workspace))
            if isinstance(runs[-1], Generator):  # lets it clean up, however early it is stopped
                stack.callback(runs[-1].close)
        yield steps()


def evaluate(
    target: Target,
    attack: Attack,
    knowledge: Knowledge,
    budgets: Budgets,
    workspace: Workspace | None = None,
    earlier: SavedCopy | None = None,
    task: Task | None = None,
) -> list[ScoredCopy]:
    """One copy for each of the rising `budgets`, from one run of the attack.

    `earlier` is the copy of a run that this one resumes, which is kept if an endpoint allows no better one.
    """
    attempt = Attempt(target, attack, knowledge, task)
    with copies_in_step([attempt], budgets, workspace or Workspace()) as steps:
        return [
            _scored(attempt, made, budget, earlier) for budget, (made,) in zip(budgets, steps, strict=True)
        ]


def evaluate_together(
    attempts: Sequence[Attempt], budget: int | None, workspace: Workspace
) -> list[ScoredCopy]:
    """What `evaluate` gives for each attempt at one budget, in less time if their students are small."""
    with copies_in_step(attempts, [budget], workspace) as steps:
        return [
            _scored(attempt, made, budget, None) for attempt, made in zip(attempts, next(steps), strict=True)
        ]


def _scored(attempt: Attempt, made: MadeCopy, budget: int | None, earlier: SavedCopy | None) -> ScoredCopy:
    target, attack, knowledge = attempt.target, attempt.attack, attempt.knowledge
    snapshot, queries = made.snapshot, made.oracle.queries
    reference = target.reference(made.oracle, precise=attack.family is Family.EXTRACTION)
    scores = Scorer(reference, attempt.task)(snapshot.model) if attempt.task else None
    if snapshot.extraction is None:
        model, on_random = snapshot.model, agreement_on(snapshot.model, reference.random())
        spent = {"queries": queries, "max_queries": budget, "seconds": round(made.seconds, 3)}
        result = _score(model, on_random, reference, **_settings(target, attack, knowledge), **spent)
        return ScoredCopy(replace(result, scores=scores), model)
    found = replace(snapshot.extraction, queries=queries)
    if knowledge.answered:
        found = best_copy(found, earlier, knowledge, reference)
    record = record_copy(found, reference, knowledge, budget, attack.model_dump())
    copy = _score_recorded(found.model, record, reference, target, attack, knowledge)
    return replace(copy, result=replace(copy.result, scores=scores))


def rescore(saved: SavedCopy, target: Target, attack: Attack, knowledge: Knowledge) -> ScoredCopy:
    """What `evaluate` gave for a copy that was saved. It costs no query."""
    reference = target.reference(None, precise=False)
    record = saved.record if target.reference_rows is None else rescored(saved, reference)
    return _score_recorded(saved.model, record, reference, target, attack, knowledge)


def _knowing_defense(target: Target, knowledge: Knowledge) -> Knowledge:
    """The knowledge with the defense's method and settings, wherever the owner can see those."""
    defense = target.defense
    return knowledge if defense is None else replace(knowledge, imitate=partial(imitate, defense))


def _settings(target: Target, attack: Attack, knowledge: Knowledge) -> dict[str, Any]:
    """The fields of a `Result` that say what was run."""
    own = {attack_column(name): value for name, value in attack.model_dump(mode="json").items()}
    fields = {
        "attack": attack.name,
        "attack_version": attack.version,
        "seed": knowledge.seed,
        "settings": own,
    }
    if (defense := target.defense) is not None:
        fields |= {"defense": defense.name, "strength": defense.strength, "variant": defense.variant}
        fields["settings"] = defense.settings | own
    return fields


def _score_recorded(
    model: Callable[[Tensor], Tensor],
    record: CopyRecord,
    reference: Reference,
    target: Target,
    attack: Attack,
    knowledge: Knowledge,
) -> ScoredCopy:
    record = with_overheads(record, reference.other_queries)
    result = _score(
        model,
        record.random_inputs,
        reference,
        **_settings(target, attack, knowledge),
        queries=record.queries,
        max_queries=record.max_queries,
        seconds=round(record.seconds, 3),
        status=record.status,
        modelled=record.modelled,
    )
    return ScoredCopy(result, model, record)


def _score(
    model: Callable[[Tensor], Tensor], on_random: Agreement | None, reference: Reference, **fields: Any
) -> Result:
    """The result of a copy, with `fields` that say what was run and what it spent."""
    held_out, on_rows = reference.held_out, None
    if len(held_out.x):
        labels = predict(model, held_out.x)
        on_rows = agreement(labels, reference.labels)
        worst = min(class_scores(labels, reference.labels, held_out.class_names), key=lambda each: each.rate)
        fields |= {"worst_class": worst.name, "worst_class_agreement": worst.rate}
        if held_out.y is not None:
            fields |= {"student_accuracy": share(labels == held_out.y), **_service(reference, held_out.y)}
    if fields.get("defense") == UNDEFENDED.name and not fields["variant"]:
        fields["served_kl"] = 0.0  # with no rows too, and whatever the rounding
    main = on_rows or on_random
    assert main is not None
    return Result(
        **fields,
        agreement=main.rate,
        majority_share=main.majority_share,
        held_out_rows=len(held_out.x),
        random_agreement=on_random.rate if on_random else None,
        random_majority_share=on_random.majority_share if on_random else None,
        random_rows=on_random.rows if on_random else 0,
        labels_changed=reference.labels_changed,
        predicted_cost=reference.predicted_cost,
    )


def _service(reference: Reference, y: Tensor) -> dict[str, float]:
    """The fields of a `Result` that say what honest clients get, as far as that can be known."""
    right = reference.served_labels == y
    found = {"served_accuracy": share(right)}
    if (served := reference.served) is not None:
        confidence = served.probabilities.amax(dim=1)
        found["calibration_error"] = calibration_error(confidence, right)
        found["low_confidence_share"] = share(confidence < CONFIDENT)
        if reference.clean_logits is not None:
            found["victim_accuracy"] = share(reference.labels == y)
            found["served_kl"] = served_kl(served, reference.clean_logits)
    return found
