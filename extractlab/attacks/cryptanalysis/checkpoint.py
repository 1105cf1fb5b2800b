"""An extraction's files: its state after the last round, and its best copy."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TensorTable
from extractlab.attacks.cryptanalysis.boundary.bisection import BoundaryPoints
from extractlab.attacks.cryptanalysis.boundary.duals import Duals, Observations, Segments
from extractlab.attacks.cryptanalysis.boundary.precision import OraclePrecision
from extractlab.attacks.cryptanalysis.boundary.walk import SearchSpace
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.layers.geometry import LayerCache
from extractlab.attacks.cryptanalysis.reconstruction.fit import FitPoints
from extractlab.attacks.cryptanalysis.reconstruction.network import SubspaceNetwork
from extractlab.attacks.cryptanalysis.reconstruction.verification import AgreementCheck
from extractlab.attacks.cryptanalysis.state import CheckedNetwork, ExtractionState, RoundCounters
from extractlab.attacks.cryptanalysis.stopping import EndReason
from extractlab.attacks.recovery import LayerOrigin, StageCost
from extractlab.migrations.checkpoints import stored_end_reason
from extractlab.storage import PRIVATE, check_version, reading_own, write_atomic

FORMAT_VERSION = 1
STATE_FILE, BEST_COPY_FILE = "state.safetensors", "closed.safetensors"
FIT_POINTS, CACHES = "marks", "memos"  # their keys in those files

AnyTable = TypeVar("AnyTable", bound=TensorTable)


@dataclass(frozen=True)
class ExtractionCheckpoint:
    """What one of an extraction's files holds."""

    state: ExtractionState
    costs: tuple[StageCost, ...]
    end_reason: EndReason | None  # None while the rounds go on, or if they ended with a flawless copy


def save_state(
    path: Path, state: ExtractionState, costs: Sequence[StageCost], end_reason: EndReason | None = None
) -> None:
    """Write one safetensors file, atomically. What is not a tensor goes into its metadata as JSON."""
    tensors = {"basis": state.space.basis, "retired": state.retired}
    tables = {
        "duals": state.observations.duals,
        "segments": state.observations.segments,
        FIT_POINTS: state.fit_points,
        "wrong": state.wrong,
    }
    for name, table in tables.items():
        tensors |= {f"{name}.{column}": values for column, values in table.columns().items()}
    for depth, cache in enumerate(state.caches):
        tensors |= {
            f"members.{depth}": torch.cat([*cache.members, state.retired[:0].long()]),
            f"signs.{depth}": cache.signs,
            **({} if cache.proven is None else {f"proven.{depth}": cache.proven}),
        }
    notes: dict[str, Any] = {
        "noise": state.space.precision.noise,
        "counters": asdict(state.counters),
        "costs": [asdict(cost) for cost in costs],
        CACHES: [
            {"sizes": [len(row) for row in cache.members], "settled": cache.settled, "stable": cache.stable}
            for cache in state.caches
        ],
        "best": None,
        "end_reason": end_reason.value if end_reason else None,
    }
    if best := state.best:
        tensors |= {f"best.{depth}": layer for depth, layer in enumerate(best.network.layers)}
        origins = [asdict(origin) for origin in best.origins]
        notes["best"] = {"slope": best.network.slope, "origins": origins, "check": asdict(best.check)}
    tensors = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    write_atomic(
        path,
        save(tensors, {"format_version": str(FORMAT_VERSION), "notes": json.dumps(notes)}),
        PRIVATE,
    )


def load_state(path: Path, frame: Frame) -> ExtractionCheckpoint | None:
    """Read what `save_state` wrote, onto the device of `frame`. None if there is no such file."""
    if not path.exists():
        return None
    with reading_own(path), safe_open(path, "pt") as file:
        check_version(path, int(file.metadata()["format_version"]), FORMAT_VERSION)
        notes = json.loads(file.metadata()["notes"])
        tensors = {name: file.get_tensor(name).to(frame.centre.device).clone() for name in list(file.keys())}
        state = ExtractionState(
            SearchSpace(frame, OraclePrecision(notes["noise"]), tensors["basis"]),
            Observations(_table(Duals, "duals", tensors), _table(Segments, "segments", tensors)),
            tensors["retired"],
            tuple(
                LayerCache(
                    tensors[f"members.{depth}"].split([*cache["sizes"], 0])[:-1],
                    tensors[f"signs.{depth}"],
                    cache["settled"],
                    cache["stable"],
                    tensors.get(f"proven.{depth}"),
                )
                for depth, cache in enumerate(notes[CACHES])
            ),
            _table(FitPoints, FIT_POINTS, tensors),
            _table(BoundaryPoints, "wrong", tensors),
            _attempt(notes["best"], tensors) if notes["best"] else None,
            RoundCounters(**notes["counters"]),
        )
        costs, reason = tuple(StageCost(**cost) for cost in notes["costs"]), stored_end_reason(notes)
        return ExtractionCheckpoint(state, costs, EndReason(reason) if reason else None)


def _table(kind: type[AnyTable], name: str, tensors: Mapping[str, Tensor]) -> AnyTable:
    return kind(**{field.name: tensors[f"{name}.{field.name}"] for field in fields(kind)})


def _attempt(notes: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> CheckedNetwork:
    origins = tuple(LayerOrigin(**origin) for origin in notes["origins"])
    layers = tuple(tensors[f"best.{depth}"] for depth in range(len(origins) + 1))
    network = SubspaceNetwork(layers, tuple(origin.persistent for origin in origins), notes["slope"])
    return CheckedNetwork(network, origins, AgreementCheck(**notes["check"]))
