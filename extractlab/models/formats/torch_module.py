"""PyTorch modules in memory, and what the other formats of PyTorch share with them."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.architectures.mlp import is_plain, layer_widths, slope_of
from extractlab.models.architectures.mlp_weights import chain_like
from extractlab.models.architectures.named import unwrapped
from extractlab.models.files import first_line
from extractlab.models.fingerprint import fingerprint
from extractlab.models.formats.interface import (
    EquivalentNetwork,
    LoadedModel,
    ModelFormat,
    ModelObject,
    ModelSource,
)
from extractlab.models.options import ModelOptions
from extractlab.models.portable import UserCode

TRAINING_NOTE = "The model was in training mode. A copy of it is evaluated in eval mode."
HALF_NOTE = "Its half-precision weights are evaluated in float32."
_PLAIN = (
    int | float | str | tuple | list | np.ndarray | np.generic | Tensor | FunctionType | BuiltinFunctionType
)


class NetworkFormat(ModelFormat):
    """The base of the formats whose models are PyTorch networks, which a bundle stores as such."""

    conversion = (
        "Save its weights with torch.save(model.state_dict(), 'model.pt') and give that file, with --arch "
        "package.module:factory unless it is a plain MLP. Or export it to ONNX, with onnxscript installed: "
        "torch.onnx.export(model, (rows,), 'model.onnx', dynamic_shapes=({0: 'batch'},))."
    )

    def store(self, module: nn.Module) -> EquivalentNetwork:
        network = module.inner if isinstance(module, UserCode) else module
        assert isinstance(network, nn.Module)
        return EquivalentNetwork(network)


class TorchModuleFormat(NetworkFormat):
    """Any torch.nn.Module. A copy of it is evaluated, on the CPU and in eval mode."""

    name = "torch-module"
    mlflow_flavour = "pytorch"

    def recognises(self, source: ModelSource) -> bool:
        return isinstance(source, ModelObject) and isinstance(source.model, nn.Module)

    def load(self, source: ModelObject, options: ModelOptions) -> list[LoadedModel] | ModelObject:
        if (inner := unwrapped(source.model)) is not source.model:
            return replace(source, model=inner)
        return module_candidates(inner)

    def mlflow_path(self, folder: Path, flavour: Mapping[str, Any]) -> Path:
        path = folder / flavour["model_data"]
        if not path.is_dir():
            return path
        return path / "model.pth" if (path / "model.pth").exists() else path / "model.pt2"


def module_candidates(module: nn.Module) -> list[LoadedModel]:
    """The ways to call a copy of the user's `module`."""
    # Its first weight shows the type of its input, unless it has none or casts for itself.
    loaded = from_module(copied(module))
    other = replace(loaded, dtype=torch.float32 if loaded.dtype == torch.float64 else torch.float64)
    if HALF_NOTE not in loaded.notes:
        return [loaded, other]
    # One that casts its input to half precision must keep its weights so.
    half = replace(from_module(copied(module), keeps_half=True), chain=None)
    return [loaded, other, half]


def from_module(module: nn.Module, kind: str = "a PyTorch module", keeps_half: bool = False) -> LoadedModel:
    """`module` as a loaded model. It is taken over: frozen, moved to the CPU and put in eval mode."""
    notes = [TRAINING_NOTE] if any(getattr(part, "training", False) for part in module.modules()) else []
    with suppress(NotImplementedError):  # the module of an exported program has its mode built in
        module.eval()
    stored = {tensor.dtype for tensor in (*module.parameters(), *module.buffers())}
    for parameter in module.cpu().parameters():  # a script module has no requires_grad_
        parameter.requires_grad_(False)
    if stored & {torch.float16, torch.bfloat16} and not keeps_half:
        notes.append(HALF_NOTE)
        module.float()
    first = next(module.parameters(), None)
    dtype = torch.float64 if first is not None and first.dtype == torch.float64 else torch.float32
    if _is_bare_chain(module):
        assert isinstance(module, nn.Sequential)
        return replace(from_chain(module), kind=kind, notes=tuple(notes))
    entry = next((part for part in module.modules() if isinstance(part, nn.Linear | nn.Conv2d)), None)
    return LoadedModel(
        UserCode(module),
        kind,
        dtype,
        usual=(entry.in_features,) if isinstance(entry, nn.Linear) else None,
        chain=chain_like(module.state_dict(), slope_of(module)),
        identity=fingerprint([_behaviour(part) for part in module.modules()]),
        opaque=True,
        notes=tuple(notes),
    )


def from_chain(network: nn.Sequential, notes: tuple[str, ...] = ()) -> LoadedModel:
    """A network of Linear layers with an activation between them, in eval mode, as a loaded model."""
    return LoadedModel(
        network,
        "an MLP",
        next(network.parameters()).dtype,
        takes=layer_widths(network)[:1],
        outputs="logits",
        chain=network if is_plain(network) else None,
        identity="",
        notes=notes,
    )


def copied(module: nn.Module) -> nn.Module:
    """A copy of `module`, so that the user's own keeps its mode, its device and its statistics."""
    with suppress(Exception):
        return copy.deepcopy(module)
    try:
        return cloudpickle.loads(cloudpickle.dumps(module))  # deepcopy refuses weight_norm's tensors
    except Exception as error:
        raise InputError(
            f"The model cannot be copied: {first_line(error)}. Give a function that calls it in eval mode."
        ) from error


def _is_bare_chain(module: nn.Module) -> bool:
    """Whether `module` is a plain MLP in which no subclass and no hook can have changed what a layer does."""
    parts = list(module.modules())
    return (
        is_plain(module)
        and all(type(part) in (nn.Sequential, nn.Linear, nn.ReLU, nn.LeakyReLU) for part in parts)
        and not any(part._forward_hooks or part._forward_pre_hooks for part in parts)
        and all(part.bias is not None for part in parts if isinstance(part, nn.Linear))
        and layer_widths(module)[-1] > 1
    )


def _behaviour(module: nn.Module) -> object:
    """What a module's weights leave out: its code, and its plain settings."""
    own = [vars(kind) for kind in type(module).__mro__[:-1] if not kind.__module__.startswith("torch.nn.")]
    settings = [
        {name: value for name, value in _unbound(each) if isinstance(value, _PLAIN) and name[:2] != "__"}
        for each in (*own, vars(module))
    ]
    # The buffers again, since a state dict leaves out those that are not persistent.
    return (inspect.getattr_static(type(module), "forward"), settings, module._buffers) if own else None


def _unbound(attributes: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    for name, value in attributes.items():
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        yield name, value.fget if isinstance(value, property) else value
