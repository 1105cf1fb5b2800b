"""`extractlab extract`: from a model file to a scored copy in a tracked folder."""

from pathlib import Path

from extractlab.data.loading import load_inputs
from extractlab.data.splits import split_rows
from extractlab.models.loading import load_victim
from extractlab.progress import Progress
from extractlab.tracking.entries import copy_entry
from extractlab.tracking.runs import Entry, tracked_run
from extractlab.workflows.copying import (
    MODEL_FILE,
    RECORD_FILE,
    ROUNDS_FOLDER,
    Copy,
    CopySettings,
    check_bounds,
    copy_victim,
)
from extractlab.workflows.folder import Identity, content_hash, run_folder, victim_hash


def extract_from_files(
    model: Path, data: Path | None, out: Path | None, settings: CopySettings, progress: Progress
) -> Copy:
    victim = load_victim(model)
    check_bounds(settings.bounds, victim)
    x = examples = held_out = None
    if data is not None:
        x = load_inputs(data)
        victim.check_inputs(x, data.name)
        evaluation, pool = split_rows(len(x), settings.seed)
        examples, held_out = x[pool], x[evaluation] if len(evaluation) else None
    identity: Identity = {
        "command": "extract",
        "model": victim_hash(victim),
        "data": None if x is None else content_hash([x]),
        "seed": settings.seed,
        "bounds": settings.bounds and list(settings.bounds),
        "cross_layer": settings.cross_layer,
    }
    with (
        run_folder(out, identity, settings.max_queries, (RECORD_FILE, MODEL_FILE, ROUNDS_FOLDER)) as folder,
        tracked_run("extract", f"extract {victim.name}", folder.id) as run,
    ):
        run.log(Entry(params=identity))
        progress.step(f"Loaded {victim.name}: {victim.summary}")
        progress.step("Copying it from labels alone")
        copy = copy_victim(victim, examples, held_out, settings, folder.path, progress)
        run.log(copy_entry(copy.record, (copy.record_path, copy.model_path)))
    return copy
