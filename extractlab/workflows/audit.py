"""`extractlab audit`: builds ADS-C for a victim, attacks it every way, and writes the verdict."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from extractlab.analysis.copy_record import CopyRecord
from extractlab.analysis.findings import Findings
from extractlab.analysis.report import REPORT_FILE, write_report
from extractlab.analysis.results import CRYPTANALYTIC, RESULTS_FILE, Row, write_results
from extractlab.analysis.switching import measure_switching
from extractlab.analysis.verdict import Verdict, judge
from extractlab.data.dataset import check_labels
from extractlab.data.loading import load_dataset, load_digits
from extractlab.data.splits import Splits, split
from extractlab.defenses.composition import DEFAULT_FLOOR, flip_thresholds
from extractlab.defenses.defense import Defense, DefenseName
from extractlab.defenses.penalty import calibrate, train_proxy
from extractlab.defenses.strengths import REGIME_QUANTILES, strength_grid
from extractlab.distillation.attackers import ATTACKERS
from extractlab.errors import InputError
from extractlab.models.loading import load_victim
from extractlab.models.victim import Victim, train_demo_victim
from extractlab.progress import Progress
from extractlab.runtime import ray_session
from extractlab.tracking.entries import copy_entry, row_entry
from extractlab.tracking.runs import Entry, TrackedRun, tracked_run
from extractlab.workflows.copying import CopySettings, copy_victim
from extractlab.workflows.folder import Identity, content_hash, run_folder, victim_hash
from extractlab.workflows.sweep import TRIALS_FOLDER, TUNE_FOLDER, run_trials
from extractlab.workflows.trials import Arena, Attempt, Trial, run_distillation, score

EXTRACTION_FOLDER = "extraction"
OUTPUTS = (RESULTS_FILE, REPORT_FILE, EXTRACTION_FOLDER, TRIALS_FOLDER, TUNE_FOLDER)
DEFENSES: tuple[DefenseName, ...] = ("ads", "ads-c")


@dataclass(frozen=True)
class Effort:
    name: str
    seeds: int
    quantiles: tuple[float, ...]  # of the flip thresholds; a saturating strength is always added
    max_queries: int  # for the extraction, unless the user sets a budget


STANDARD = Effort("standard", seeds=3, quantiles=REGIME_QUANTILES, max_queries=10_000_000)
QUICK = Effort("quick", seeds=2, quantiles=(), max_queries=3_000_000)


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
    proxy = train_proxy(splits.proxy, victim.classes, settings.seed)
    calibration = calibrate(proxy, splits.holdout.x, victim.logits(splits.holdout.x))
    arena = Arena(victim, calibration.penalty, splits.pool.x, splits.evaluation, settings.seed)
    on_pool, on_evaluation = (
        flip_thresholds(victim.logits(x), arena.penalty(x)) for x in (splits.pool.x, splits.evaluation.x)
    )
    trials = _grid(
        strength_grid(on_pool, effort.quantiles), range(settings.seed, settings.seed + effort.seeds)
    )
    progress.step("Starting Ray")
    with ray_session():
        named = {trial.name: trial for trial in trials}
        rows = run_trials(run_distillation, arena, named, Row, folder, run, progress)
        progress.step(f"Copying the model from labels alone, within {settings.max_queries:,} queries")
        record, row = _extraction_trial(arena, settings, folder / EXTRACTION_FOLDER, run, progress)
    progress.step("Measuring how often each neuron switches")
    switching = measure_switching(victim, splits.pool.x, settings.seed) if record.modelled else None
    return Findings(
        victim, splits, settings.seed, calibration, on_evaluation, (*rows, row), record, switching
    )


def _grid(strengths: tuple[float, ...], seeds: range) -> list[Trial]:
    defenses = [Defense(), *(Defense(name, strength) for name, strength in product(DEFENSES, strengths))]
    return [Trial(attack, defense, seed) for defense, attack, seed in product(defenses, ATTACKERS, seeds)]


def _extraction_trial(
    arena: Arena, settings: CopySettings, folder: Path, run: TrackedRun, progress: Progress
) -> tuple[CopyRecord, Row]:
    copy = copy_victim(arena.victim, arena.queries, arena.evaluation.x, settings, folder, progress)
    record, trial = copy.record, Trial(CRYPTANALYTIC, Defense(), settings.seed)
    attempt = Attempt(copy.model, record.random_inputs, record.queries, record.seconds, status=record.status)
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
