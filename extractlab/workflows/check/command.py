"""`extractlab check`: shows how a model and its data were read, before anything is built on that."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from extractlab.analysis.wording import percent
from extractlab.data.dataset import Data
from extractlab.errors import InputError
from extractlab.evaluation.metrics import agreement
from extractlab.models.victim import Victim
from extractlab.workflows.check.causes import likely_cause
from extractlab.workflows.opening import Sources, open_sources, scored_rows

CHECK_FORMAT = 1
# A model that gets right less than this share of what the commonest label gets wrong was probably misread.
MIN_SKILL = 0.25
# A misread model can still be mostly right. Other readings are tried under this accuracy, or if cheap.
DOUBTFUL, CHEAP_SECONDS_PER_ROW = 0.85, 2e-4
REPEATED_ROWS = 32
SAME_ANSWER = 1e-3  # in a probability. Rounding in float32 moves them by far less, and dropout by far more
_SHOWN_CLASSES = 12


@dataclass(frozen=True)
class Check:
    """What `extractlab check` has found. docs/reference.md defines the fields."""

    model: str
    data: str
    outputs: str  # how the model's answers were read
    notes: tuple[str, ...]  # all that was assumed
    accuracy: float
    majority_share: float
    rows: int  # on which those were measured
    on_test_rows: bool
    classes: int
    class_names: tuple[str, ...] | None
    deterministic: bool
    warnings: tuple[str, ...]
    seconds_per_row: float

    def to_json(self) -> dict[str, Any]:
        return {"format_version": CHECK_FORMAT, **asdict(self)}

    def lines(self) -> list[str]:
        names = [repr(name) for name in self.class_names or ()]
        listed = ", ".join(names[:_SHOWN_CLASSES]) + ", …" * (len(names) > _SHOWN_CLASSES)
        rows = f"{self.rows:,} test rows" if self.on_test_rows else f"all {self.rows:,} rows"
        return [
            f"Model:    {self.model}",
            f"Data:     {self.data}",
            f"Classes:  {self.classes}{f' ({listed})' if names else ''}",
            f"Outputs:  {self.outputs}",
            *(f"Note:     {note}" for note in self.notes),
            f"Accuracy: {percent(self.accuracy)} on {rows} "
            f"(most common class: {percent(self.majority_share)})",
        ]


def check_sources(sources: Sources) -> tuple[Victim, Data, Check]:
    if sources.model is None or sources.data is None:
        raise InputError("Give --model and --data together, or to an audit neither, for the demo on digits.")
    victim, data = open_sources(sources)
    assert data is not None
    scored, started = scored_rows(data), time.perf_counter()
    logits = victim.logits(scored.x)
    seconds_per_row = (time.perf_counter() - started) / len(scored)
    _check_finite(logits, victim, scored.name)
    labels = logits.argmax(dim=1)
    accuracy, chance = agreement(labels, scored.y).rate, agreement(scored.y, scored.y).majority_share
    near_chance = accuracy - chance < MIN_SKILL * (1 - chance)
    wavering = _wavering(victim, scored.x[:REPEATED_ROWS])
    cause = None
    if near_chance or accuracy < DOUBTFUL or seconds_per_row < CHEAP_SECONDS_PER_ROW:
        cause = likely_cause(sources, victim, scored, labels)
    if near_chance:
        cause = cause or (
            "Check its activation, its normalisation, the order of the columns and of the classes, and that "
            "the checkpoint was trained on such data."
        )
        cause = f"Its accuracy is near chance: {percent(accuracy)}, against {percent(chance)}. {cause}"
    shape = "×".join(map(str, scored.shape or scored.x.shape[1:]))
    parts = f"{len(data.rows):,} rows" + (f" and {len(data.test):,} test rows" if data.test else "")
    check = Check(
        model=f"{victim.name}: {victim.summary}",
        data=f"{data.rows.name}: {parts} of {shape} values",
        outputs=victim.outputs,
        notes=(*victim.notes, *data.notes),
        accuracy=accuracy,
        majority_share=chance,
        rows=len(scored),
        on_test_rows=data.test is not None,
        classes=victim.classes,
        class_names=scored.class_names,
        deterministic=wavering is None,
        warnings=tuple(filter(None, (cause and f"The model may be misread. {cause}", wavering))),
        seconds_per_row=seconds_per_row,
    )
    return victim, data, check


def _check_finite(logits: Tensor, victim: Victim, source: str) -> None:
    if (bad := ~logits.amax(dim=1).isfinite()).any():
        raise InputError(
            f"{victim.name} answers NaN or infinity for {int(bad.sum()):,} rows of {source}, first for row "
            f"{int(bad.nonzero()[0])} (counted from 0). Scale the data as in training."
        )


def _wavering(victim: Victim, x: Tensor) -> str | None:
    """Why the same row does not always get the same answer, if it does not."""

    def differ(first: Tensor, second: Tensor) -> bool:
        return not torch.allclose(first.softmax(dim=1), second.softmax(dim=1), rtol=0, atol=SAME_ANSWER)

    first, half = victim.logits(x), max(2, len(x) // 8)
    if differ(first, victim.logits(x)):
        return (
            "The model is not deterministic: the same rows got different answers. The usual cause is dropout "
            "left in training mode. Call model.eval() before you wrap, export or save it."
        )
    if differ(first[:half], victim.logits(x[:half])):
        return (
            "The model is not deterministic: a row's answer depends on the rest of its batch. The usual "
            "causes are batch norm left in training mode, and a softmax or a scaling over the rows' axis."
        )
    return None
