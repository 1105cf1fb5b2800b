"""Finds the state dict in a checkpoint, without running anything that the file names."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.files import SAVE_HINT, check_size, reading, untrusted

_WRAPPERS = ("module", "_orig_mod")
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")
# What training scripts store beside the weights: a best accuracy, the arguments, a path, a date.
_BYSTANDERS = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{name}Path" for module in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "types.SimpleNamespace"),
    *("datetime.datetime", "datetime.date", "datetime.timedelta", "torch.torch_version.TorchVersion"),
)


class _Ignored:
    """Stands in for a bystander, so that none of its own code runs."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, Tensor]
    ordered: bool  # whether the file keeps the order in which the layers were defined
    metadata: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def bare(key: str) -> str:
    """Without what DataParallel and torch.compile add to it."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def read_safetensors(path: Path) -> Checkpoint:
    with reading(path, "a safetensors file"), safe_open(path, framework="pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
        return Checkpoint(_checked(tensors, path), ordered=False, metadata=file.metadata() or {})


def load_torch(path: Path, trust_pickle: bool) -> object:
    """Whatever torch.save wrote."""
    with reading(path, "a PyTorch checkpoint"), warnings.catch_warnings(action="ignore"):
        try:
            with torch.serialization.safe_globals([(_Ignored, name) for name in _BYSTANDERS]):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not trust_pickle:
                # Outside a zip archive, that name may be where the file was cut off.
                named = re.search(r"GLOBAL (\S+)", str(error)) if zipfile.is_zipfile(path) else None
                what = f"a pickle that names {named[1]}" if named else "damaged, or holds more than tensors"
                raise untrusted(path, what, SAVE_HINT) from error
        try:
            return torch.load(path, map_location="cpu", weights_only=False)
        except (ImportError, AttributeError) as error:
            raise missing_code(path, error) from error


def missing_code(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} needs code that cannot be imported here: {error}. "
        "Run from the folder that holds it, or save the state dict and give --arch."
    )


def find_weights(loaded: object, path: Path) -> Checkpoint | nn.Module:
    """A module comes only from a file that was trusted."""
    found = _candidates(loaded, "")
    if not found:
        empty = isinstance(loaded, Mapping) and not loaded
        cause = "it is empty" if empty else "it is not a plain state dict, and has none inside"
        raise InputError(f"{path} holds no weights: {cause}. {SAVE_HINT}")
    usual = [key for name in _USUAL_KEYS for key in found if key.rpartition("/")[2] == name]
    if len(found) > 1 and (not usual or len({key.rpartition("/")[0] for key in usual}) > 1):
        listed = ", ".join(repr(key.lstrip("/")) for key in found)
        raise InputError(f"{path} holds several sets of weights: {listed}. Save the one to use by itself.")
    key = (usual or list(found))[0]
    if isinstance(weights := found[key], nn.Module):
        return weights
    others = [repr(other.lstrip("/")) for other in found if other not in (key, "")]
    notes = [f"The weights under {key.lstrip('/')!r} were used, not {' or '.join(others)}."] if others else []
    return Checkpoint(_checked(weights, path), ordered=True, notes=tuple(notes))


def _candidates(value: object, key: str) -> dict[str, Mapping[str, Tensor] | nn.Module]:
    """Each state dict and module in `value`, by its keys. An optimiser's state has numbers for keys."""
    if isinstance(value, nn.Module):
        return {key: value}
    if not isinstance(value, Mapping) or key.count("/") > 3:
        return {}
    named = {name: item for name, item in value.items() if isinstance(name, str)}
    tensors = {name: item for name, item in named.items() if isinstance(item, Tensor)}
    found: dict[str, Mapping[str, Tensor] | nn.Module] = {}
    for name, item in named.items():
        found |= _candidates(item, f"{key}/{name}")
    # Tensors beside a state dict are a loss, or a generator's state.
    if any(item.ndim > 1 for item in tensors.values()) and (
        not found or any("." in name for name in tensors)
    ):
        found[key] = tensors
    return found


def _checked(tensors: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    # A view can declare far more values than the file stores.
    check_size(path, sum(tensor.numel() * tensor.element_size() for tensor in tensors.values()))
    stripped = {bare(name): tensor.detach() for name, tensor in tensors.items()}
    if len(stripped) < len(tensors):
        raise InputError(f"{path} holds weights both with and without `module.`. Save one model by itself.")
    for name, tensor in stripped.items():
        if tensor.is_meta or tensor.is_quantized or tensor.is_complex() or tensor.layout != torch.strided:
            raise InputError(f"In {path}, {name} is not a dense tensor of real numbers. Save float weights.")
        if name.endswith(("weight", "bias")) and not tensor.double().isfinite().all():
            raise InputError(f"In {path}, {name} holds NaN or infinity. Use another checkpoint.")
    return stripped
