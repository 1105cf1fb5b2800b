"""A sweep of `kind: distillation`: one teacher and one penalty, and a student for each place in the grids."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from extractlab.analysis.findings import DIAGNOSIS_FILE, DIAGNOSIS_FORMAT, DataSummary, Findings, Page
from extractlab.analysis.report import Report
from extractlab.attacks.interface import Knowledge
from extractlab.defenses.diagnosis import diagnose
from extractlab.defenses.penalty import calibrate
from extractlab.defenses.pipeline import ALL_SIGNALS, Pipeline
from extractlab.errors import InputError, RunError
from extractlab.evaluation.experiment import Experiment
from extractlab.evaluation.runs import Run
from extractlab.evaluation.store import TRIALS_FOLDER, Store
from extractlab.evaluation.task import TaskOptions
from extractlab.models.backbone import DEFAULT_BACKBONES, BackboneMissing, load_backbone
from extractlab.models.training import best_device
from extractlab.models.victim import Victim
from extractlab.progress import Progress
from extractlab.rows.pictures import image_of
from extractlab.rows.tables import mixed_table
from extractlab.runtime import ray_session
from extractlab.runtime.capacity import read_capacity
from extractlab.seeds import derive_seed
from extractlab.storage import read_record, write_record
from extractlab.targets.interface import HeldOut
from extractlab.targets.local import LocalTarget
from extractlab.targets.offers import Offer
from extractlab.tracking.runs import Entry
from extractlab.tune import smoke
from extractlab.tune.distillation_spec import DistillationSweep, NetworkSpec
from extractlab.tune.grid import reservation
from extractlab.workflows.backbone import OpenBackbone
from extractlab.workflows.folder import Identity, content_hash, file_hash
from extractlab.workflows.runner import Runner
from extractlab.workflows.sweep.data import SweepData, check_fit, load_sweep_data
from extractlab.workflows.sweep.folder import NETWORKS_FOLDER, priced, publish_sweep, sweep_folder
from extractlab.workflows.sweep.networks import NetworkStore, Training
from extractlab.workflows.sweep.plan import SweepOptions, distillation_trials


def sweep_distillation(spec: DistillationSweep, options: SweepOptions, progress: Progress) -> Report:
    progress.step("Loading the data")
    data = load_sweep_data(spec)
    trials = distillation_trials(spec, len(data.train))
    check_fit(spec, data)
    opened = _backbone(spec, data, trials, progress)
    with sweep_folder(spec, spec.name, _identity(spec, data), trials, options) as (folder, run):
        progress.step(f"Sweeping {spec.name} in {folder}")
        device = best_device()
        has_trials = any((folder / TRIALS_FOLDER).glob("*.json"))
        store = NetworkStore(folder / NETWORKS_FOLDER, options.cache, has_trials, device, progress)
        progress.step("Starting Ray")
        with ray_session():
            gpu_share = 1 / options.trials_per_gpu
            reservation(read_capacity(), gpu_share)  # refused now, before any training
            experiment = _experiment(
                spec, data, data.teacher or _trained_teacher(spec, data, store), store, folder
            )
            features = opened.caching(data.train.x, experiment.target.reference(None, False), progress, None)
            experiment = replace(experiment, knowledge=replace(experiment.knowledge, backbone=features))
            with suppress(RunError):  # the trials go on without MLflow, and the report logs this again
                run.log(Entry(artifacts=(folder / DIAGNOSIS_FILE,)))
            runner = Runner(Store(experiment, folder, Page.DISTILLATION.columns), run, progress)
            ended = runner.on_tune(trials, gpu_share)
        progress.step("Writing the report")
        findings = Findings(
            page=Page.DISTILLATION,
            title=f"{spec.name}: smoke test, not a result" if options.smoke else spec.name,
            results=tuple(ended.results.values()),
            failures=ended.failures,
            warnings=(smoke.WARNING,) if options.smoke else (),
            notes=tuple(_notes(spec, data)),
            data=DataSummary(data.name, len(data.test)),
            diagnosis=read_record(folder / DIAGNOSIS_FILE, DIAGNOSIS_FORMAT, dict),
        )
        return publish_sweep(priced(findings, experiment), ended, folder, run, folder / DIAGNOSIS_FILE)


def _backbone(
    spec: DistillationSweep, data: SweepData, trials: Sequence[Run], progress: Progress
) -> OpenBackbone:
    """The backbone, if a trial needs one. A sweep names its attacks, so it cannot go on without."""
    if not (needy := [trial.attack.name for trial in trials if Offer.BACKBONE in trial.attack.needs]):
        return OpenBackbone()
    if (image := image_of(data.train.inputs)) is None:
        raise InputError(f"The attack {needy[0]} needs pictures, and these rows are not. Give data.image.")
    try:
        return OpenBackbone(load_backbone(spec.backbone, image, data.train.x, progress.note))
    except BackboneMissing as error:
        raise InputError(f"The attack {needy[0]} needs its backbone, but {error}.") from error


def _trained_teacher(spec: DistillationSweep, data: SweepData, store: NetworkStore) -> Victim:
    blueprint, seed = spec.teacher.blueprint(data.train.inputs), derive_seed(spec.setup_seed, "teacher")
    network = store.trained(Training("teacher", blueprint, data.train.x, data.train.y, data.classes, seed))
    return Victim(network, blueprint.architecture, input_dim=data.train.x.shape[1], inputs=data.train.inputs)


def _experiment(
    spec: DistillationSweep, data: SweepData, teacher: Victim, store: NetworkStore, folder: Path
) -> Experiment:
    """Build the defense, write its diagnosis, and compute what every trial would otherwise compute again."""
    inputs, seed = data.train.inputs, spec.setup_seed
    teacher = replace(
        teacher, network=teacher.network.cpu(), takes_gpu=True
    )  # so that any worker can receive it
    targets = (
        data.proxy.y if spec.proxy.learns_from == "labels" else teacher.logits(data.proxy.x).softmax(dim=1)
    )
    proxy = store.trained(
        Training(
            "proxy",
            spec.proxy.blueprint(inputs),
            data.proxy.x,
            targets,
            data.classes,
            derive_seed(seed, "proxy"),
        )
    )
    store.progress.step("Computing the teacher's logits and the penalty")
    calibration = calibrate(proxy, data.holdout.x, teacher.logits(data.holdout.x), spec.epsilon)
    # Made from the seed, so that a sweep can be repeated. No attacker is given it.
    secret = hashlib.sha256(f"{seed}/secret".encode()).digest()
    pipeline, rows = (
        Pipeline(teacher.logits, penalty=calibration.penalty.for_workers(), secret=secret),
        data.train.x,
    )
    target = LocalTarget(teacher, pipeline, HeldOut.of(data.test), rows, seed).for_students(
        rows, progress=store.progress.update
    )
    # The one that the finished trials were run under stays: another processor would round it otherwise.
    if not (store.has_trials and (folder / DIAGNOSIS_FILE).exists()):
        diagnosis = diagnose(target.pipeline.signals(data.test.x, ALL_SIGNALS), data.test.y)
        record = {"diagnosis": diagnosis.to_json(), "calibration": calibration.to_json()}
        write_record(folder / DIAGNOSIS_FILE, DIAGNOSIS_FORMAT, record)
    knowledge = Knowledge.of_rows(rows, teacher.classes, student=spec.student.blueprint(inputs))
    return Experiment(target, knowledge, TaskOptions().for_labels(data.train.y, teacher.classes))


def _identity(spec: DistillationSweep, data: SweepData) -> Identity:
    """The sweep's identity, without its grids: a folder can take more trials, as their names differ."""
    given, table = data.teacher, mixed_table(data.train.inputs)
    return {
        "name": spec.name,
        "data": data.name,
        "data_hash": content_hash(
            [data.train.x, data.train.y, data.test.x, data.test.y],
            table.identity if table else repr(image_of(data.train.inputs)),
        ),
        "teacher": given.fingerprint if given else _described(spec.teacher),
        "proxy": _described(spec.proxy),
        "student": _described(spec.student),
        "holdout": spec.holdout,
        "epsilon": spec.epsilon or "calibrated",
        "setup_seed": spec.setup_seed,
        **({} if spec.backbone == DEFAULT_BACKBONES[0] else {"backbone": spec.backbone}),
    }


def _described(network: NetworkSpec) -> str:
    """The network's settings as text, with the hash of its starting weights in place of their path."""
    start = f" {file_hash(network.weights)}" if network.weights else ""
    return network.model_dump_json(exclude_none=True, exclude={"weights"}) + start


def _notes(spec: DistillationSweep, data: SweepData) -> list[str]:
    given = data.teacher
    notes = [
        f"Teacher: {given.name if given else spec.teacher.architecture}. Proxy: {spec.proxy.architecture}. "
        f"Student: {spec.student.architecture}. The attackers hold the {len(data.train):,} training rows of "
        f"{data.name}, without labels. {len(data.holdout):,} of them give the penalty's gradient."
    ]
    if given:
        notes.append(f"If {given.name} was trained on the test rows, its accuracy here is too high.")
        notes += given.notes
    return notes
