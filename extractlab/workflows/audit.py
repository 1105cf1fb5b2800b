"""`extractlab audit`: builds ADS-C for a victim, attacks it every way, and writes the verdict."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from extractlab.analysis.copy_record import CopyRecord
from extractlab.analysis.findings import Findings
from extractlab.analysis.report import REPORT_FILE, write_report
from extractlab.analysis.results import CRYPTANALYTIC, RESULTS_FILE, Row, write_results
from extractlab.analysis.switching import measure_switching
from extractlab.analysis.verdict import Verdict, judge
from extractlab.analysis.wording import setting_name
from extractlab.data.dataset import check_labels
from extractlab.data.loading import load_dataset, load_digits
from extractlab.data.splits import Splits, split
from extractlab.defenses.composition import DEFAULT_FLOOR, flip_thresholds
from extractlab.defenses.defender import DefendedApi, Defender
from extractlab.defenses.defense import Defense
from extractlab.defenses.diagnosis import diagnose
from extractlab.defenses.penalty import Calibration, calibrate
from extractlab.errors import InputError
from extractlab.models.blueprint import Blueprint
from extractlab.models.loading import load_victim
from extractlab.models.training import one_thread
from extractlab.models.victim import Victim, train_demo_victim
from extractlab.progress import Progress
from extractlab.runtime import ray_session
from extractlab.seeds import derive_seed
from extractlab.tracking.entries import copy_entry, row_entry
from extractlab.tracking.runs import Entry, TrackedRun, tracked_run
from extractlab.workflows.audit_plan import Effort, plan
from extractlab.workflows.copying import CopySettings, copy_victim
from extractlab.workflows.folder import Identity, content_hash, run_folder, victim_hash
from extractlab.workflows.sweep import TRIALS_FOLDER, TUNE_FOLDER, run_trials
from extractlab.workflows.trials import Arena, Attempt, Trial, run_distillation, score

EXTRACTION_FOLDER = "extraction"
OUTPUTS = (RESULTS_FILE, REPORT_FILE, EXTRACTION_FOLDER, TRIALS_FOLDER, TUNE_FOLDER)


@dataclass(frozen=True)
class Audit:
    verdict: Verdict
    report_path: Path
    results_path: Path


def audit_files(
    model: Path | None,
    data: Path | None,
    out: Path | None,
    effort: Effort,
    settings: CopySettings,
    progress: Progress,
) -> Audit:
    """Audit the model in a file on the data in another or, given neither, a demo network on digits."""
    if (model is None) != (data is None):
        raise InputError("Give --model and --data together, or neither for the demo on digits.")
    dataset = load_dataset(data) if data else load_digits()
    if model:
        victim = load_victim(model)
        victim.check_inputs(dataset.x, dataset.name)
        check_labels(dataset, victim.classes)
        splits = split(dataset, settings.seed)
    else:
        progress.step("Training a demo network on scikit-learn's digits")
        splits = split(dataset, settings.seed)
        victim = train_demo_victim(splits.pool.x, splits.pool.y, int(dataset.y.max()) + 1, settings.seed)
    settings = replace(settings, max_queries=settings.max_queries or effort.max_queries)
    identity: Identity = {
        "command": "audit",
        "model": victim_hash(victim),
        "data": content_hash([dataset.x, dataset.y]),
        "seed": settings.seed,
        "effort": effort.name,
    }
    with (
        run_folder(out, identity, settings.max_queries, OUTPUTS) as folder,
        tracked_run("audit", f"audit {victim.name}", folder.id) as run,
    ):
        run.log(Entry(params=identity))
        progress.step(f"Auditing {victim.name} in {folder.path}: {victim.summary}")
        findings = _measure(victim, splits, effort, settings, folder.path, run, progress)
        progress.step("Writing the report")
        audit = Audit(judge(findings), folder.path / REPORT_FILE, folder.path / RESULTS_FILE)
        write_results(findings.rows, audit.results_path)
        write_report(findings, audit.verdict, audit.report_path)
        run.log(_summary(findings, audit))
    return audit


def _measure(
    victim: Victim,
    splits: Splits,
    effort: Effort,
    settings: CopySettings,
    folder: Path,
    run: TrackedRun,
    progress: Progress,
) -> Findings:
    progress.step("Building ADS-C: the proxy, its gradient and two clones")
    pool, evaluation, seed = splits.pool.x, splits.evaluation, settings.seed
    calibration = build_penalty(victim, splits, effort.student, seed)
    # An audit's answers reach only its own attackers, so its secret may follow from the seed.
    defender = Defender(victim.logits, calibration.penalty, secret=f"audit {seed}".encode())
    arena = Arena(victim, defender.remembering(pool, evaluation.x), pool, evaluation, seed, effort.student)
    on_pool, on_evaluation = (arena.defender.signals(x) for x in (pool, evaluation.x))
    todo = plan(effort, flip_thresholds(on_pool.logits, on_pool.penalty), pool, seed)
    progress.step("Starting Ray")
    with ray_session():
        named = {trial.name: trial for trial in todo.students}
        rows = run_trials(run_distillation, arena, named, Row, folder, run, progress)
        records = []
        for defense in (Defense(), *todo.shifting):
            record, row = _extraction_trial(arena, defender, defense, settings, folder, run, progress)
            records.append(record)
            rows.append(row)
    progress.step("Measuring how often each neuron switches")
    switching = measure_switching(victim, pool, seed) if records[0].modelled else None
    thresholds = flip_thresholds(on_evaluation.logits, on_evaluation.penalty)
    diagnosis = diagnose(on_evaluation, evaluation.y)
    return Findings(
        victim, splits, seed, calibration, thresholds, tuple(rows), records[0], switching, diagnosis
    )


def build_penalty(victim: Victim, splits: Splits, proxy: Blueprint, seed: int) -> Calibration:
    """The proxy is float64, so that a row's penalty is the same in any batch."""
    with one_thread():
        trained = proxy.fit(
            splits.proxy.x, splits.proxy.y, victim.classes, derive_seed(seed, "proxy"), torch.float64
        )
    return calibrate(trained, splits.holdout.x, victim.logits(splits.holdout.x))


def _extraction_trial(
    arena: Arena,
    defender: Defender,
    defense: Defense,
    settings: CopySettings,
    folder: Path,
    run: TrackedRun,
    progress: Progress,
) -> tuple[CopyRecord, Row]:
    """Copy what `defender` serves under `defense`, and score the copy against the undefended victim."""
    trial, folder, api, against = (
        Trial(CRYPTANALYTIC, defense, settings.seed),
        folder / EXTRACTION_FOLDER,
        None,
        "",
    )
    if defense != Defense():
        folder, api = folder / trial.name, DefendedApi(defender, defense)
        against = f", through {setting_name(defense.name, defense.strength, defense.variant)}"
    progress.step(f"Copying the model from labels alone, within {settings.max_queries:,} queries{against}")
    copy = copy_victim(arena.victim, arena.queries, arena.evaluation.x, settings, folder, progress, api)
    record = copy.record
    attempt = Attempt(
        copy.model, record.random_inputs, record.queries, record.max_queries, record.seconds, 0, record.status
    )
    row = score(arena, trial, attempt)
    run.log_trial(trial.name, row_entry(row) | copy_entry(record, (copy.record_path, copy.model_path)))
    return record, row


def _summary(findings: Findings, audit: Audit) -> Entry:
    return Entry(
        params={"floor": DEFAULT_FLOOR, "precision": findings.victim.precision},
        metrics={
            "victim_accuracy": findings.extraction.victim_accuracy,
            "best_student_accuracy": findings.comparison.undefended.best.accuracy,
            "extraction_queries": findings.copy.queries,
            "epsilon": findings.calibration.penalty.epsilon,
        },
        tags={"extractlab.verdict": audit.verdict.headline},
        artifacts=(audit.results_path, audit.report_path),
    )
