"""result.json: what a label-only extraction cost, and how its copy scores against the victim."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from extractlab.analysis.alignment import LayerAlignment, align
from extractlab.analysis.scoring import Agreement, Box, held_out_agreement, random_agreement, random_inputs
from extractlab.attacks.cryptanalysis.result import INTERRUPTED, Extraction, LayerOrigin, StageCost, Status
from extractlab.models.victim import Victim
from extractlab.seeds import generator
from extractlab.storage import read_record, write_record
from extractlab.targets.meter import FAILED_REQUESTS, RESUMING, SCORING

RECORD_FORMAT = 1
ALIGNMENT_ROWS = 10_000
RANK_TOLERANCE = 1e-10  # far above the rounding of an exported layer


@dataclass(frozen=True)
class CopyRecord:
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

    @property
    def lost(self) -> int:
        """Queries that were counted, but that an undisturbed attacker would not have needed."""
        return sum(stage.queries for stage in self.stages if stage.name in (INTERRUPTED, FAILED_REQUESTS))

    @property
    def overhead(self) -> int:
        """Queries that measured the copy or the endpoint, and that no attacker saw."""
        return sum(stage.queries for stage in self.stages if stage.name in (SCORING, RESUMING))

    @property
    def needed(self) -> int:
        return self.queries - self.lost - self.overhead

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)


def confirmed_status(claimed: Status, rates: Iterable[float]) -> Status:
    """One wrong label on inputs that the attack never saw, and a copy is not exact."""
    return "approximate" if claimed == "exact" and min(rates) < 1 else claimed


def score_extraction(
    extraction: Extraction,
    victim: Victim,
    *,
    examples: Tensor | None,
    held_out: Tensor | None,
    seed: int,
    max_queries: int | None,
    bounds: Box | None = None,
    cross_layer: bool = True,
) -> CopyRecord:
    """Check the copy on inputs that the attack never saw."""
    on_random = random_agreement(extraction.model, victim, examples, seed, bounds=bounds)
    on_rows = held_out_agreement(extraction.model, victim, held_out, bounds)
    alignment: tuple[LayerAlignment, ...] = ()
    if victim.mlp is not None:
        sample = random_inputs(
            ALIGNMENT_ROWS, victim.input_dim, examples, generator(seed, "alignment"), bounds
        )
        alignment = align(extraction.model, victim.mlp, sample)
    return replace(
        recorded(extraction, on_random, on_rows, max_queries),
        victim_precision=victim.precision,
        alignment=alignment,
        bounds=bounds,
        cross_layer=cross_layer,
    )


def recorded(
    extraction: Extraction, on_random: Agreement, on_rows: Agreement | None, max_queries: int | None
) -> CopyRecord:
    """All that can be said without the victim's weights."""
    status = confirmed_status(extraction.status, (score.rate for score in (on_random, on_rows) if score))
    reason = extraction.reason
    if status != extraction.status:
        reason = "The attack's own check passed, but the copy differs from the victim on unseen inputs."
    return CopyRecord(
        status=status,
        reason=reason,
        queries=extraction.queries,
        max_queries=max_queries,
        agreement=extraction.agreement,
        random_inputs=on_random,
        held_out=on_rows,
        widths=extraction.widths,
        slope=extraction.slope,
        victim_precision=None,
        stages=extraction.stages,
        layers=extraction.layers,
        span_ranks=_span_ranks(extraction),
        modelled=extraction.modelled,
    )


def _span_ranks(extraction: Extraction) -> tuple[int | None, ...]:
    """A layer that passes all its inputs through holds the true span, whatever its rank."""
    weights = [layer.weight.detach() for layer in extraction.model if isinstance(layer, nn.Linear)]
    # The attack's first layer reads only the subspace that the victim looks at, not every feature.
    subspace = torch.linalg.matrix_rank(nn.functional.normalize(weights[0]), rtol=RANK_TOLERANCE)
    inputs = [int(subspace), *(weight.shape[1] for weight in weights[1:])]
    return tuple(
        None if layer.persistent and layer.persistent >= width else layer.persistent
        for layer, width in zip(extraction.layers, inputs, strict=False)
    )


def write_copy_record(record: CopyRecord, path: Path) -> None:
    write_record(path, RECORD_FORMAT, asdict(record))


def read_copy_record(path: Path) -> CopyRecord:
    return read_record(path, RECORD_FORMAT, TypeAdapter(CopyRecord).validate_python)
