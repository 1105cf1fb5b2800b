"""PyTorch models stored with their graph: torch.export programs and TorchScript."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.core import Core
from extractlab.models.fingerprint import fingerprint
from extractlab.models.layers import chain_like
from extractlab.models.objects import module_core
from extractlab.models.portable import Reopened


@contextmanager
def _quiet() -> Iterator[None]:
    """These loaders log a traceback before they raise, and warn of their own deprecation."""
    logger = logging.getLogger("torch.export")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def is_program(model: object) -> bool:
    """An exported program, or its module, which is what MLflow's load_model returns."""
    unlifted = isinstance(model, torch.fx.GraphModule) and hasattr(model, "range_constraints")
    return unlifted or isinstance(model, torch.export.ExportedProgram)


@_quiet()
def stored_form(model: Any) -> bytes:
    """Of a program or a script module that is already in memory."""
    if isinstance(model, torch.fx.GraphModule):  # it can be neither saved nor pickled as it is
        example = next(node.meta["val"] for node in model.graph.nodes if node.op == "placeholder")
        sizes = [size if isinstance(size, int) else size.node.hint or 2 for size in example.shape]
        free = {
            at: torch.export.Dim.AUTO for at, size in enumerate(example.shape) if not isinstance(size, int)
        }
        zeros = torch.zeros(sizes, dtype=example.dtype, device=example.device)
        model = torch.export.export(model, (zeros,), dynamic_shapes=(free,))
    buffer = io.BytesIO()
    (torch.jit.save if isinstance(model, torch.jit.ScriptModule) else torch.export.save)(model, buffer)
    return buffer.getvalue()


@_quiet()
def _program(stored: bytes) -> Any:
    from torch.export.passes import move_to_device_pass

    return move_to_device_pass(torch.export.load(io.BytesIO(stored)), "cpu")


@_quiet()
def _open_program(stored: bytes) -> Callable[[Tensor], object]:
    return _program(stored).module()


def program_core(stored: bytes) -> Core:
    """Reading `stored` can run code."""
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
    return Core(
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


def _arguments(node: Any) -> dict[str, Any]:
    """Of an operator's call, by name."""
    declared = getattr(getattr(node.target, "_schema", None), "arguments", ())
    defaults = {argument.name: argument.default_value for argument in declared}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def _trains(node: Any) -> bool:
    arguments = _arguments(node)
    return True in (arguments.get("train"), arguments.get("training"))


def _slope(program: Any) -> float:
    slopes = (_arguments(node).get("negative_slope") for node in program.graph.nodes)
    return next(filter(None, slopes), 0.0)


@_quiet()
def _load_script(stored: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(stored), map_location="cpu")


def _open_script(stored: bytes) -> Callable[[Tensor], object]:
    module = _load_script(stored)
    module_core(module)
    return module


def script_core(stored: bytes) -> Core:
    """Reading `stored` can run code."""
    module = _load_script(stored)
    core = module_core(module, "a TorchScript module")
    identity = fingerprint(module.state_dict(), [getattr(part, "code", None) for part in module.modules()])
    return replace(core, module=Reopened(stored, _open_script), identity=identity)
