"""A label-only extraction of a victim whose weights are at hand: run, scored and saved, or read back."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from extractlab.analysis.copy_record import CopyRecord, read_copy_record, score_extraction, write_copy_record
from extractlab.models.saving import load_mlp, save_mlp
from extractlab.models.victim import Victim
from extractlab.progress import Progress
from extractlab.workflows.extract import run_extraction

RECORD_FILE, MODEL_FILE, ROUNDS_FOLDER = "result.json", "model.safetensors", "rounds"


@dataclass(frozen=True)
class CopySettings:
    seed: int
    max_queries: int | None
    workers: int


@dataclass(frozen=True)
class Copy:
    model: nn.Sequential
    record: CopyRecord
    record_path: Path
    model_path: Path


def copy_victim(
    victim: Victim,
    examples: Tensor | None,
    held_out: Tensor | None,
    settings: CopySettings,
    folder: Path,
    progress: Progress,
) -> Copy:
    """The attack gets the victim's labels and `examples`, (n, d). `held_out`, (m, d), only scores it."""
    record_path, model_path = folder / RECORD_FILE, folder / MODEL_FILE
    if record_path.exists() and model_path.exists():
        earlier = read_copy_record(record_path)
        if earlier.max_queries == settings.max_queries:
            return Copy(load_mlp(model_path), earlier, record_path, model_path)
    extraction = run_extraction(
        victim.label,
        victim.input_dim,
        seed=settings.seed,
        max_queries=settings.max_queries,
        inputs=None if examples is None else examples.numpy(),
        workers=settings.workers,
        folder=folder / ROUNDS_FOLDER,
        progress=progress.update,
    )
    record = score_extraction(
        extraction,
        victim,
        examples=examples,
        held_out=held_out,
        seed=settings.seed,
        max_queries=settings.max_queries,
    )
    # The record goes first and comes last, so that it never describes another model than the one beside it.
    record_path.unlink(missing_ok=True)
    save_mlp(extraction.model, extraction.slope, model_path)
    write_copy_record(record, record_path)
    return Copy(extraction.model, record, record_path, model_path)
