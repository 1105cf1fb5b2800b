"""`extractlab extract`: from a model file to a scored copy in a tracked folder."""

from pathlib import Path

from extractlab.data.splits import split_inputs
from extractlab.errors import InputError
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
from extractlab.workflows.folder import Identity, content_hash, run_folder
from extractlab.workflows.opening import Sources, open_sources
from extractlab.workflows.reach import PICKY, is_picky, unmodelled


def extract_sources(sources: Sources, out: Path | None, settings: CopySettings, progress: Progress) -> Copy:
    victim, data = open_sources(sources, labelled=False)
    check_bounds(settings.bounds, victim)
    examples = held_out = None
    if data is not None:
        held_out, examples = (x.double() for x in split_inputs(data.rows, settings.seed, data.test))
        victim.check_inputs(held_out if len(held_out) else examples, data.rows.name)
        held_out = held_out if len(held_out) else None
        if settings.bounds is None and is_picky(victim, examples):
            raise InputError(
                f"{victim.name} cannot be extracted: {PICKY}. Give --bounds, or audit it instead."
            )
    if settings.max_queries is None and (reason := unmodelled(victim, data.rows.image if data else None)):
        raise InputError(
            f"Extraction models only fully connected networks, and {victim.name} is none: {reason}. "
            "Audit it instead, or give --max-queries to try all the same."
        )
    identity: Identity = {
        "command": "extract",
        "model": victim.fingerprint,
        "data": content_hash(part.x for part in data.parts) if data else None,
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
        for note in (*victim.notes, *(data.notes if data else ())):
            progress.step(note)
        progress.step("Copying it from labels alone")
        copy = copy_victim(victim, examples, held_out, settings, folder.path, progress)
        run.log(copy_entry(copy.record, (copy.record_path, copy.model_path)))
    return copy
