"""model.safetensors: a fully connected network, with what is needed to rebuild it in the metadata."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import nn

from extractlab.errors import InputError
from extractlab.models.mlp import layer_widths, mlp
from extractlab.storage import write_atomic

MODEL_FORMAT = 1


def save_mlp(network: nn.Sequential, slope: float, path: Path) -> None:
    """Write the state dict of `network`, whose activation has `slope` below zero."""
    metadata = {
        "producer": "extractlab",
        "format_version": str(MODEL_FORMAT),
        "architecture": "mlp",
        "widths": json.dumps(layer_widths(network)),
        "slope": repr(float(slope)),
    }
    tensors = {name: value.cpu().contiguous().clone() for name, value in network.state_dict().items()}
    write_atomic(path, save(tensors, metadata))


def load_mlp(path: Path) -> nn.Sequential:
    """Exactly the network that `save_mlp` wrote, in float64."""
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata()
        network = mlp(json.loads(metadata["widths"]), slope=float(metadata["slope"]), dtype=torch.float64)
        network.load_state_dict(load_file(path))
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged or not extractlab's. Remove it, or use another --out."
        ) from error
    return network
