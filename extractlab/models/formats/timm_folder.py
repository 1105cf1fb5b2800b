"""timm's classifiers, as a folder for the hub or as an object. The library is in the extra `timm`."""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from extractlab.errors import InputError
from extractlab.models.files import require_extra
from extractlab.models.formats.interface import (
    LoadedModel,
    ModelFolder,
    ModelFormat,
    ModelObject,
    ModelSource,
)
from extractlab.models.formats.picture_networks import (
    CONFIG,
    WEIGHTS,
    PictureNetwork,
    config_in,
    library_classes,
    object_candidates,
    stored_files,
)
from extractlab.models.formats.torch_module import copied
from extractlab.models.options import ModelOptions
from extractlab.models.storage.records import unpack
from extractlab.rows.photos import Resize

_LOADING = ("pretrained", "checkpoint", "cache")  # timm's arguments that start so read files or download


class TimmFormat(ModelFormat):
    """Its config.json names one of timm's architectures, so no code comes with it."""

    name = "timm"
    conversion = (
        "Save it with timm.models.save_for_hf(model, folder, safe_serialization=True), and give that."
    )

    def recognises(self, source: ModelSource) -> bool:
        if isinstance(source, ModelObject):
            stated = ("pretrained_cfg", "num_classes")
            return bool(library_classes(source, "timm")) and all(hasattr(source.model, key) for key in stated)
        return "architecture" in config_in(source)

    def load(self, source: ModelFolder | ModelObject, options: ModelOptions) -> list[LoadedModel]:
        if isinstance(source, ModelObject):
            given = source.model
            return object_candidates(given, _names(given), options, lambda: _with_own_steps(copied(given)))
        config = config_in(source)
        network = _library(source.path, config).create_model(f"local-dir:{source.path}", pretrained=True)
        if not getattr(network, "num_classes", 0):
            raise InputError(f"{source.path} has no classifier: it gives features. Give a fine-tuned model.")
        if isinstance(loaded := _with_own_steps(network, config.get("model_args")), str):
            raise InputError(f"{source.path} cannot be read from its folder. {loaded}")
        return [loaded]

    def store(self, module: nn.Module) -> dict[str, bytes]:
        return stored_files(module, _config)

    def restore(self, files: Mapping[str, bytes]) -> PictureNetwork:
        config = json.loads(files[CONFIG])
        network = _library("The bundle's victim", config).create_model(
            config["architecture"], **config["model_args"]
        )
        return PictureNetwork.restored(network, files[CONFIG], unpack(files[WEIGHTS], ""))


def _library(model: object, config: Mapping[str, Any]) -> Any:
    """timm, once `config` is found to name nothing but one of its architectures."""
    require_extra(model, "timm", "timm")
    import timm

    if ":" in (name := config["architecture"]) or not timm.is_model(name):
        raise InputError(f"{model} is a {name!r}, which this timm does not have. Upgrade timm.")
    if odd := [key for key in config.get("model_args") or () if key.startswith(_LOADING)]:
        raise InputError(f"{model} names other files, under {odd[0]}. Remove that from its model_args.")
    return timm


def _channels(network: Any) -> int:
    first = next((part for part in network.modules() if isinstance(part, nn.Conv2d)), None)
    return int(getattr(network, "in_chans", first.in_channels if first else 3))


def _fixed_size(network: Any) -> list[int] | None:
    """The height and width for which the network was built, if it takes no other."""
    if not network.pretrained_cfg.get("fixed_input_size"):
        return None
    built = getattr(getattr(network, "patch_embed", None), "img_size", None)
    return list(built if isinstance(built, tuple | list) else network.pretrained_cfg["input_size"][1:])


def _config(network: Any, arguments: Mapping[str, Any] | None = None) -> str:
    """What builds the network again, as JSON. `arguments` are those that its folder lists."""
    built: dict[str, Any] = {"in_chans": _channels(network), "num_classes": network.num_classes}
    if size := _fixed_size(network):
        built["img_size"] = size
    built |= arguments or {}
    return json.dumps({"architecture": network.pretrained_cfg.get("architecture", ""), "model_args": built})


def _with_own_steps(network: Any, arguments: Mapping[str, Any] | None = None) -> LoadedModel | str:
    """The network behind timm's transform for evaluation, or why that does not suit it."""
    from timm.data import resolve_model_data_config

    settings, channels = resolve_model_data_config(network), _channels(network)
    if channels not in (1, 3) or len(settings["mean"]) not in (1, channels):
        return (
            f"It takes {channels} channels, which its stated preprocessing does not give. Give the model as "
            "an object, with --mean, --std and --size as in training."
        )
    height, width = _fixed_size(network) or settings["input_size"][1:]
    steps = {key: settings[key] for key in ("crop_pct", "crop_mode", "interpolation", "mean")}
    resize = Resize(
        height, width, channels=channels, transform=json.dumps({"img_size": (height, width), **steps})
    )
    module = PictureNetwork(network, _config(network, arguments), settings["mean"], settings["std"])
    return module.loaded(
        f"timm's {network.pretrained_cfg.get('architecture', 'model')}", resize, _names(network)
    )


def _names(network: Any) -> list[str] | None:
    """Its own labels, or ImageNet's if it has as many classes and comes from a pretrained model."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if names := network.pretrained_cfg.get("label_names"):
        return [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else list(names)
    if (subset := infer_imagenet_subset(network)) is None:
        return None
    info = ImageNetInfo(subset)
    return [info.index_to_description(k) for k in range(info.num_classes())]
