"""result.json: what a label-only extraction cost, and how its copy scores against the victim."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from extractlab.analysis.alignment import LayerAlignment, align
from extractlab.analysis.scoring import Agreement, agreement, predict, random_agreement, random_inputs
from extractlab.cryptanalysis.result import Extraction, LayerOrigin, StageCost, Status
from extractlab.models.victim import Victim
from extractlab.seeds import generator
from extractlab.storage import read_record, write_record

RECORD_FORMAT = 1
ALIGNMENT_ROWS = 10_000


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
    victim_precision: str
    stages: tuple[StageCost, ...]
    layers: tuple[LayerOrigin, ...] = ()  # for each hidden layer of the copy
    alignment: tuple[LayerAlignment, ...] = ()  # for each hidden layer of the victim

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)


def score_extraction(
    extraction: Extraction,
    victim: Victim,
    *,
    examples: Tensor | None,
    held_out: Tensor | None,
    seed: int,
    max_queries: int | None,
) -> CopyRecord:
    """Check the copy on inputs that the attack never saw. One wrong label there, and it is not exact."""
    on_random = random_agreement(extraction.model, victim, examples, seed)
    on_rows = None
    if held_out is not None:
        on_rows = agreement(predict(extraction.model, held_out), predict(victim.logits, held_out))
    status, reason = extraction.status, extraction.reason
    if status == "exact" and any(score and score.rate < 1 for score in (on_random, on_rows)):
        status = "approximate"
        reason = "The attack's own check passed, but the copy differs from the victim on unseen inputs."
    sample = random_inputs(ALIGNMENT_ROWS, victim.input_dim, examples, generator(seed, "alignment"))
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
        victim_precision=victim.precision,
        stages=extraction.stages,
        layers=extraction.layers,
        alignment=align(extraction.model, victim.network, sample),
    )


def write_copy_record(record: CopyRecord, path: Path) -> None:
    write_record(path, RECORD_FORMAT, asdict(record))


def read_copy_record(path: Path) -> CopyRecord:
    return read_record(path, RECORD_FORMAT, _parse)


def _parse(fields: dict[str, Any]) -> CopyRecord:
    fields.update(
        random_inputs=Agreement(**fields["random_inputs"]),
        held_out=fields["held_out"] and Agreement(**fields["held_out"]),
        widths=tuple(fields["widths"]),
        stages=tuple(StageCost(**stage) for stage in fields["stages"]),
        layers=tuple(LayerOrigin(**layer) for layer in fields.get("layers", ())),
        alignment=tuple(LayerAlignment(**layer) for layer in fields.get("alignment", ())),
    )
    return CopyRecord(**fields)
