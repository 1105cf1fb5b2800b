"""The audit of an endpoint: every attack against it as it is, within one budget."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch

from extractlab.analysis.findings import DataSummary, Findings, Page, Traffic
from extractlab.analysis.report import REPORTED, Report
from extractlab.attacks.cryptanalysis.attack import Cryptanalysis
from extractlab.attacks.interface import Family
from extractlab.attacks.registry import attacks_of
from extractlab.data.dataset import Data
from extractlab.data.matching import match_labels
from extractlab.data.splits import split
from extractlab.errors import InputError, RunError
from extractlab.evaluation.curves import CURVES_FOLDER
from extractlab.evaluation.evaluate import ScoredCopy
from extractlab.evaluation.result import Result
from extractlab.evaluation.trials import TRIALS_FOLDER, Experiment, Trial, TrialStore
from extractlab.executor import ThreadExecutor
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.progress import Progress
from extractlab.targets.endpoint.client import InputsRejected
from extractlab.targets.endpoint.samples import buy_in_step
from extractlab.targets.endpoint.session import (
    ANSWERS_FOLDER,
    QUERIES_FILE,
    UNCHECKED,
    Samples,
    Session,
    stored_samples,
)
from extractlab.targets.endpoint.target import EndpointTarget
from extractlab.targets.interface import HeldOut
from extractlab.targets.meter import FAILED_REQUESTS
from extractlab.targets.offers import MOST_PIXELS_UNSEEN, NOT_CONTINUOUS, REFUSES_OTHER_INPUTS, Offer, Offers
from extractlab.targets.oracle import BudgetSpent
from extractlab.tracking.runs import Entry, TrackedRun, tracked_run
from extractlab.workflows.arguments import AttackOptions
from extractlab.workflows.audit.endpoint_prices import price_endpoint
from extractlab.workflows.audit.gate import publish_audit
from extractlab.workflows.audit.plan import Effort, not_run, students
from extractlab.workflows.audit.pricing import PriceOptions
from extractlab.workflows.backbone import check_backbone
from extractlab.workflows.endpoint import MOST_FEATURES, knowledge_of, numbered, open_endpoint, with_fallback
from extractlab.workflows.folder import EXTRACTION_FOLDER, extraction_folder, run_folder
from extractlab.workflows.opening import Sources, task_of
from extractlab.workflows.remote import Remote
from extractlab.workflows.trials import Runner

OUTPUTS = (*REPORTED, EXTRACTION_FOLDER, TRIALS_FOLDER, CURVES_FOLDER, ANSWERS_FOLDER, QUERIES_FILE)
FEWEST_QUERIES = 100
NO_QUERY_LEFT = "no query was left for it"
# The most of the budget for each use. The label-only extraction gets what they leave.
POOL_SHARE, HELD_OUT_SHARE, RANDOM_SHARE, SPARE_SHARE = 0.5, 0.25, 0.05, 0.025
MADE_INPUTS_SHARE = 0.1  # for all the students that make inputs of their own, over all seeds
OTHER_EXTRACTIONS_SHARE = 0.25  # for all the other attacks that recover weights


def audit_endpoint(
    remote: Remote,
    sources: Sources,
    out: Path | None,
    effort: Effort,
    options: AttackOptions,
    pricing: PriceOptions,
    progress: Progress,
) -> Report:
    if options.max_queries is not None and options.max_queries < FEWEST_QUERIES:
        raise InputError(f"An audit needs --max-queries of at least {FEWEST_QUERIES}.")
    if effort.networks.proxy is not None:
        raise InputError("With --url, ADS-C's proxy has the student's architecture. Leave out --proxy.")
    with open_endpoint(remote, sources, options, labelled=True) as opened:
        model, data = opened.model, opened.data
        if data is None:
            raise InputError(
                "An audit of --url needs labelled rows as --data. The demo model's are 'digits'."
            )
        if model.classes:  # now, so that labels that do not fit cost no query
            match_labels(data, model.classes, model.class_names)
        check_backbone(pricing.backbone, data.rows.image)
        task_of(sources.task, data, model.classes or max(int(part.y.max()) for part in data.parts) + 1)
        splits, (student, _) = (
            split(data.rows, options.seed, data.test),
            effort.networks.blueprints(data.rows.image, data.rows.schema, sources.options.size is not None),
        )
        identity = opened.identity("audit", options.seed) | {
            "effort": effort.name,
            "student": student.architecture,
        }
        path = out or opened.default_folder(identity)
        with run_folder(path, identity, opened.max_queries, OUTPUTS) as folder:
            samples = stored_samples(
                path,
                splits.pool.x,
                splits.evaluation.x,
                options.seed,
                None,
                scored=True,
                schema=student.schema,
            )
            with (
                opened.session(path, path / EXTRACTION_FOLDER, samples, progress) as session,
                tracked_run("audit", f"audit {model.name}", folder.id) as run,
            ):
                run.log(Entry(params=identity, tags={"extractlab.url": model.url}))
                progress.step(f"Auditing {model.url} in {path}, within {opened.max_queries:,} queries")
                findings = _measure(
                    session, data, sources, student, effort, options, pricing, path, run, progress
                )
                progress.step("Writing the report")
                report = publish_audit(findings, path, run)
                accuracy = findings.results[0].number("served_accuracy")
                run.log(Entry(metrics={"queries": findings.traffic.queries, "served_accuracy": accuracy}))
                return report


def _measure(
    session: Session,
    data: Data,
    sources: Sources,
    student: Blueprint,
    effort: Effort,
    options: AttackOptions,
    pricing: PriceOptions,
    folder: Path,
    run: TrackedRun,
    progress: Progress,
) -> Findings:
    session, offers = _buy_samples(session, data)
    endpoint, samples = session.endpoint, session.samples
    width = None if samples.pool.scores is None else samples.pool.scores.shape[1]
    data, classes = numbered(endpoint, data, torch.cat([samples.pool.labels, samples.held_out.labels]), width)
    splits, task = split(data.rows, options.seed, data.test), task_of(sources.task, data, classes)
    doubt = endpoint.doubt_about_scores if width is None else None
    warnings = (*session.warnings, *filter(None, [doubt]), *_rejections(samples))
    evaluation = splits.evaluation.take(samples.held_out.places[: len(samples.held_out)])
    if task.threshold is not None and Offer.PROBABILITIES not in offers:
        task = replace(task, threshold=None)
        warnings += (
            "The endpoint serves labels only, so they are its decisions, and --threshold was not used.",
        )
    target = EndpointTarget(session, HeldOut.of(evaluation), offers)
    knowledge = replace(knowledge_of(session, options), classes=classes, student=student)
    runner, main = (
        Runner(TrialStore(experiment, folder, Page.ENDPOINT.columns), run, progress)
        for experiment in (Experiment(target, knowledge), with_fallback(target, knowledge, FAILED_REQUESTS))
    )
    results, left_out = _run_students(runner, session, effort, options.seed)
    extractions = cache(partial(_run_extractions, main, runner, session, options))
    attacker = replace(knowledge, seed=options.seed)
    prices = price_endpoint(target, attacker, splits, task, effort, pricing, runner, lambda: extractions()[0])
    copies, untested = extractions()
    gaps = (*_gaps(endpoint.refusal, untested, offers), *prices.gaps)
    prices = replace(prices, gaps=gaps, is_unchecked=UNCHECKED in session.warnings)
    logits = ("Its scores are not probabilities, and were read as logits.",) if target.serves_logits else ()
    commonest = int(evaluation.y.bincount().max()) / len(evaluation)
    return Findings(
        page=Page.ENDPOINT,
        results=(*results, *(copy.result for copy in copies)),
        price_list=prices,
        warnings=warnings,
        notes=(*endpoint.notes, *logits, *data.notes),
        traffic=Traffic(
            endpoint.model.url,
            endpoint.budget.counts,
            endpoint.budget.max_queries,
            endpoint.refusal,
            doubt is not None,
        ),
        data=DataSummary(
            data.rows.name, from_test=sources.held_out or data.test is not None, commonest_class=commonest
        ),
        seed=options.seed,
        student=student.architecture,
        left_out=left_out,
        copies={copy.result.attack: copy.record for copy in copies if copy.record},
        untested=untested,
    )


def _gaps(refusal: str | None, untested: Mapping[str, str], offers: Offers) -> list[str]:
    """Why attacks that apply to the endpoint were not run to their end."""
    if refusal:
        return [f"The audit was cut short, because {refusal}. Once it allows more, the same command resumes."]
    if NO_QUERY_LEFT in (*untested.values(), *offers.lacking.values()):
        return ["No query was left for some attacks. Raise --max-queries, and the same command goes on."]
    return []


def _buy_samples(session: Session, data: Data) -> tuple[Session, Offers]:
    """Pay for the answers that the trials share, and learn from them what the endpoint offers.

    If it rejects random inputs, the session that comes back scores copies on shuffled rows instead.
    """
    endpoint, samples = session.endpoint, session.samples
    lacking = {Offer.KNOWN_DEFENSE: "its defense cannot be seen from outside"}
    if endpoint.model.input.schema:
        lacking[Offer.CONTINUOUS] = NOT_CONTINUOUS
    if large := endpoint.model.input_dim > (MOST_FEATURES if data.rows.image is None else MOST_PIXELS_UNSEEN):
        lacking[Offer.FULLY_CONNECTED] = "its inputs are large, and it is not known to be fully connected"
    shares = {samples.pool: POOL_SHARE, samples.held_out: HELD_OUT_SHARE, samples.random: RANDOM_SHARE}
    shares[samples.spare] = 0 if large else SPARE_SHARE
    wanted = [(sample, int(share * endpoint.budget.max_queries)) for sample, share in shares.items()]
    rejects = len(samples.shuffled) > 0
    if not rejects:
        try:
            buy_in_step(endpoint, wanted)
        except InputsRejected:
            rejects = True
    if rejects:
        buy_in_step(endpoint, wanted[:2])  # this raises again if it was the user's rows that were refused
        with suppress(InputsRejected):
            samples.shuffled.buy(endpoint, wanted[2][1])
        session = replace(session, samples=replace(samples, random=samples.shuffled))
        lacking[Offer.ANY_INPUT] = REFUSES_OTHER_INPUTS
    if not (len(samples.pool) and len(samples.held_out)):
        raise RunError(
            f"Too few rows were answered for an audit: {endpoint.refusal or 'the query budget ran out'}. "
            "Raise the budget, and the same command resumes."
        )
    if not (len(samples.random) or large):
        lacking.setdefault(Offer.ANY_INPUT, NO_QUERY_LEFT)
    if samples.pool.scores is None:
        lacking[Offer.PROBABILITIES] = "it gave labels only"
    return session, Offers(lacking)


def _rejections(samples: Samples) -> list[str]:
    found = []
    if count := len(samples.pool.rejected) + len(samples.held_out.rejected):
        found.append(f"The endpoint rejected {count:,} of the data's rows, which were left out.")
    if samples.random is samples.shuffled:
        found.append(
            "The endpoint rejects random inputs, so attacks that make up inputs were not run. Made-up inputs "
            "here are real rows with each column shuffled."
        )
    return found


def _run_students(
    runner: Runner, session: Session, effort: Effort, seed: int
) -> tuple[list[Result], tuple[str, ...]]:
    """The students' results, and a sentence on each that could not be run.

    They share the answers to the attackers' rows, which are paid for once.
    """
    experiment, budget, pool = runner.store.experiment, session.endpoint.budget, len(session.samples.pool)
    offers, attacks, results, left_out = experiment.target.offers, [], [], {}
    for attack in students(effort.adaptive_at_endpoint):
        if attack.reads_probabilities() and Offer.PROBABILITIES not in offers:
            left_out[""] = "It gave labels only, so no attacker that reads probabilities applies."
        elif (reason := attack.applies(offers, experiment.knowledge)) is None:
            attacks.append(attack)
        elif Offer.KNOWN_DEFENSE not in attack.needs:  # the page says that no defense is seen
            left_out[attack.name] = not_run(attack, reason)
    makers = effort.seeds * max(1, sum(attack.makes_inputs() for attack in attacks))
    allowance = min(int(MADE_INPUTS_SHARE * budget.max_queries) // makers, effort.made_inputs_per_row * pool)
    runner.progress.step(f"Training {len(attacks) * effort.seeds} students on the answers to {pool:,} rows")
    for attack, each in product(attacks, range(seed, seed + effort.seeds)):
        made = allowance if attack.makes_inputs() else 0
        trial, copy = Trial(f"{attack.name}_seed{each}", attack, each, pool + made), None
        if made <= budget.remaining:
            with suppress(BudgetSpent, InputsRejected):
                copy = runner.here(trial)
        # A result that cannot be renewed stays, since leaving an attacker out would flatter the endpoint.
        if (copy := copy or runner.store.earlier(trial)) is None:
            rows = "own" if Offer.ANY_INPUT in attack.needs else "noisy"
            left_out[attack.name] = (
                f"{attack.name.capitalize()} was not run for every seed: "
                f"its {rows} rows were not all answered."
            )
            continue
        results.append(copy.result)
        runner.log(trial, copy)
        runner.progress.update(f"Students trained: {len(results)}")
    return results, tuple(left_out.values())


def _run_extractions(
    main: Runner, plain: Runner, session: Session, options: AttackOptions
) -> tuple[list[ScoredCopy], dict[str, str]]:
    """The copies of the attacks that recover weights, and the reason for each that was not run.

    `main` runs the label-only extraction, and `plain` any other.
    """
    endpoint, copies, untested = session.endpoint, [], {}
    others = [attack for attack in attacks_of(Family.EXTRACTION) if not isinstance(attack, Cryptanalysis)]
    total = endpoint.budget.max_queries
    runs = [(plain, attack, int(OTHER_EXTRACTIONS_SHARE * total) // len(others)) for attack in others]
    for runner, attack, budget in (*runs, (main, Cryptanalysis(), total)):  # the last takes all that is left
        experiment, name = runner.store.experiment, f"{attack.name}_seed{options.seed}"
        if reason := attack.applies(experiment.target.offers, experiment.knowledge):
            untested[attack.name] = reason
            continue
        folder = extraction_folder(runner.store.folder, name, runner is main)
        trial = Trial(name, attack, options.seed, budget, folder=folder)
        answers = "its probabilities" if attack.reads_probabilities() else "labels alone"
        runner.progress.step(
            f"Copying it from {answers}, within the {endpoint.budget.remaining:,} queries left"
        )
        try:
            copy = runner.here(
                trial, nullcontext(ThreadExecutor(options.workers, endpoint.connection.interrupt))
            )
        except InputsRejected:
            untested[attack.name] = REFUSES_OTHER_INPUTS
        except BudgetSpent:
            untested[attack.name] = NO_QUERY_LEFT
        else:
            copies.append(copy)
            runner.log(trial, copy)
    return copies, untested
