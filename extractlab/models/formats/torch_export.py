"""Programs from torch.export."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from extractlab.errors import InputError
from extractlab.models.architectures.mlp_weights import chain_like
from extractlab.models.files import reading
from extractlab.models.fingerprint import fingerprint
from extractlab.models.formats.interface import (
    LoadedModel,
    ModelFile,
    ModelObject,
    ModelSource,
)
from extractlab.models.formats.torchscript import GraphFormat, quiet_loader
from extractlab.models.options import ModelOptions
from extractlab.models.portable import Reopened


class TorchExportFormat(GraphFormat):
    """An exported program: its .pt2 file, the program itself, or its module, as MLflow's load_model gives."""

    name = "torch-export"
    file_type = "torch.export"

    def recognises(self, source: ModelSource) -> bool:
        if isinstance(source, ModelObject):
            model = source.model
            unlifted = isinstance(model, torch.fx.GraphModule) and hasattr(model, "range_constraints")
            return unlifted or isinstance(model, torch.export.ExportedProgram)
        return isinstance(source, ModelFile) and source.has_member(
            "archive_format", "serialized_exported_program.json"
        )

    def load(self, source: ModelFile | ModelObject, options: ModelOptions) -> list[LoadedModel]:
        if isinstance(source, ModelFile):
            return [self.read(source, options, _from_bytes)]
        with reading(source.origin, "a program that can be saved"):
            return [_from_bytes(_to_bytes(source.model))]


@quiet_loader()
def _to_bytes(model: Any) -> bytes:
    """The .pt2 file of a program that is already in memory."""
    if isinstance(model, torch.fx.GraphModule):  # it can be neither saved nor pickled as it is
        example = next(node.meta["val"] for node in model.graph.nodes if node.op == "placeholder")
        sizes = [size if isinstance(size, int) else size.node.hint or 2 for size in example.shape]
        free = {
            at: torch.export.Dim.AUTO for at, size in enumerate(example.shape) if not isinstance(size, int)
        }
        zeros = torch.zeros(sizes, dtype=example.dtype, device=example.device)
        model = torch.export.export(model, (zeros,), dynamic_shapes=(free,))
    buffer = io.BytesIO()
    torch.export.save(model, buffer)
    return buffer.getvalue()


def _from_bytes(stored: bytes) -> LoadedModel:
    """The program in a .pt2 file's bytes. Reading them can run code."""
    program = _program(stored)
    names = program.graph_signature.user_inputs
    if len(names) != 1:
        raise InputError(f"The exported program takes {len(names)} inputs. Export it with one batch of rows.")
    example = next(node.meta["val"] for node in program.graph.nodes if node.name == names[0])
    batch, *shape = example.shape
    least, most = batch, batch
    if not isinstance(batch, int):
        allowed = program.range_constraints[batch.node.expr]
        least, most = int(allowed.lower), int(allowed.upper) if allowed.upper.is_Integer else None
    training = (
        "It was exported in training mode, which its graph keeps. Call model.eval(), and export it again.",
    )
    weights = {**program.state_dict, **program.constants}
    return LoadedModel(
        Reopened(stored, _open_program),
        "a torch.export program",
        example.dtype,
        takes=tuple(size if isinstance(size, int) else None for size in shape),
        least_rows=least,
        most_rows=most,
        raw=example.dtype == torch.uint8,
        chain=chain_like(program.state_dict, _slope(program)),
        identity=fingerprint(weights, program.graph_module.code),
        notes=training if any(map(_trains, program.graph.nodes)) else (),
    )


@quiet_loader()
def _program(stored: bytes) -> Any:
    from torch.export.passes import move_to_device_pass

    return move_to_device_pass(torch.export.load(io.BytesIO(stored)), "cpu")


@quiet_loader()
def _open_program(stored: bytes) -> Callable[[Tensor], object]:
    return _program(stored).module()


def _arguments(node: Any) -> dict[str, Any]:
    """The arguments of an operator's call, by name."""
    declared = getattr(getattr(node.target, "_schema", None), "arguments", ())
    defaults = {argument.name: argument.default_value for argument in declared}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def _trains(node: Any) -> bool:
    """Whether an operator's call was recorded in training mode."""
    arguments = _arguments(node)
    return True in (arguments.get("train"), arguments.get("training"))


def _slope(program: Any) -> float:
    """The slope of the program's first Leaky ReLU, or 0."""
    slopes = (_arguments(node).get("negative_slope") for node in program.graph.nodes)
    return next(filter(None, slopes), 0.0)
