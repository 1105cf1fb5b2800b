"""Models that are already Python objects: modules and functions."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.core import Core, first_line
from extractlab.models.fingerprint import fingerprint
from extractlab.models.layers import chain_core, chain_like
from extractlab.models.mlp import is_plain, layer_widths, slope_of
from extractlab.models.portable import UserCode

TRAINING_NOTE = "The model was in training mode. A copy of it is evaluated in eval mode."
HALF_NOTE = "Its half-precision weights are evaluated in float32."
_PLAIN = (
    int | float | str | tuple | list | np.ndarray | np.generic | Tensor | FunctionType | BuiltinFunctionType
)


def unwrapped(module: nn.Module) -> nn.Module:
    """Without what torch.compile and the parallel wrappers put around it."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = getattr(module, "_orig_mod", None)
    return unwrapped(inner) if isinstance(inner, nn.Module) else module


def copied(module: nn.Module) -> nn.Module:
    """The user's own module keeps its mode, its device and its statistics."""
    with suppress(Exception):
        return copy.deepcopy(module)
    try:
        return cloudpickle.loads(cloudpickle.dumps(module))  # deepcopy refuses weight_norm's tensors
    except Exception as error:
        raise InputError(
            f"The model cannot be copied: {first_line(error)}. Give a function that calls it in eval mode."
        ) from error


def module_core(module: nn.Module, kind: str = "a PyTorch module") -> Core:
    """Takes `module` over: it is moved to the CPU and put in eval mode."""
    notes = [TRAINING_NOTE] if any(getattr(part, "training", False) for part in module.modules()) else []
    with suppress(NotImplementedError):  # the module of an exported program has its mode built in
        module.eval()
    stored = {tensor.dtype for tensor in (*module.parameters(), *module.buffers())}
    for parameter in module.cpu().parameters():  # a script module has no requires_grad_
        parameter.requires_grad_(False)
    if stored & {torch.float16, torch.bfloat16}:
        notes.append(HALF_NOTE)
        module.float()
    first = next(module.parameters(), None)
    dtype = torch.float64 if first is not None and first.dtype == torch.float64 else torch.float32
    if _is_bare_chain(module):
        assert isinstance(module, nn.Sequential)
        return replace(chain_core(module), kind=kind, notes=tuple(notes))
    entry = next((part for part in module.modules() if isinstance(part, nn.Linear | nn.Conv2d)), None)
    return Core(
        UserCode(module),
        kind,
        dtype,
        usual=(entry.in_features,) if isinstance(entry, nn.Linear) else None,
        chain=chain_like(module.state_dict(), slope_of(module)),
        identity=fingerprint([_behaviour(part) for part in module.modules()]),
        opaque=True,
        notes=tuple(notes),
    )


def _is_bare_chain(module: nn.Module) -> bool:
    """No subclass and no hook can have changed what its layers do."""
    parts = list(module.modules())
    return (
        is_plain(module)
        and all(type(part) in (nn.Sequential, nn.Linear, nn.ReLU, nn.LeakyReLU) for part in parts)
        and not any(part._forward_hooks or part._forward_pre_hooks for part in parts)
        and all(part.bias is not None for part in parts if isinstance(part, nn.Linear))
        and layer_widths(module)[-1] > 1
    )


def module_cores(module: nn.Module) -> list[Core]:
    """Its first weight shows the type of its input, unless it has none or casts for itself."""
    core = module_core(module)
    return [core, replace(core, dtype=torch.float32 if core.dtype == torch.float64 else torch.float64)]


def _behaviour(module: nn.Module) -> object:
    """What its weights leave out: its code, and its plain settings."""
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


@dataclass(frozen=True)
class _OnArrays:
    function: Callable[[Any], object]

    def __call__(self, x: Tensor) -> object:
        return self.function(x.cpu().numpy())


def function_cores(function: Callable[[Any], object]) -> list[Core]:
    """A function does not say what it takes, so NumPy and torch are tried, each in both precisions."""
    return [
        Core(UserCode(call), f"a function of {library}", dtype, identity=None)
        for dtype in (torch.float64, torch.float32)
        for call, library in ((_OnArrays(function), "NumPy arrays"), (function, "torch tensors"))
    ]
