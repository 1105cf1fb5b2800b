"""What the image classifiers of timm and of Hugging Face's transformers share."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from extractlab.models.formats.interface import LoadedModel, ModelFolder, ModelObject, ModelSource
from extractlab.models.formats.torch_module import from_module, module_candidates
from extractlab.models.options import ModelOptions
from extractlab.models.outputs import scores
from extractlab.models.portable import UserCode
from extractlab.models.storage.records import pack
from extractlab.rows.photos import Resize

CONFIG, WEIGHTS = "config.json", "weights.safetensors"  # the latter in a bundle
_MOST_CONFIG_BYTES = 2**24
_IMAGENET_CLASSES = 1000


class PictureNetwork(nn.Module):
    """A library's network behind its normalisation: (n, C, H, W) in [0, 1] -> (n, K) logits."""

    mean: Tensor
    std: Tensor
    order: Tensor | None

    def __init__(
        self, network: nn.Module, config: str, mean: Sequence[float], std: Sequence[float], bgr: bool = False
    ) -> None:
        super().__init__()
        self.network, self.config = network, config  # from which the library builds it again
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32)[:, None, None])
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32)[:, None, None])
        self.register_buffer("order", torch.tensor([2, 1, 0]) if bgr else None)
        self.float().eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        normalised = (x - self.mean) / self.std
        return scores(self.network(normalised if self.order is None else normalised[:, self.order]))

    @classmethod
    def restored(cls, network: nn.Module, config: bytes, tensors: Mapping[str, Tensor]) -> "PictureNetwork":
        """A new `network`, with the `tensors` that `stored_files` gave."""
        mean, std = (tensors[key].flatten().tolist() for key in ("mean", "std"))
        module = cls(network, config.decode(), mean, std, bgr="order" in tensors)
        module.load_state_dict(tensors)
        return module

    def loaded(self, kind: str, resize: Resize, names: Sequence[str] | None) -> LoadedModel:
        shown = (", ".join(f"{value:.4g}" for value in each.flatten()) for each in (self.mean, self.std))
        notes = ["It normalises its input with mean {} and std {}, as it states.".format(*shown)]
        if self.order is not None:
            notes.append("It takes RGB, and reverses the colour channels itself, as it states.")
        return LoadedModel(
            self,
            kind,
            takes=(resize.channels, None, None),
            usual=(resize.channels, resize.height, resize.width),
            outputs="logits",
            identity="",
            notes=tuple(notes),
            class_names=tuple(names) if names else None,
            class_aliases=_aliases(names or ()),
            resize=resize,
        )


def stored_files(module: nn.Module, config_of: Callable[[Any], str]) -> dict[str, bytes]:
    """A bundle's files for `module`. `config_of` describes a network that came without its normalisation."""
    inner = module.inner if isinstance(module, UserCode) else module
    assert isinstance(inner, nn.Module)
    if not isinstance(inner, PictureNetwork):
        inner = PictureNetwork(inner, config_of(inner), [0], [1])
    return {CONFIG: inner.config.encode(), WEIGHTS: pack(inner.state_dict())}


def library_classes(source: ModelSource, library: str) -> list[str]:
    """The names of the classes of `library` of which an object is an instance. Nothing is imported."""
    kinds = type(source.model).__mro__ if isinstance(source, ModelObject) else ()
    return [kind.__name__ for kind in kinds if kind.__module__.startswith(f"{library}.")]


def as_users_code(loaded: LoadedModel) -> LoadedModel:
    """A model that came as an object, whose class or hooks may do what its weights do not show."""
    given = from_module(loaded.module)
    return replace(loaded, module=given.module, identity=given.identity, opaque=True)


def object_candidates(
    network: nn.Module,
    names: Sequence[str] | None,
    options: ModelOptions,
    with_own_steps: Callable[[], LoadedModel | str],
) -> list[LoadedModel]:
    """The ways to call a library's network that came as an object.

    Bytes get the preprocessing that it states, unless the user gives another. `with_own_steps` gives the
    model behind that, or a note on why there is none. Other numbers are taken to be prepared.
    """
    widths = {len(part.weight) for part in network.modules() if isinstance(part, nn.Linear | nn.Conv2d)}
    if len(names or ()) not in widths:  # the user has replaced its head
        names = None
    named: dict[str, Any] = {"class_names": tuple(names) if names else None}
    named["class_aliases"] = _aliases(names or ())
    plain = [replace(each, **named) for each in module_candidates(network)]
    if options.mean or options.std or options.scale or options.layout:
        return plain
    own = with_own_steps()
    note = own if isinstance(own, str) else "It gets the rows as they are, since they are not bytes."
    plain = [replace(each, notes=(*each.notes, note)) for each in plain]
    if isinstance(own, str):
        return plain
    assert own.resize is not None
    notes = (*own.notes, "If it was trained with other preprocessing, give --scale, or --mean and --std.")
    own = replace(as_users_code(own), resize=replace(own.resize, optional=True), notes=notes, **named)
    return [own, *plain]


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
