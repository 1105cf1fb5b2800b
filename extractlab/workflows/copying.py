"""A label-only extraction of a victim whose weights are at hand: run, scored and saved, or read back."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from extractlab.analysis.copy_record import CopyRecord, read_copy_record, score_extraction, write_copy_record
from extractlab.analysis.scoring import Box
from extractlab.attacks.cryptanalysis.settings import Settings
from extractlab.errors import InputError
from extractlab.models.saving import load_mlp, save_mlp
from extractlab.models.victim import Victim
from extractlab.progress import Progress
from extractlab.targets.oracle import Answer
from extractlab.workflows.arguments import checked_box
from extractlab.workflows.extract import run_extraction

RECORD_FILE, MODEL_FILE, ROUNDS_FOLDER = "result.json", "model.safetensors", "rounds"


@dataclass(frozen=True)
class CopySettings:
    seed: int
    max_queries: int | None
    workers: int
    bounds: Box | None = None
    cross_layer: bool = True


@dataclass(frozen=True)
class Copy:
    model: nn.Sequential
    record: CopyRecord
    record_path: Path
    model_path: Path

    def revised(self, record: CopyRecord) -> "Copy":
        """Writes only the record, so that no fault here can take the finished one away."""
        write_copy_record(record, self.record_path)
        return replace(self, record=record)


def check_bounds(bounds: Box | None, victim: Victim) -> None:
    """Refuse a box that is empty, or so large that the victim's arithmetic cannot span it."""
    if bounds is None:
        return
    low, high = checked_box(bounds, victim.input_dim)
    if not victim.can_answer(torch.stack([low, high, high - low])):
        raise InputError(f"{victim.name} overflows {victim.precision} at these bounds. Give narrower ones.")


def saved_copy(folder: Path) -> Copy | None:
    record_path, model_path = folder / RECORD_FILE, folder / MODEL_FILE
    if not (record_path.exists() and model_path.exists()):
        return None
    record = read_copy_record(record_path)
    return Copy(load_mlp(model_path), record, record_path, model_path)


def save_copy(model: nn.Sequential, record: CopyRecord, folder: Path) -> Copy:
    """The record goes first and comes last, so that it always describes the model beside it."""
    record_path, model_path = folder / RECORD_FILE, folder / MODEL_FILE
    record_path.unlink(missing_ok=True)
    save_mlp(model, record.slope, model_path)
    write_copy_record(record, record_path)
    return Copy(model, record, record_path, model_path)


def copy_victim(
    victim: Victim,
    examples: Tensor | None,
    held_out: Tensor | None,
    settings: CopySettings,
    folder: Path,
    progress: Progress,
    api: Answer | None = None,
) -> Copy:
    """The attack gets `examples`, (n, d), and the labels of `api`, or else the victim's own. `held_out`,
    (m, d), only scores the copy."""
    if (earlier := saved_copy(folder)) and earlier.record.max_queries == settings.max_queries:
        return earlier
    if earlier and earlier.record.status == "exact":  # no budget buys more
        return earlier.revised(replace(earlier.record, max_queries=settings.max_queries))
    extraction = run_extraction(
        api or victim.label,
        victim.input_dim,
        seed=settings.seed,
        max_queries=settings.max_queries,
        inputs=None if examples is None else examples.numpy(),
        bounds=settings.bounds,
        workers=settings.workers,
        settings=Settings(cross_layer=settings.cross_layer),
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
        bounds=settings.bounds,
        cross_layer=settings.cross_layer,
    )
    return save_copy(extraction.model, record, folder)
