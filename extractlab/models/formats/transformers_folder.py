"""Hugging Face's image classifiers: a folder, a model or a pipeline. transformers is an extra."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from extractlab.errors import InputError
from extractlab.models.files import MULTI_LABEL, require_extra
from extractlab.models.formats.image_processors import steps_of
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
    as_users_code,
    config_in,
    library_classes,
    object_candidates,
    read_json,
    stored_files,
)
from extractlab.models.formats.torch_module import copied
from extractlab.models.options import ModelOptions
from extractlab.models.storage.records import unpack

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # the latter where it has a tokenizer
_TEXT_HEADS = ("ForSequenceClassification", "ForTokenClassification")
_PICTURE_HEAD = "ImageClassif"
_LOCAL = {"local_files_only": True, "trust_remote_code": False}


class TransformersFormat(ModelFormat):
    """Only transformers' own architectures and processors are built. Code in the folder is never run."""

    name = "transformers"
    conversion = "Save it and its image processor with save_pretrained(folder), and give that folder."

    def recognises(self, source: ModelSource) -> bool:
        classes, config = library_classes(source, "transformers"), config_in(source)
        if isinstance(source, ModelObject) and "PreTrainedModel" in classes:
            return any(_PICTURE_HEAD in kind.__name__ for kind in type(source.model).__mro__)
        return "Pipeline" in classes or ("model_type" in config and "architecture" not in config)

    def load(
        self, source: ModelFolder | ModelObject, options: ModelOptions
    ) -> list[LoadedModel] | ModelObject:
        if isinstance(source, ModelFolder):
            return [_from_folder(source)]
        given, name = source.model, source.origin
        network: Any = given if isinstance(given, nn.Module) else given.model
        heads = [] if network is given else [_head(network)]
        check_config({"architectures": heads, "problem_type": network.config.problem_type}, name)
        if hasattr(network, "timm_model"):
            return ModelObject(_unwrapped_timm(network), name)
        if network is given:
            return object_candidates(given, _labels(given), options, lambda: _with_saved_processor(given))
        if given.image_processor is None:
            raise InputError(f"{name} has no image processor. Give it one as image_processor.")
        return [as_users_code(_with_processor(copied(network), given.image_processor, name))]

    def store(self, module: nn.Module) -> dict[str, bytes]:
        return stored_files(module, _config)

    def restore(self, files: Mapping[str, bytes]) -> PictureNetwork:
        fields, library = json.loads(files[CONFIG]), _library("The bundle's victim")
        check_config(fields, "The bundle's victim")
        # Other settings that start so can name code on the hub.
        fields = {key: value for key, value in fields.items() if "attn_implementation" not in key}
        config = library.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
        network = library.AutoModelForImageClassification.from_config(config, trust_remote_code=False)
        return PictureNetwork.restored(network.float(), files[CONFIG], unpack(files[WEIGHTS], ""))


def check_config(config: Mapping[str, Any], model: object) -> None:
    """Refuse what is no single-label image classifier of transformers' own."""
    heads = [str(each) for each in config.get("architectures") or ()]
    if any(head.endswith(_TEXT_HEADS) for head in heads):
        raise InputError(
            f"{model} is a text classifier, and those are not supported. To audit a classifier of "
            "embeddings, give that alone, with the embeddings as --data."
        )
    if config.get("problem_type") == "multi_label_classification":
        raise InputError(f"{model} gives a picture several labels. {MULTI_LABEL}")
    if "auto_map" in config or any("/" in str(config[key]) for key in config if "_implementation" in key):
        raise InputError(
            f"{model} needs code of its own, which is never run. Load it yourself, and give that."
        )
    if config.get("problem_type") == "regression" or (
        heads and not any(_PICTURE_HEAD in each for each in heads)
    ):
        raise InputError(
            f"{model} is a {(heads or ['regressor'])[0]}, and no image classifier. Give one that is."
        )


def _library(model: object) -> Any:
    require_extra(model, "transformers", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _from_folder(source: ModelFolder) -> LoadedModel:
    folder = source.path
    check_config(config_in(source), folder)
    if not (files := [folder / name for name in PROCESSOR_FILES if (folder / name).is_file()]):
        raise InputError(
            f"{folder} has no {PROCESSOR_FILES[0]}. Save its image processor there with save_pretrained."
        )
    library = _library(folder)
    network, report = library.AutoModelForImageClassification.from_pretrained(
        folder, output_loading_info=True, **_LOCAL
    )
    if missing := sorted(report["missing_keys"]):  # which transformers would fill at random
        raise InputError(f"{folder} lacks weights, such as {missing[0]}. Give a trained image classifier.")
    if any("auto_map" in each.get("image_processor", each) for each in map(read_json, files)):
        raise InputError(f"The image processor of {folder} is code of its own, which is never run.")
    return _with_processor(network, library.AutoImageProcessor.from_pretrained(folder, **_LOCAL), folder)


def _with_processor(network: Any, processor: Any, origin: Path | str) -> LoadedModel:
    vision = getattr(network.config, "vision_config", network.config)
    resize, mean, std = steps_of(processor, getattr(vision, "num_channels", 3), origin)
    module = PictureNetwork(network, _config(network), mean, std, resize.bgr)
    return module.loaded(f"Hugging Face's {type(network).__name__}", resize, _labels(network))


def _with_saved_processor(network: Any) -> LoadedModel | str:
    """The network behind the image processor that lies where it was loaded from, or a note if none does."""
    note = (
        "It comes without an image processor that can be used, so its input is not normalised. Give --mean, "
        "--std and --size as in training, or give a pipeline of the model and its image processor."
    )
    if not (origin := network.name_or_path):
        return note
    try:
        processor = _library(origin).AutoImageProcessor.from_pretrained(origin, **_LOCAL)
        return _with_processor(copied(network), processor, origin)
    except (OSError, ValueError, InputError):
        return note


def _unwrapped_timm(network: Any) -> nn.Module:
    """The timm model inside transformers' wrapper, with the settings and the labels that the wrapper has."""
    inner, config = copy.copy(network.timm_model), network.config
    stated = getattr(config, "pretrained_cfg", None) or inner.pretrained_cfg
    inner.pretrained_cfg = {**stated, "architecture": config.architecture, "label_names": _labels(network)}
    assert isinstance(inner, nn.Module)
    return inner


def _head(network: Any) -> str:
    """The name of the network's class, or of the image classifier from which that inherits."""
    names = [kind.__name__ for kind in type(network).__mro__]
    return next((name for name in reversed(names) if _PICTURE_HEAD in name), names[0])


def _config(network: Any) -> str:
    """What builds the network again, as JSON. Some architectures have several heads for pictures."""
    fields = json.loads(network.config.to_json_string(use_diff=False))
    return json.dumps({**fields, "architectures": [_head(network)]})


def _labels(network: Any) -> list[str] | None:
    known = {int(key): str(label) for key, label in network.config.id2label.items()}
    labels = [known[key] for key in sorted(known)]
    return labels if len(labels) > 1 and labels != [f"LABEL_{k}" for k in range(len(labels))] else None
