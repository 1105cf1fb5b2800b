"""safetensors files: a bare state dict, or a whole network that extractlab stored."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from extractlab.models.architectures.mlp import is_plain, layer_widths, rectifier, slope_of
from extractlab.models.architectures.mlp_weights import read_mlp
from extractlab.models.files import reading
from extractlab.models.fingerprint import fingerprint
from extractlab.models.formats.interface import LoadedModel, ModelFile, ModelObject, ModelSource
from extractlab.models.formats.state_dict import StateDict, checked_tensors, find_weights
from extractlab.models.formats.torch_module import NetworkFormat, from_chain
from extractlab.models.options import ModelOptions
from extractlab.models.storage.networks import PRODUCER, read_network_file, rebuild_network, stored_table
from extractlab.rows.descriptions import TableInput
from extractlab.rows.pictures import Pixels


class SafetensorsFormat(NetworkFormat):
    """A safetensors file holds only tensors and text, so it needs no trust."""

    name = "safetensors"

    def recognises(self, source: ModelSource) -> bool:
        return isinstance(source, ModelFile) and source.has_suffix(".safetensors")

    def load(self, source: ModelFile, options: ModelOptions) -> list[LoadedModel] | ModelObject:
        path = source.path
        with reading(path, "a safetensors file"):
            tensors, metadata = read_network_file(path)
            tensors = checked_tensors(tensors, path)
        if metadata.get("producer") != PRODUCER:
            has_layers = any(tensor.ndim > 1 for tensor in tensors.values())
            found = find_weights(tensors, path, options.weights) if has_layers else StateDict(tensors, False)
            assert isinstance(found, StateDict)
            return ModelObject(replace(found, ordered=False), path)
        with reading(path, "extractlab's"):
            return [_own_network(tensors, metadata, path)]


def _own_network(tensors: Mapping[str, Tensor], metadata: Mapping[str, str], path: Path) -> LoadedModel:
    """A copy from `extract`, or a network from a sweep. Both take raw rows."""
    network, architecture = rebuild_network(tensors, metadata, path)
    if is_plain(network):
        chain, _ = read_mlp(network.state_dict(), True, rectifier(slope_of(network)), path)
        return replace(from_chain(chain), raw=True)
    loaded = LoadedModel(
        network, f"extractlab's {architecture}", torch.float64, outputs="logits", raw=True, identity=""
    )
    if table := stored_table(metadata):
        takes, identity = TableInput.of_codes(table), fingerprint(table.identity)
        return replace(
            loaded, takes=(len(table.columns),), feature_names=table.names, table=takes, identity=identity
        )
    picture = next((layer.image for layer in network.modules() if isinstance(layer, Pixels)), None)
    return replace(loaded, takes=(picture.size,) if picture else layer_widths(network)[:1], picture=picture)
