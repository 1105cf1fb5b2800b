"""A folder as timm saves a model for the hub. The library is in the extra `timm`."""

import json
import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from extractlab.errors import InputError
from extractlab.models.files import require_extra
from extractlab.models.formats.interface import LoadedModel, ModelFolder, ModelFormat, ModelSource
from extractlab.models.formats.picture_networks import CONFIG, WEIGHTS, PictureNetwork, config_in
from extractlab.models.options import ModelOptions
from extractlab.models.photos import Resize
from extractlab.models.storage.records import unpack

_LOADING = ("pretrained", "checkpoint", "cache")  # timm's arguments that start so read files or download


class TimmFormat(ModelFormat):
    """Its config.json names one of timm's architectures, so no code comes with it."""

    name = "timm"
    conversion = (
        "Save it with timm.models.save_for_hf(model, folder, safe_serialization=True), and give that."
    )

    def recognises(self, source: ModelSource) -> bool:
        return "architecture" in config_in(source)

    def load(self, source: ModelFolder, options: ModelOptions) -> list[LoadedModel]:
        config = config_in(source)
        timm = _library(source.path, config)
        network = timm.create_model(f"local-dir:{source.path}", pretrained=True)
        if not getattr(network, "num_classes", 0):
            raise InputError(f"{source.path} has no classifier: it gives features. Give a fine-tuned model.")
        settings = timm.data.resolve_model_data_config(network)
        built = {"num_classes": network.num_classes, **config.get("model_args", {})}
        built = {
            "architecture": config["architecture"],
            "model_args": {"in_chans": settings["input_size"][0], **built},
        }
        module = PictureNetwork(network, json.dumps(built), settings["mean"], settings["std"])
        return [module.loaded(f"timm's {config['architecture']}", _resize(settings), _names(timm, network))]

    def store(self, module: nn.Module) -> dict[str, bytes]:
        assert isinstance(module, PictureNetwork)
        return module.files()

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
    if odd := [key for key in config.get("model_args", ()) if key.startswith(_LOADING)]:
        raise InputError(f"{model} names other files, under {odd[0]}. Remove that from its model_args.")
    return timm


def _resize(settings: Mapping[str, Any]) -> Resize:
    """What timm's create_transform does for evaluation."""
    channels, height, width = settings["input_size"]
    scaled = tuple(math.floor(side / settings["crop_pct"]) for side in (height, width))
    if settings["crop_mode"] != "squash" and (settings["crop_mode"] != "center" or height != width):
        raise InputError(
            f"The model crops to {height}×{width} in the mode {settings['crop_mode']!r}, which is not "
            "supported. "
            'If that suits it, set "crop_mode" to "squash" in its config.json.'
        )
    scaled = scaled if settings["crop_mode"] == "squash" else scaled[:1]
    return Resize(height, width, scaled, settings["interpolation"], channels)


def _names(timm: Any, network: Any) -> list[str] | None:
    """Its own labels, or ImageNet's if it has as many classes and comes from a pretrained model."""
    if names := network.pretrained_cfg.get("label_names"):
        return [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else list(names)
    if (subset := timm.data.infer_imagenet_subset(network)) is None:
        return None
    info = timm.data.ImageNetInfo(subset)
    return [info.index_to_description(k) for k in range(info.num_classes())]
