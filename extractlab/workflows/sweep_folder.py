"""The tracked output folder of a sweep of either kind."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from extractlab.analysis.reporting import REPORTED
from extractlab.analysis.results import DIAGNOSIS_FILE
from extractlab.errors import InputError
from extractlab.storage import write_record
from extractlab.tracking.runs import Entry, TrackedRun, tracked_run
from extractlab.tune.reading import Spec
from extractlab.workflows.folder import TRIALS_FOLDER, TUNE_FOLDER, Identity, run_folder
from extractlab.workflows.sweep_plan import SweepOptions

SPEC_FILE, NETWORKS_FOLDER = "sweep.json", "networks"
OUTPUTS = (*REPORTED, SPEC_FILE, DIAGNOSIS_FILE, NETWORKS_FOLDER, TRIALS_FOLDER, TUNE_FOLDER)


@contextmanager
def sweep_folder(
    spec: Spec, name: str, identity: Identity, trials: Collection[str], options: SweepOptions
) -> Iterator[tuple[Path, TrackedRun]]:
    """Claim the folder and open its MLflow run."""
    identity = {"command": "sweep", "kind": spec.kind, "smoke": options.smoke, **identity}
    title = f"smoke test of {name}, not a result" if options.smoke else f"sweep {name}"
    with run_folder(options.out, identity, None, OUTPUTS) as folder:
        _check_none_dropped(folder.path, trials)
        with tracked_run("sweep", title, folder.id) as run:
            write_record(folder.path / SPEC_FILE, spec.format_version, spec.model_dump(mode="json"))
            run.log(Entry(params=identity, artifacts=(folder.path / SPEC_FILE,)))
            yield folder.path, run


def _check_none_dropped(out: Path, names: Collection[str]) -> None:
    """Trials may be added to a folder. Dropping one would leave MLflow with runs that results.csv lacks."""
    if dropped := sorted(
        path.stem for path in (out / TRIALS_FOLDER).glob("*.json") if path.stem not in names
    ):
        raise InputError(
            f"{out} holds a different run: this sweep lacks its trial {dropped[0]}. Use another --out."
        )
