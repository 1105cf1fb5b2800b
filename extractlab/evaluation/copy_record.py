"""An extraction's copy as it is kept: model.safetensors, and result.json with its cost and its scores."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import nn

from extractlab.attacks.interface import Knowledge
from extractlab.attacks.recovery import INTERRUPTED, Extraction, LayerOrigin, Reads, StageCost, Status
from extractlab.evaluation.alignment import LayerAlignment, align, is_chain
from extractlab.evaluation.metrics import Agreement, agreement_on
from extractlab.models.architectures.mlp_weights import ACTIVATIONS
from extractlab.models.storage.networks import load_network, save_network
from extractlab.rows.interface import Box, Rows
from extractlab.rows.numbers import NUMBERS
from extractlab.seeds import generator
from extractlab.storage import read_record, write_record
from extractlab.targets.interface import Reference
from extractlab.targets.meter import FAILED_REQUESTS, PADDING, PROBING, RESUMING, SCORING

RECORD_FILE, RECORD_FORMAT = "result.json", 1
MODEL_FILE = "model.safetensors"
ALIGNMENT_ROWS = 10_000
RANK_TOLERANCE = 1e-10  # far above the rounding of an exported layer


@dataclass(frozen=True)
class CopyRecord:
    """The content of result.json. docs/reference.md defines the fields."""

    status: Status
    reason: str
    queries: int
    max_queries: int | None
    agreement: float | None  # as the attack measured it, on its own fresh queries
    random_inputs: Agreement
    held_out: Agreement | None
    widths: tuple[int, ...]
    slope: float
    victim_precision: str | None  # None for an endpoint
    stages: tuple[StageCost, ...]
    layers: tuple[LayerOrigin, ...] = ()  # for each hidden layer of the copy
    alignment: tuple[LayerAlignment, ...] = ()  # for each hidden layer of the victim
    # For each hidden layer of the copy: the rank of its persistent span, or None where that is not known.
    span_ranks: tuple[int | None, ...] = ()
    bounds: Box | None = None
    cross_layer: bool = True
    modelled: bool = True  # if not, geometry did not apply, and the copy is only a student
    cut_short: bool = False  # an endpoint stopped answering, so the same budget may still buy a better copy
    reads: Reads = "labels"
    activation: str | None = None  # the name of its PyTorch module; None if it has no hidden layer

    @property
    def lost(self) -> int:
        """Queries that were counted, but that an undisturbed attacker would not have needed."""
        return sum(stage.queries for stage in self.stages if stage.name in (INTERRUPTED, FAILED_REQUESTS))

    @property
    def overhead(self) -> int:
        """Queries that measured the copy or the endpoint, and that no attacker saw."""
        return sum(
            stage.queries for stage in self.stages if stage.name in (SCORING, RESUMING, PROBING, PADDING)
        )

    @property
    def needed(self) -> int:
        return self.queries - self.lost - self.overhead

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)


@dataclass(frozen=True)
class SavedCopy:
    """The copy and the record that a folder holds."""

    model: nn.Sequential
    record: CopyRecord
    folder: Path

    @property
    def record_path(self) -> Path:
        return self.folder / RECORD_FILE

    @property
    def model_path(self) -> Path:
        return self.folder / MODEL_FILE


def record_copy(
    extraction: Extraction,
    reference: Reference,
    knowledge: Knowledge,
    max_queries: int | None,
    settings: Mapping[str, Any],
) -> CopyRecord:
    """The record of an extraction, with its copy's scores against `reference`."""
    victim, model = reference.victim, extraction.model
    alignment: tuple[LayerAlignment, ...] = ()
    # Only a fit to probabilities looks for other activations than ReLU's.
    true = victim and (victim.mlp or (victim.network if extraction.reads == "probabilities" else None))
    if victim and is_chain(true) and is_chain(model):
        source = generator(knowledge.seed, "alignment")
        sample = knowledge.sample(ALIGNMENT_ROWS, source)
        alignment = align(model, true, sample)
    return CopyRecord(
        **_scores(model, extraction.status, extraction.reason, reference),
        queries=extraction.queries,
        max_queries=max_queries,
        agreement=extraction.agreement,
        widths=extraction.widths,
        slope=extraction.slope,
        victim_precision=victim.precision if victim else None,
        stages=extraction.stages,
        layers=extraction.layers,
        alignment=alignment,
        span_ranks=_span_ranks(extraction),
        bounds=knowledge.bounds,
        cross_layer=settings.get("cross_layer", True),
        modelled=extraction.modelled,
        cut_short=reference.refusal is not None and extraction.status != "exact",
        reads=extraction.reads,
        activation=next((type(each).__name__ for each in model if type(each) in ACTIVATIONS.values()), None),
    )


def rescored(saved: SavedCopy, reference: Reference) -> CopyRecord:
    """The saved record with the copy's scores against `reference`, which may hold more rows by now."""
    return replace(saved.record, **_scores(saved.model, saved.record.status, saved.record.reason, reference))


def _scores(model: nn.Sequential, status: Status, reason: str, reference: Reference) -> dict[str, Any]:
    """A record's scores on inputs that the attack never saw. One wrong label there, and it is not exact."""
    on_random = agreement_on(model, reference.random())
    on_rows = agreement_on(model, [(reference.held_out.x, reference.labels)])
    if status == "exact" and any(score.rate < 1 for score in (on_random, on_rows) if score):
        status = "approximate"
        reason = "The attack's own check passed, but the copy differs from the victim on unseen inputs."
    return {"status": status, "reason": reason, "random_inputs": on_random, "held_out": on_rows}


def with_overheads(record: CopyRecord, counts: Mapping[str, int]) -> CopyRecord:
    """The record with a stage for each purpose in `counts`: rows that were sent beside the attack's own."""
    before = sum(stage.queries for stage in record.stages if stage.name in counts)
    stages = (
        *(stage for stage in record.stages if stage.name not in counts),
        *(StageCost(purpose, rows, 0.0) for purpose, rows in counts.items() if rows),
    )
    return replace(record, stages=stages, queries=record.queries - before + sum(counts.values()))


def _span_ranks(extraction: Extraction) -> tuple[int | None, ...]:
    """A layer that passes all its inputs through holds the true span, whatever its rank."""
    if not extraction.layers:
        return ()
    weights = [layer.weight.detach() for layer in extraction.model if isinstance(layer, nn.Linear)]
    # The attack's first layer reads only the subspace that the victim looks at, not every feature.
    subspace = torch.linalg.matrix_rank(nn.functional.normalize(weights[0]), rtol=RANK_TOLERANCE)
    inputs = [int(subspace), *(weight.shape[1] for weight in weights[1:])]
    return tuple(
        None if layer.persistent and layer.persistent >= width else layer.persistent
        for layer, width in zip(extraction.layers, inputs, strict=False)
    )


def saved_copy(folder: Path) -> SavedCopy | None:
    if not ((folder / RECORD_FILE).exists() and (folder / MODEL_FILE).exists()):
        return None
    record, model = _read(folder), load_network(folder / MODEL_FILE)
    assert isinstance(model, nn.Sequential)
    return SavedCopy(model, record, folder)


def save_copy(model: nn.Sequential, record: CopyRecord, folder: Path, inputs: Rows = NUMBERS) -> None:
    """Write the copy and its record.

    The record goes first and comes last, so that it always describes the model beside it.
    """
    (folder / RECORD_FILE).unlink(missing_ok=True)
    save_network(model, folder / MODEL_FILE, inputs=inputs)
    write_record(folder / RECORD_FILE, RECORD_FORMAT, asdict(record))


def revise_record(record: CopyRecord, folder: Path) -> None:
    """Replace the record alone, if it differs, so that no fault here can take a finished copy away."""
    if record != _read(folder):
        write_record(folder / RECORD_FILE, RECORD_FORMAT, asdict(record))


def _read(folder: Path) -> CopyRecord:
    return read_record(folder / RECORD_FILE, RECORD_FORMAT, TypeAdapter(CopyRecord).validate_python)
