"""What the image classifiers of timm and of Hugging Face's transformers share."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from extractlab.models.formats.interface import LoadedModel, ModelFolder, ModelSource
from extractlab.models.outputs import scores
from extractlab.models.photos import Resize
from extractlab.models.storage.records import pack

CONFIG, WEIGHTS = "config.json", "weights.safetensors"  # the latter in a bundle
_MOST_CONFIG_BYTES = 2**24
_IMAGENET_CLASSES = 1000


class PictureNetwork(nn.Module):
    """A library's network behind its normalisation: (n, C, H, W) in [0, 1] -> (n, K) logits."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, config: str, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network, self.config = network, config  # from which the library builds it again
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32)[:, None, None])
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32)[:, None, None])
        self.float().eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return scores(self.network((x - self.mean) / self.std))

    def files(self) -> dict[str, bytes]:
        return {CONFIG: self.config.encode(), WEIGHTS: pack(self.state_dict())}

    @classmethod
    def restored(cls, network: nn.Module, config: bytes, tensors: Mapping[str, Tensor]) -> "PictureNetwork":
        """A new `network`, with the `tensors` that `files` stored."""
        module = cls(network, config.decode(), *(tensors[key].flatten().tolist() for key in ("mean", "std")))
        module.load_state_dict(tensors)
        return module

    def loaded(self, kind: str, resize: Resize, names: Sequence[str] | None, *notes: str) -> LoadedModel:
        shown = (", ".join(f"{value:.4g}" for value in each.flatten()) for each in (self.mean, self.std))
        shape = (len(self.mean), resize.height, resize.width)
        return LoadedModel(
            self,
            kind,
            takes=(shape[0], None, None),
            usual=shape,
            outputs="logits",
            identity="",
            notes=(*notes, "It normalises its input with mean {} and std {}, as it states.".format(*shown)),
            class_names=tuple(names) if names else None,
            class_aliases=_aliases(names or ()),
            resize=resize,
        )


def config_in(source: ModelSource) -> dict[str, Any]:
    """The config.json of a folder, or nothing."""
    if isinstance(source, ModelFolder):
        with suppress(OSError, ValueError):
            return read_json(source.path / CONFIG)
    return {}


def read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        fields = json.loads(file.read(_MOST_CONFIG_BYTES))
    if not isinstance(fields, dict):
        raise ValueError(f"{path.name} holds no JSON object")
    return fields


def _aliases(names: Sequence[str]) -> dict[str, int]:
    """Other names for the classes: "tabby" for "tabby, tabby cat", and ImageNet's synsets."""
    found: dict[str, set[int]] = {}
    for output, name in enumerate(names):
        for part in name.split(","):
            found.setdefault(part.strip(), set()).add(output)
    aliases = {part: min(outputs) for part, outputs in found.items() if len(outputs) == 1}
    if len(names) == _IMAGENET_CLASSES and names[0].startswith("tench"):
        with suppress(ImportError):
            from timm.data import ImageNetInfo

            aliases |= {synset: output for output, synset in enumerate(ImageNetInfo().label_names())}
    return aliases
