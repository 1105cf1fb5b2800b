"""The tracked output folder of a sweep of either kind, from claiming it to its report."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from extractlab.analysis.findings import DIAGNOSIS_FILE, Findings, Page
from extractlab.analysis.report import REPORTED, Report, publish
from extractlab.analysis.sweep_prices import sweep_price_list
from extractlab.errors import InputError
from extractlab.evaluation.experiment import Experiment
from extractlab.evaluation.runs import Run
from extractlab.evaluation.store import TRIALS_FOLDER
from extractlab.storage import write_record
from extractlab.tracking.runs import Entry, TrackedRun, tracked_run
from extractlab.tune.reading import SweepSpec
from extractlab.workflows.folder import TUNE_FOLDER, Identity, run_folder
from extractlab.workflows.runner import Ended
from extractlab.workflows.sweep.plan import SweepOptions

SPEC_FILE, NETWORKS_FOLDER = "sweep.json", "networks"
OUTPUTS = (*REPORTED, SPEC_FILE, DIAGNOSIS_FILE, NETWORKS_FOLDER, TRIALS_FOLDER, TUNE_FOLDER)


@contextmanager
def sweep_folder(
    spec: SweepSpec, name: str, identity: Identity, trials: Collection[Run], options: SweepOptions
) -> Iterator[tuple[Path, TrackedRun]]:
    """Claim the folder and open its MLflow run."""
    identity = {"command": "sweep", "kind": spec.kind, "smoke": options.smoke, **identity}
    title = f"smoke test of {name}, not a result" if options.smoke else f"sweep {name}"
    with run_folder(options.out, identity, None, OUTPUTS) as folder:
        _check_none_dropped(folder.path, {trial.name for trial in trials})
        with tracked_run("sweep", title, folder.id) as run:
            write_record(folder.path / SPEC_FILE, spec.format_version, spec.model_dump(mode="json"))
            run.log(Entry(params=identity, artifacts=(folder.path / SPEC_FILE,)))
            yield folder.path, run


def publish_sweep(findings: Findings, ended: Ended, folder: Path, run: TrackedRun, *files: Path) -> Report:
    """Write and track a sweep's report on the trials that finished, and then raise if any failed."""
    report = publish(findings if ended.results else replace(findings, page=Page.INCOMPLETE), folder)
    if (
        ended.results and report.folder == folder
    ):  # or else its run keeps the finished files, as the folder does
        run.log(Entry(artifacts=(*report.files, *files)))
    ended.check(folder, report)
    return report


def priced(findings: Findings, experiment: Experiment) -> Findings:
    """The findings of a sweep, with the price list of their results."""
    if findings.failures:  # without them, the prices would be too high
        return findings
    knowledge = experiment.knowledge
    rows = 0 if knowledge.rows is None else len(knowledge.rows)
    prices = sweep_price_list(findings.results, experiment.baseline, rows, knowledge.examples is not None)
    return replace(findings, price_list=prices)


def _check_none_dropped(out: Path, names: Collection[str]) -> None:
    """Refuse a sweep that lacks a trial of its folder.

    Trials may be added to a folder. Dropping one would leave MLflow with runs that results.csv lacks.
    """
    if dropped := sorted(
        path.stem for path in (out / TRIALS_FOLDER).glob("*.json") if path.stem not in names
    ):
        raise InputError(
            f"{out} holds a different run: this sweep lacks its trial {dropped[0]}. Use another --out."
        )
