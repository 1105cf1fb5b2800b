"""`extractlab audit`: builds ADS-C for a victim, attacks it every way, and writes the verdict."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from extractlab.actors.staffing import check_workers
from extractlab.analysis.copy_record import CopyRecord
from extractlab.analysis.findings import Findings, Model, Sizes
from extractlab.analysis.reporting import REPORTED, Incomplete, Report, publish
from extractlab.analysis.results import CRYPTANALYTIC, Row
from extractlab.analysis.scoring import class_scores
from extractlab.analysis.switching import measure_switching
from extractlab.analysis.wording import setting_name
from extractlab.defenses.composition import DEFAULT_FLOOR, flip_thresholds
from extractlab.defenses.defender import DefendedApi
from extractlab.defenses.diagnosis import diagnose
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import Calibration
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.signals import Signals
from extractlab.progress import Progress
from extractlab.runtime import ray_session
from extractlab.runtime.capacity import read_capacity
from extractlab.tracking.entries import copy_entry, row_entry
from extractlab.tracking.runs import Entry, TrackedRun, tracked_run
from extractlab.tune.grid import reservation
from extractlab.workflows.audit_plan import Effort, plan
from extractlab.workflows.audit_subject import Auditee, prepare
from extractlab.workflows.copying import CopySettings, copy_victim
from extractlab.workflows.defend_verdict import leave_recommended
from extractlab.workflows.estimate import expectation
from extractlab.workflows.folder import EXTRACTION_FOLDER, TRIALS_FOLDER, TUNE_FOLDER, Identity, run_folder
from extractlab.workflows.opening import Sources
from extractlab.workflows.sweep import run_trials
from extractlab.workflows.trials import Arena, Attempt, Trial, run_distillation, score

GPU_SHARE = 0.25  # for a student of images. One for a table is faster on a core
OUTPUTS = (*REPORTED, EXTRACTION_FOLDER, TRIALS_FOLDER, TUNE_FOLDER)


def audit_sources(
    sources: Sources, out: Path | None, effort: Effort, settings: CopySettings, progress: Progress
) -> Report:
    """Audit the user's model on their data or, given neither, a demo network on digits."""
    subject = prepare(sources, effort, settings.seed, progress)
    victim = subject.victim
    effort = replace(effort, on_data_only=subject.picky)
    settings = replace(settings, max_queries=settings.max_queries or effort.max_queries)
    identity: Identity = {
        "command": "audit",
        "model": victim.fingerprint,
        "data": subject.data_hash,
        "seed": settings.seed,
        "effort": effort.name,
        "student": subject.student.architecture,
        "proxy": subject.proxy.architecture,
    }
    with (
        run_folder(out, identity, settings.max_queries, OUTPUTS) as folder,
        tracked_run("audit", f"audit {victim.name}", folder.id) as run,
    ):
        run.log(Entry(params={**identity, "precision": victim.precision}))
        progress.step(f"Auditing {victim.name} in {folder.path}")
        progress.step(expectation(subject, effort, settings.max_queries or 0))
        progress.step("Starting Ray")
        with ray_session():
            reservation(capacity := read_capacity(), _gpu_share(subject))  # refused now, before any training
            check_workers(capacity, 0 if subject.untested else settings.workers)
            progress.step("Building ADS-C: the proxy, its gradient and two clones")
            calibration = build_penalty(victim, subject.splits, subject.proxy, settings.seed)
            findings = _measure(subject, calibration, effort, settings, folder.path, run, progress)
        progress.step("Writing the report")
        option = findings.comparison.recommended()
        bundle = leave_recommended(subject, option, calibration.penalty, settings.seed, folder.path)
        report = publish(replace(findings, bundle=bundle), folder.path)
        run.log(_summary(findings, report))
    return report


def _measure(
    subject: Auditee,
    calibration: Calibration,
    effort: Effort,
    settings: CopySettings,
    folder: Path,
    run: TrackedRun,
    progress: Progress,
) -> Findings:
    victim, splits, seed = subject.victim, subject.splits, settings.seed
    pool, evaluation = splits.pool.x, splits.evaluation
    # An audit's answers reach only its own attackers, so its secret may follow from the seed.
    defender = Pipeline(victim.logits, calibration.penalty, secret=f"audit {seed}".encode())
    progress.update(f"Asking the model about {len(pool) + len(evaluation):,} rows")
    arena = Arena(
        victim,
        defender.remembering(pool, evaluation.x),
        pool,
        evaluation,
        seed,
        subject.student,
        subject.picky,
    )
    on_pool, on_evaluation = (arena.defender.signals(x) for x in (pool, evaluation.x))
    todo = plan(effort, _thresholds(on_pool), pool, seed)
    named = {trial.name: trial for trial in todo.students}
    ended = run_trials(run_distillation, arena, named, Row, folder, run, progress, _gpu_share(subject))
    copies: list[tuple[CopyRecord, Row]] = []
    for defense in () if subject.untested else (UNDEFENDED, *todo.shifting):
        copies.append(_extraction_trial(arena, defender, defense, settings, folder, run, progress))
        if not copies[0][0].modelled:  # the others would only compare students
            break
    if ended.failures:  # a verdict without its best attacker would flatter a defense
        rows = (*ended.rows, *(row for _, row in copies))
        publish(Incomplete(f"Extraction audit of {victim.name}", rows, ended.failures), folder)
        ended.check(folder)
    record, switching = copies[0][0] if copies else None, None
    if record and record.modelled:
        progress.step("Measuring how often each neuron switches")
        switching = measure_switching(victim, pool, seed)
    return Findings(
        Model.of(victim),
        Sizes.of(splits),
        seed,
        calibration.penalty.epsilon,
        calibration.relative_error,
        tuple(_thresholds(on_evaluation).tolist()),
        (*ended.rows, *(row for _, row in copies)),
        record,
        switching,
        diagnose(on_evaluation, evaluation.y),
        untested=subject.untested,
        picky=subject.picky,
        warnings=subject.warnings,
        notes=subject.notes,
        classes=class_scores(on_evaluation.logits.argmax(dim=1), evaluation.y, evaluation.class_names),
        student=subject.student.architecture,
        proxy=subject.proxy.architecture,
    )


def _gpu_share(subject: Auditee) -> float:
    return 0.0 if subject.student.image is None else GPU_SHARE


def _thresholds(signals: Signals) -> Tensor:
    return flip_thresholds(signals.logits, signals.require("penalty"))


def _extraction_trial(
    arena: Arena,
    defender: Pipeline,
    defense: Defense,
    settings: CopySettings,
    folder: Path,
    run: TrackedRun,
    progress: Progress,
) -> tuple[CopyRecord, Row]:
    """Copy what `defender` serves under `defense`, and score the copy against the undefended victim."""
    trial, api, against = Trial(CRYPTANALYTIC, defense, settings.seed), None, ""
    folder /= EXTRACTION_FOLDER
    if defense != UNDEFENDED:
        folder, api = folder / trial.name, DefendedApi(defender, defense)
        against = f". Setting: {setting_name(defense.name, defense.strength, defense.variant)}"
    progress.step(f"Copying the model from labels alone, within {settings.max_queries:,} queries{against}")
    examples, held_out = arena.queries.double(), arena.evaluation.x.double()
    copy = copy_victim(arena.victim, examples, held_out, settings, folder, progress, api)
    record = copy.record
    attempt = Attempt(
        copy.model, record.random_inputs, record.queries, record.max_queries, record.seconds, 0, record.status
    )
    row = score(arena, trial, attempt)
    run.log_trial(trial.name, row_entry(row) | copy_entry(record, (copy.record_path, copy.model_path)))
    return record, row


def _summary(findings: Findings, report: Report) -> Entry:
    undefended = findings.comparison.undefended
    return Entry(
        params={"floor": DEFAULT_FLOOR},
        metrics={
            "victim_accuracy": undefended.served.victim_accuracy,
            "best_student_accuracy": undefended.best.accuracy,
            "epsilon": findings.epsilon,
            **({"extraction_queries": findings.copy.queries} if findings.copy else {}),
        },
        tags={"extractlab.verdict": report.headline},
        artifacts=(report.results_path, report.report_path),
    )
