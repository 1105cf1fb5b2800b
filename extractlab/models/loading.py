"""Reads a fully connected network from a state dict, taking its shape from the weights."""

import pickle
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from extractlab.errors import InputError
from extractlab.models.layers import read_layers
from extractlab.models.mlp import mlp
from extractlab.models.saving import MODEL_FORMAT
from extractlab.models.victim import Victim

TORCH_SUFFIXES = (".pt", ".pth", ".th")
_SAVE_HINT = "Save it with torch.save(model.state_dict(), 'model.pt')."


@dataclass(frozen=True)
class _Checkpoint:
    tensors: Mapping[str, Tensor]
    ordered: bool  # whether the file keeps the order in which the layers were defined
    slope: float | None = None  # recorded only in extractlab's own files


def load_victim(path: Path) -> Victim:
    """The network in a .safetensors or .pt file. Float64 weights stay float64; all others run as float32."""
    checkpoint = _read(path)
    layers = read_layers(checkpoint.tensors, checkpoint.ordered, path)
    double = any(layer.weight.dtype == torch.float64 for layer in layers)
    network = mlp(
        (layers[0].weight.shape[1], *(len(layer.bias) for layer in layers)),
        slope=checkpoint.slope or 0.0,
        dtype=torch.float64 if double else torch.float32,
    )
    for target, layer in zip(network[::2], layers, strict=True):
        target.load_state_dict({"weight": layer.weight, "bias": layer.bias})
    assumed = checkpoint.slope is None and len(layers) > 1
    notes = ("A state dict does not record its activation, so ReLU was assumed.",) if assumed else ()
    return Victim(network.eval().requires_grad_(False), path.name, notes)


def _read(path: Path) -> _Checkpoint:
    if not path.is_file():
        raise InputError(f"There is no model file at {path}. Check the path given to --model.")
    if path.suffix.lower() == ".safetensors":
        return _read_safetensors(path)
    if path.suffix.lower() in TORCH_SUFFIXES:
        return _read_torch(path)
    raise InputError(f"{path} is not a .safetensors, .pt, .pth or .th file. {_SAVE_HINT}")


def _read_safetensors(path: Path) -> _Checkpoint:
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
            metadata = file.metadata() or {}
        if metadata.get("producer") != "extractlab":
            return _Checkpoint(tensors, ordered=False)
        version, slope = int(metadata["format_version"]), float(metadata["slope"])
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged or not a safetensors file ({error}). Save it again.") from error
    if version > MODEL_FORMAT:
        raise InputError(f"{path} has format {version}, newer than this extractlab reads. Upgrade it.")
    return _Checkpoint(tensors, ordered=False, slope=slope)


def _read_torch(path: Path) -> _Checkpoint:
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors. extractlab does not unpickle it. {_SAVE_HINT}"
        ) from error
    except Exception as error:  # torch.load has no error type of its own: damage surfaces as almost anything
        raise InputError(f"{path} is damaged or not a PyTorch state dict. {_SAVE_HINT}") from error
    if not isinstance(loaded, Mapping) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in loaded.items()
    ):
        raise InputError(f"{path} is not a plain state dict of named tensors. {_SAVE_HINT}")
    return _Checkpoint(loaded, ordered=True)
