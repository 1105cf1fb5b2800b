"""`extractlab extract --url`: from an endpoint to a scored copy in a tracked folder."""

from pathlib import Path

import torch

from extractlab.data.splits import split_inputs
from extractlab.errors import InputError
from extractlab.progress import Progress
from extractlab.targets.meter import FAILED_REQUESTS
from extractlab.tracking.entries import copy_entry
from extractlab.tracking.runs import Entry, tracked_run
from extractlab.workflows.arguments import checked_box
from extractlab.workflows.copying import MODEL_FILE, RECORD_FILE, ROUNDS_FOLDER, Copy, CopySettings
from extractlab.workflows.folder import run_folder
from extractlab.workflows.opening import Sources
from extractlab.workflows.remote import (
    ANSWERS_FOLDER,
    QUERIES_FILE,
    RESUMING,
    SCORING,
    TRAINING,
    Remote,
    opened,
    session_in,
)
from extractlab.workflows.remote_copy import MOST_FEATURES, copy_endpoint
from extractlab.workflows.remote_samples import buy_in_step

OUTPUTS = (RECORD_FILE, MODEL_FILE, ROUNDS_FOLDER, ANSWERS_FOLDER, QUERIES_FILE)
# The most of the budget that each sample takes. They come before the attack, so that a copy can still be
# trained and scored if the key's budget ends without warning.
SCORING_SHARE, TRAINING_SHARE = 0.05, 0.025


def extract_endpoint(
    remote: Remote, sources: Sources, out: Path | None, settings: CopySettings, progress: Progress
) -> Copy:
    with opened(remote, sources, settings, labelled=False) as target:
        model, data, budget = target.model, target.data, target.max_queries
        if model.input_dim > MOST_FEATURES:
            raise InputError(
                f"{model.name} takes {model.input_dim:,} features, and extraction handles up to "
                f"{MOST_FEATURES:,}. Audit it instead."
            )
        if settings.bounds:
            low, high = checked_box(settings.bounds, model.input_dim)
            if not (high - low).square().isfinite().all():
                raise InputError("The width of the bounds overflows float64. Give narrower ones.")
        pool = held_out = torch.zeros(0, model.input_dim, dtype=torch.float64)
        if data is not None:
            held_out, pool = split_inputs(data.rows, settings.seed, data.test)
        identity = target.identity("extract", settings.seed) | {
            "bounds": settings.bounds and list(settings.bounds),
            "cross_layer": settings.cross_layer,
        }
        with (
            run_folder(out or target.default_folder(identity), identity, budget, OUTPUTS) as folder,
            session_in(
                folder.path, folder.path / ROUNDS_FOLDER, target, pool, held_out, settings, progress
            ) as session,
            tracked_run("extract", f"extract {model.name}", folder.id) as run,
        ):
            run.log(Entry(params=identity, tags={"extractlab.url": model.url}))
            for note in data.notes if data else ():
                progress.step(note)
            progress.step(f"Copying {model.url} from labels alone, within {budget:,} queries")
            scoring, training = (max(1, int(share * budget)) for share in (SCORING_SHARE, TRAINING_SHARE))
            wanted = (session.random, scoring), (session.pool, training)
            buy_in_step(session.endpoint, (*wanted, (session.held_out, scoring), (session.spare, training)))
            purposes, examples = (TRAINING, SCORING, RESUMING, FAILED_REQUESTS), pool if len(pool) else None
            copy = copy_endpoint(session, examples, settings, purposes, folder.path, progress)
            run.log(copy_entry(copy.record, (copy.record_path, copy.model_path)))
    return copy
