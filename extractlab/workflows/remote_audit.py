"""`extractlab audit --url`: every attacker against an endpoint as it is, within one budget."""

from dataclasses import replace
from pathlib import Path

import torch

from extractlab.analysis.copy_record import CopyRecord
from extractlab.analysis.endpoint_report import EndpointFindings
from extractlab.analysis.reporting import REPORTED, Report, publish
from extractlab.analysis.results import (
    CRYPTANALYTIC,
)
from extractlab.data.source import Data, match_labels
from extractlab.data.splits import split
from extractlab.errors import InputError, RunError
from extractlab.models.blueprint import Blueprint
from extractlab.progress import Progress
from extractlab.targets.endpoint.client import Rejected
from extractlab.targets.meter import FAILED_REQUESTS
from extractlab.tracking.entries import copy_entry, row_entry
from extractlab.tracking.runs import Entry, TrackedRun, tracked_run
from extractlab.workflows.audit_plan import Effort
from extractlab.workflows.copying import ROUNDS_FOLDER, CopySettings
from extractlab.workflows.folder import EXTRACTION_FOLDER, TRIALS_FOLDER, run_folder
from extractlab.workflows.opening import Sources
from extractlab.workflows.reach import MOST_PIXELS_UNSEEN, PICKY
from extractlab.workflows.remote import (
    ANSWERS_FOLDER,
    QUERIES_FILE,
    TRAINING,
    Remote,
    Session,
    opened,
    session_in,
)
from extractlab.workflows.remote_copy import MOST_FEATURES, copy_endpoint
from extractlab.workflows.remote_samples import buy_in_step
from extractlab.workflows.remote_students import Bench, run_students, score

OUTPUTS = (*REPORTED, EXTRACTION_FOLDER, TRIALS_FOLDER, ANSWERS_FOLDER, QUERIES_FILE)
FEWEST_QUERIES = 100
# The most of the budget for each use. The label-only extraction gets what they and smoothing leave.
POOL_SHARE, HELD_OUT_SHARE, RANDOM_SHARE, SPARE_SHARE = 0.5, 0.25, 0.05, 0.025


def audit_endpoint(
    remote: Remote,
    sources: Sources,
    out: Path | None,
    effort: Effort,
    settings: CopySettings,
    progress: Progress,
) -> Report:
    if settings.max_queries is not None and settings.max_queries < FEWEST_QUERIES:
        raise InputError(f"An audit needs --max-queries of at least {FEWEST_QUERIES}.")
    if effort.proxy is not None:
        raise InputError("With --url no defense is built, so there is no proxy. Leave out --proxy.")
    with opened(remote, sources, settings, labelled=True) as target:
        model, data = target.model, target.data
        if data is None:
            raise InputError(
                "An audit of --url needs labelled rows as --data. The demo model's are 'digits'."
            )
        if model.classes:  # now, so that labels that do not fit cost no query
            match_labels(data, model.classes, model.class_names)
        splits, (student, _) = split(data.rows, settings.seed, data.test), effort.blueprints(data.rows.image)
        identity = target.identity("audit", settings.seed) | {
            "effort": effort.name,
            "student": student.architecture,
        }
        path, pool, held_out = out or target.default_folder(identity), splits.pool.x, splits.evaluation.x
        rounds = path / EXTRACTION_FOLDER / ROUNDS_FOLDER
        with (
            run_folder(path, identity, target.max_queries, OUTPUTS) as folder,
            session_in(path, rounds, target, pool, held_out, settings, progress, scored=True) as session,
            tracked_run("audit", f"audit {model.name}", folder.id) as run,
        ):
            run.log(Entry(params=identity, tags={"extractlab.url": model.url}))
            progress.step(f"Auditing {model.url} in {path}, within {target.max_queries:,} queries")
            found = _measure(session, data, student, effort, settings, path, run, progress)
            progress.step("Writing the report")
            return _published(found, path, run)


def _published(found: EndpointFindings, folder: Path, run: TrackedRun) -> Report:
    report = publish(found, folder)
    metrics = {"queries": found.queries, "served_accuracy": found.rows[0].served_accuracy}
    files = (report.results_path, report.report_path)
    run.log(Entry(metrics=metrics, tags={"extractlab.verdict": found.headline}, artifacts=files))
    return report


def _measure(
    session: Session,
    data: Data,
    student: Blueprint,
    effort: Effort,
    settings: CopySettings,
    folder: Path,
    run: TrackedRun,
    progress: Progress,
) -> EndpointFindings:
    endpoint, untested = session.endpoint, _buy(session, data)
    data, classes = _numbered(session, data)
    evaluation = split(data.rows, settings.seed, data.test).evaluation.take(
        torch.arange(len(session.held_out))
    )
    bench = Bench(session, evaluation, classes, student)
    rows, left_out = run_students(bench, effort, settings.seed, folder / TRIALS_FOLDER, run, progress)
    record: CopyRecord | None = None
    if untested is None:
        progress.step(f"Copying it from labels alone, within the {endpoint.budget.remaining:,} queries left")
        try:
            examples = session.pool.rows
            copy = copy_endpoint(
                session, examples, settings, (TRAINING, FAILED_REQUESTS), folder / EXTRACTION_FOLDER, progress
            )
        except Rejected:
            untested = PICKY
        else:
            record, seed, most = copy.record, settings.seed, endpoint.budget.max_queries
            rows.append(
                score(
                    bench,
                    copy.model,
                    CRYPTANALYTIC,
                    seed,
                    record.queries,
                    most,
                    record.seconds,
                    record.status,
                )
            )
            entry = row_entry(rows[-1]) | copy_entry(record, (copy.record_path, copy.model_path))
            run.log_trial(f"{CRYPTANALYTIC}_seed{seed}", entry)
    logits = ("Its scores are not probabilities, and were read as logits.",) if bench.serves_logits else ()
    return EndpointFindings(
        url=endpoint.model.url,
        data_name=data.rows.name,
        from_test=data.test is not None,
        commonest_class=int(evaluation.y.bincount().max()) / len(evaluation),
        student=student.architecture,
        rows=tuple(rows),
        copy=record,
        untested=untested,
        left_out=left_out,
        counts=endpoint.budget.counts,
        max_queries=endpoint.budget.max_queries,
        refusal=endpoint.refusal,
        doubts=session.warnings,
        notes=(*logits, *data.notes),
    )


def _buy(session: Session, data: Data) -> str | None:
    """Pays for the answers that the trials share. Returns why no extraction can follow, if none can."""
    endpoint, image, untested = session.endpoint, data.rows.image, None
    if endpoint.model.input_dim > (MOST_FEATURES if image is None else MOST_PIXELS_UNSEEN):
        untested = "its inputs are large, and it is not known to be fully connected"
    shares = {session.pool: POOL_SHARE, session.held_out: HELD_OUT_SHARE, session.random: RANDOM_SHARE}
    shares[session.spare] = 0 if untested else SPARE_SHARE
    wanted = [(sample, int(share * endpoint.budget.max_queries)) for sample, share in shares.items()]
    try:
        buy_in_step(endpoint, wanted)
    except Rejected:
        buy_in_step(endpoint, wanted[:2])  # this raises again if it was the user's rows that were refused
        untested = PICKY
    if not (len(session.pool) and len(session.held_out)):
        raise RunError(
            f"Too few rows were answered for an audit: {endpoint.refusal or 'the query budget ran out'}. "
            "Raise the budget, and the same command resumes."
        )
    return untested or (None if len(session.random) else "no query was left for it")


def _numbered(session: Session, data: Data) -> tuple[Data, int]:
    """The data with the endpoint's class indices, and their number, which its answers may have to tell."""
    model, scores = session.endpoint.model, session.pool.scores
    if classes := model.classes or (0 if scores is None else scores.shape[1]):
        return match_labels(data, classes, model.class_names), classes
    seen = (session.pool.labels, session.held_out.labels, *(part.y for part in data.parts))
    note = (
        "The endpoint names no classes. Its labels were taken to be the data's, with names in sorted order."
    )
    return replace(data, notes=(*data.notes, note)), int(torch.cat(seen).max()) + 1
