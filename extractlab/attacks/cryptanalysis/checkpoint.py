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

from extractlab.attacks.cryptanalysis.arrays import Table
from extractlab.attacks.cryptanalysis.boundary import BoundaryPoints
from extractlab.attacks.cryptanalysis.duals import Duals, Findings, Segments
from extractlab.attacks.cryptanalysis.fit import Marks
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.geometry import Memo
from extractlab.attacks.cryptanalysis.network import Network
from extractlab.attacks.cryptanalysis.precision import Precision
from extractlab.attacks.cryptanalysis.result import LayerOrigin, StageCost
from extractlab.attacks.cryptanalysis.state import Attempt, Counters, State
from extractlab.attacks.cryptanalysis.verification import Check
from extractlab.attacks.cryptanalysis.walk import Terrain
from extractlab.storage import check_version, reading_own, write_atomic

FORMAT_VERSION = 1
STATE_FILE, CLOSED_FILE = "state.safetensors", "closed.safetensors"

AnyTable = TypeVar("AnyTable", bound=Table)


@dataclass(frozen=True)
class Saved:
    state: State
    costs: tuple[StageCost, ...]
    obstacle: str | None  # what ended the search


def save_state(path: Path, state: State, costs: Sequence[StageCost], obstacle: str | None = None) -> None:
    tensors = {"basis": state.terrain.basis, "retired": state.retired}
    tables = {
        "duals": state.findings.duals,
        "segments": state.findings.segments,
        "marks": state.marks,
        "wrong": state.wrong,
    }
    for name, table in tables.items():
        tensors |= {f"{name}.{column}": values for column, values in table.columns().items()}
    for depth, memo in enumerate(state.memos):
        tensors |= {
            f"members.{depth}": torch.cat([*memo.members, state.retired[:0].long()]),
            f"signs.{depth}": memo.signs,
        }
    notes: dict[str, Any] = {
        "noise": state.terrain.precision.noise,
        "counters": asdict(state.counters),
        "costs": [asdict(cost) for cost in costs],
        "memos": [
            {"sizes": [len(row) for row in memo.members], "settled": memo.settled, "stable": memo.stable}
            for memo in state.memos
        ],
        "best": None,
        "obstacle": obstacle,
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
    )


def load_state(path: Path, frame: Frame) -> Saved | None:
    if not path.exists():
        return None
    with reading_own(path), safe_open(path, "pt") as file:
        check_version(path, int(file.metadata()["format_version"]), FORMAT_VERSION)
        notes = json.loads(file.metadata()["notes"])
        tensors = {name: file.get_tensor(name).to(frame.centre.device).clone() for name in list(file.keys())}
        state = State(
            Terrain(frame, Precision(notes["noise"]), tensors["basis"]),
            Findings(_table(Duals, "duals", tensors), _table(Segments, "segments", tensors)),
            tensors["retired"],
            tuple(
                Memo(
                    tensors[f"members.{depth}"].split([*memo["sizes"], 0])[:-1],
                    tensors[f"signs.{depth}"],
                    memo["settled"],
                    memo["stable"],
                )
                for depth, memo in enumerate(notes["memos"])
            ),
            _table(Marks, "marks", tensors),
            _table(BoundaryPoints, "wrong", tensors),
            _attempt(notes["best"], tensors) if notes["best"] else None,
            Counters(**notes["counters"]),
        )
        return Saved(state, tuple(StageCost(**cost) for cost in notes["costs"]), notes.get("obstacle"))


def _table(kind: type[AnyTable], name: str, tensors: Mapping[str, Tensor]) -> AnyTable:
    return kind(**{field.name: tensors[f"{name}.{field.name}"] for field in fields(kind)})


def _attempt(notes: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Attempt:
    origins = tuple(LayerOrigin(**origin) for origin in notes["origins"])
    layers = tuple(tensors[f"best.{depth}"] for depth in range(len(origins) + 1))
    network = Network(layers, tuple(origin.persistent for origin in origins), notes["slope"])
    return Attempt(network, origins, Check(**notes["check"]))
