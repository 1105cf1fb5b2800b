"""Networks as safetensors files, with what is needed to rebuild them in the metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.blueprint import Blueprint
from extractlab.models.image import Image
from extractlab.models.mlp import layer_widths, mlp
from extractlab.storage import check_version, reading_own, write_atomic

MODEL_FORMAT = 1
NETWORK_FORMAT = 1
_PRECISIONS = {"float32": torch.float32, "float64": torch.float64}


def save_mlp(network: nn.Sequential, slope: float, path: Path) -> None:
    """Write the state dict of `network`, whose activation has `slope` below zero."""
    metadata = {
        "producer": "extractlab",
        "format_version": str(MODEL_FORMAT),
        "architecture": "mlp",
        "widths": json.dumps(layer_widths(network)),
        "slope": repr(float(slope)),
    }
    _write(network, metadata, path)


def load_mlp(path: Path) -> nn.Sequential:
    """Exactly the network that `save_mlp` wrote, in float64."""
    with reading_own(path):
        metadata = _metadata(path, MODEL_FORMAT)
        network = mlp(json.loads(metadata["widths"]), slope=float(metadata["slope"]), dtype=torch.float64)
        network.load_state_dict(load_file(path))
    return network


def save_network(network: nn.Module, blueprint: Blueprint, path: Path) -> None:
    """Write a network that `blueprint` built, with its normalisation and what is needed to rebuild it."""
    widths = layer_widths(network)
    metadata = {
        "producer": "extractlab",
        "format_version": str(NETWORK_FORMAT),
        # Its own weights replace ImageNet's, so loading it fetches nothing.
        "blueprint": blueprint.architecture.removesuffix("-pretrained"),
        "image": json.dumps(asdict(blueprint.image) if blueprint.image else None),
        "input_dim": str(blueprint.image.size if blueprint.image else widths[0]),
        "classes": str(widths[-1]),
        "precision": str(next(network.parameters()).dtype).removeprefix("torch."),
    }
    _write(network, metadata, path)


def load_network(path: Path) -> nn.Module:
    """Exactly the network that `save_network` wrote, on the CPU and in eval mode."""
    if not path.is_file():
        raise InputError(f"There is no network at {path}. Check the path.")
    with reading_own(path):
        return _rebuild(_metadata(path, NETWORK_FORMAT), load_file(path))


def _metadata(path: Path, newest: int) -> dict[str, str]:
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata()
    check_version(path, int(metadata["format_version"]), newest)
    return metadata


def _rebuild(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> nn.Module:
    image = json.loads(metadata["image"])
    blueprint = Blueprint(metadata["blueprint"], Image(**image) if image else None)
    blank = torch.zeros(1, int(metadata["input_dim"]))
    network = blueprint.build(blank, int(metadata["classes"]), 0, _PRECISIONS[metadata["precision"]])
    network.load_state_dict(tensors)
    return network.eval()


def _write(network: nn.Module, metadata: dict[str, str], path: Path) -> None:
    tensors = {name: value.cpu().contiguous().clone() for name, value in network.state_dict().items()}
    write_atomic(path, save(tensors, metadata))
