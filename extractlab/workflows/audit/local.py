"""The audit of a local model: builds ADS-C for it, attacks it every way, and writes the price list."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from torch import Tensor

from extractlab.actors.allocation import check_workers
from extractlab.analysis.comparison import compare
from extractlab.analysis.findings import DataSummary, Findings, ModelSummary, Page
from extractlab.analysis.report import REPORTED, Report, publish
from extractlab.analysis.switching import measure_switching
from extractlab.attacks.cryptanalysis.attack import Cryptanalysis
from extractlab.attacks.interface import Attack, AttackerHas, Family, Knowledge
from extractlab.attacks.registry import attacks_of
from extractlab.attacks.variations import BLOCK_ROWS, with_more_rows
from extractlab.defenses.composition import DEFAULT_FLOOR, flip_thresholds
from extractlab.defenses.diagnosis import diagnose
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import Calibration
from extractlab.defenses.pipeline import ALL_SIGNALS, Pipeline
from extractlab.defenses.signals import Signals
from extractlab.evaluation.curves import CURVES_FOLDER, CurveStore, CurveTrial, Point
from extractlab.evaluation.evaluate import ScoredCopy
from extractlab.evaluation.metrics import class_scores
from extractlab.evaluation.trials import TRIALS_FOLDER, Experiment, Trial, TrialStore, trial_name
from extractlab.progress import Progress
from extractlab.runtime import ray_session
from extractlab.runtime.capacity import read_capacity
from extractlab.targets.interface import HeldOut
from extractlab.targets.local import LocalTarget, answers_all
from extractlab.targets.offers import Offer
from extractlab.targets.random_inputs import Draw, shared_inputs
from extractlab.tracking.runs import Entry, TrackedRun, tracked_run
from extractlab.tune.grid import reservation
from extractlab.workflows.arguments import AttackOptions
from extractlab.workflows.audit.estimate import expectation
from extractlab.workflows.audit.gate import publish_audit
from extractlab.workflows.audit.guarding import check_guard, watch_extraction
from extractlab.workflows.audit.plan import Effort, choose_servings, not_run, students
from extractlab.workflows.audit.pricing import (
    RANDOM_QUERIES,
    OwnInputs,
    PriceOptions,
    Pricer,
    curve_attacks,
)
from extractlab.workflows.audit.recommended import with_bundle
from extractlab.workflows.backbone import check_backbone
from extractlab.workflows.extract.api import local_executor
from extractlab.workflows.folder import (
    EXTRACTION_FOLDER,
    TUNE_FOLDER,
    Identity,
    extraction_folder,
    run_folder,
)
from extractlab.workflows.opening import Sources
from extractlab.workflows.subject import Subject, build_penalty, prepare
from extractlab.workflows.trials import Runner

GPU_SHARE = 0.25  # for a student of images. One for a table is faster on a core
OUTPUTS = (*REPORTED, EXTRACTION_FOLDER, TRIALS_FOLDER, CURVES_FOLDER, TUNE_FOLDER)


def audit_sources(
    sources: Sources,
    out: Path | None,
    effort: Effort,
    options: AttackOptions,
    pricing: PriceOptions,
    progress: Progress,
) -> Report:
    """Audit the user's model on their data or, given neither, a demo network on digits."""
    subject = prepare(sources, effort.networks, options.seed, progress)
    check_backbone(pricing.backbone, subject.student.image)
    victim, options = subject.victim, replace(options, max_queries=options.max_queries or effort.max_queries)
    identity: Identity = {
        "command": "audit",
        "model": victim.fingerprint,
        "data": subject.data_hash,
        "seed": options.seed,
        "effort": effort.name,
        "student": subject.student.architecture,
        "proxy": subject.proxy.architecture,
    }
    extractions = [each for each in attacks_of(Family.EXTRACTION) if not _why_not(each, subject)]
    with (
        run_folder(out, identity, options.max_queries, OUTPUTS) as folder,
        tracked_run("audit", f"audit {victim.name}", folder.id) as run,
    ):
        run.log(Entry(params={**identity, "precision": victim.precision}))
        progress.step(f"Auditing {victim.name} in {folder.path}")
        progress.step(
            expectation(subject, effort, _students(effort, subject), extractions, options.max_queries or 0)
        )
        progress.step("Starting Ray")
        with ray_session():
            reservation(capacity := read_capacity(), _gpu_share(subject))  # refused now, before any training
            check_workers(capacity, options.workers if extractions else 0)
            progress.step("Building ADS-C: the proxy, its gradient and two clones")
            calibration = build_penalty(subject, options.seed)
            findings = _measure(
                subject, calibration, effort, extractions, options, pricing, folder.path, run, progress
            )
        progress.step("Writing the report")
        if findings.is_finished:
            findings = with_bundle(findings, subject, calibration.penalty, folder.path)
        report = publish_audit(findings, folder.path, run)
        run.log(_summary(findings, calibration))
    return report


def _knowledge(subject: Subject) -> Knowledge:
    return Knowledge.of_rows(subject.splits.pool.x, subject.victim.classes, student=subject.student)


def _why_not(attack: Attack, subject: Subject) -> str | None:
    return attack.applies(subject.offers, _knowledge(subject))


def _students(effort: Effort, subject: Subject) -> list[Attack]:
    return [attack for attack in students(effort.thorough) if not _why_not(attack, subject)]


def _measure(
    subject: Subject,
    calibration: Calibration,
    effort: Effort,
    extractions: Sequence[Attack],
    options: AttackOptions,
    pricing: PriceOptions,
    folder: Path,
    run: TrackedRun,
    progress: Progress,
) -> Findings:
    victim, seed = subject.victim, options.seed
    pool, evaluation = subject.splits.pool.x, subject.splits.evaluation
    # An audit's answers reach only its own attackers, so its secret may follow from the seed.
    pipeline = Pipeline(victim.logits, penalty=calibration.penalty, secret=f"audit {seed}".encode())
    made_up = _made_up(subject, effort, seed)
    progress.step("Asking the model about the rows that the attackers share")
    target = LocalTarget(victim, pipeline, HeldOut.of(evaluation), pool, seed, offers=subject.offers)
    target = target.for_students(pool, *made_up, progress=progress.update)
    on_pool, on_evaluation = (target.pipeline.signals(x, ALL_SIGNALS) for x in (pool, evaluation.x))
    servings = choose_servings(effort, _thresholds(on_pool), pool, subject.offers)
    runner = Runner(
        TrialStore(Experiment(target, _knowledge(subject)), folder, Page.AUDIT.columns), run, progress
    )

    budget = effort.queries_per_row * len(pool)
    named = None if budget == len(pool) else budget
    grid = product(servings.defenses, _students(effort, subject), range(seed, seed + effort.seeds))
    trials = [
        Trial(trial_name(attack, defense, each, named), attack, each, budget, defense)
        for defense, attack, each in grid
    ]
    ended = runner.on_tune(trials, _gpu_share(subject))

    results = list(ended.results)
    extracted: list[ScoredCopy] = []
    for attack in extractions:
        copy = _extract(runner, attack, UNDEFENDED, options)
        results.append(copy.result)
        extracted.append(copy)
        if copy.result.modelled:  # or else the others would only compare students
            results += (_extract(runner, attack, defense, options).result for defense in servings.shifting)
    copies = {copy.result.attack: copy.record for copy in extracted if copy.record}

    def stop_at(failures: Mapping[str, str]) -> None:
        """A verdict without its best attacker would flatter a defense."""
        if failures:
            title = f"Extraction audit of {victim.name}"
            findings = Findings(page=Page.INCOMPLETE, title=title, results=tuple(results), failures=failures)
            replace(ended, failures=failures).check(folder, publish(findings, folder))

    def run_curves(store: CurveStore, trials: Sequence[CurveTrial]) -> list[Point]:
        points, failures = runner.curves_on_tune(store, trials, _gpu_share(subject))
        stop_at(failures)
        return points

    stop_at(ended.failures)
    progress.step("Calibrating the guard")
    guard, guard_check = check_guard(subject, on_evaluation.logits)
    watched, knowledge = replace(target.for_prices(pool), guard_unit=guard.unit), _knowledge(subject)
    watch = partial(watch_extraction, watched, knowledge, folder=folder) if guard.unit else None
    pricer = Pricer(watched, knowledge, subject.task, pricing, next(iter(made_up), None), progress, watch)
    undoers = [] if effort.thorough else [each for each in curve_attacks(adaptive=True) if each.adaptive]
    pricer = replace(pricer, guard=guard_check, takes_variations=_takes_variations(subject), undoers=undoers)
    prices = pricer.price_list(
        curve_attacks(effort.thorough),
        servings.strongest,
        range(seed, seed + effort.seeds),
        OwnInputs.of(effort, victim.input_dim),
        lambda: extracted,
        folder,
        run_curves,
    )

    switching = None
    if any(record.modelled for record in copies.values()):
        progress.step("Measuring how often each neuron switches")
        switching = measure_switching(victim, pool, seed)
    return Findings(
        page=Page.AUDIT,
        results=tuple(results),
        price_list=prices,
        warnings=subject.warnings,
        notes=subject.notes,
        model=ModelSummary.of(victim),
        data=DataSummary.of(subject.splits),
        seed=seed,
        student=subject.student.architecture,
        thorough=effort.thorough,
        random_from_columns=Offer.ANY_INPUT not in subject.offers,
        left_out=tuple(
            not_run(each, why) for each in students(effort.thorough) if (why := _why_not(each, subject))
        ),
        copies=copies,
        untested={
            each.name: why for each in attacks_of(Family.EXTRACTION) if (why := _why_not(each, subject))
        },
        classes=class_scores(on_evaluation.logits.argmax(dim=1), evaluation.y, evaluation.class_names),
        switching=switching,
        proxy=subject.proxy.architecture,
        flip_thresholds=tuple(_thresholds(on_evaluation).tolist()),
        diagnosis={
            "diagnosis": diagnose(on_evaluation, evaluation.y).to_json(),
            "calibration": calibration.to_json(),
        },
    )


def _takes_variations(subject: Subject) -> bool:
    """Whether the model answers new rows like the attackers' own, as one that takes any input does."""
    if Offer.ANY_INPUT in subject.offers:
        return True
    own = len(subject.splits.pool)
    rows = with_more_rows(_knowledge(subject), AttackerHas.DATA, own + BLOCK_ROWS).rows
    return rows is not None and answers_all(subject.victim, rows[own:])


def _made_up(subject: Subject, effort: Effort, seed: int) -> tuple[Tensor, ...]:
    """The random inputs, (n, d), that attackers without data ask about, unless the model refuses such."""
    if Offer.ANY_INPUT not in subject.offers:
        return ()
    count = min(RANDOM_QUERIES, OwnInputs.of(effort, subject.victim.input_dim).student)
    rows = shared_inputs(Draw.TRAINING, subject.splits.pool.x, seed, schema=subject.student.schema)
    return (rows[:count].clone(),)


def _extract(runner: Runner, attack: Attack, defense: Defense, options: AttackOptions) -> ScoredCopy:
    """Copy what is served under `defense`, and score the copy against the undefended model."""
    name, plain = trial_name(attack, defense, options.seed), defense == UNDEFENDED
    folder = extraction_folder(runner.store.folder, name, main=plain and isinstance(attack, Cryptanalysis))
    answers = "its probabilities" if attack.reads_probabilities() else "labels alone"
    against = "" if plain else f". Setting: {defense.description}"
    runner.progress.step(f"Copying the model from {answers}, within {options.max_queries:,} queries{against}")
    trial = Trial(name, attack, options.seed, options.max_queries, defense, folder)
    copy = runner.here(trial, local_executor(options.workers, runner.progress.update))
    runner.log(trial, copy)
    return copy


def _gpu_share(subject: Subject) -> float:
    return 0.0 if subject.student.image is None else GPU_SHARE


def _thresholds(signals: Signals) -> Tensor:
    return flip_thresholds(signals.logits, signals.require("penalty"))


def _summary(findings: Findings, calibration: Calibration) -> Entry:
    comparison = compare(findings.results, findings.data.evaluation)
    student, copy = comparison.undefended.best, findings.copies.get(Cryptanalysis.name)
    return Entry(
        params={"floor": DEFAULT_FLOOR},
        metrics={
            "victim_accuracy": student.first.number("victim_accuracy"),
            "best_student_accuracy": student.accuracy,
            "epsilon": calibration.penalty.epsilon,
            **({"extraction_queries": copy.queries} if copy else {}),
        },
    )
