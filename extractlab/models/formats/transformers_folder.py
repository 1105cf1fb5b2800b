"""An image classifier's folder as Hugging Face's transformers saves it. That is an extra."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
from torch import nn

from extractlab.errors import InputError
from extractlab.models.files import MULTI_LABEL, require_extra
from extractlab.models.formats.interface import LoadedModel, ModelFolder, ModelFormat, ModelSource
from extractlab.models.formats.picture_networks import CONFIG, WEIGHTS, PictureNetwork, config_in, read_json
from extractlab.models.options import ModelOptions
from extractlab.models.photos import Resize, image_processor
from extractlab.models.storage.records import unpack

PROCESSOR = "preprocessor_config.json"
_TEXT_HEADS = ("ForSequenceClassification", "ForTokenClassification")
_AFFINE = 1e-4  # how closely a mean and a deviation must repeat what the processor does


class TransformersFormat(ModelFormat):
    """Only transformers' own architectures and processors are built. Code in the folder is never run."""

    name = "transformers"
    conversion = "Save it and its image processor with save_pretrained(folder), and give that folder."

    def recognises(self, source: ModelSource) -> bool:
        config = config_in(source)
        return "model_type" in config and "architecture" not in config

    def load(self, source: ModelFolder, options: ModelOptions) -> list[LoadedModel]:
        folder = source.path
        check_config(config_in(source), folder)
        if not (folder / PROCESSOR).is_file():
            raise InputError(
                f"{folder} has no {PROCESSOR}. Save its image processor there with save_pretrained."
            )
        library, local = _library(folder), {"local_files_only": True, "trust_remote_code": False}
        network, report = library.AutoModelForImageClassification.from_pretrained(
            folder, output_loading_info=True, **local
        )
        if missing := sorted(report["missing_keys"]):  # which transformers would fill at random
            raise InputError(
                f"{folder} lacks weights, such as {missing[0]}. Give a trained image classifier."
            )
        stated = read_json(folder / PROCESSOR)
        if "auto_map" in stated:
            raise InputError(f"The image processor of {folder} is code of its own, which is never run.")
        processor = library.AutoImageProcessor.from_pretrained(folder, **local)
        resize, mean, std = _steps(processor, getattr(network.config, "num_channels", 3), folder)
        labels = [str(network.config.id2label[k]) for k in range(network.config.num_labels)]
        named = len(labels) > 1 and labels != [f"LABEL_{k}" for k in range(len(labels))]
        module = PictureNetwork(network, network.config.to_json_string(use_diff=False), mean, std)
        return [module.loaded(f"Hugging Face's {type(network).__name__}", resize, labels if named else None)]

    def store(self, module: nn.Module) -> dict[str, bytes]:
        assert isinstance(module, PictureNetwork)
        return module.files()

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
        heads and not any("ImageClassif" in each for each in heads)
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


def _steps(processor: Any, channels: int, model: object) -> tuple[Resize, list[float], list[float]]:
    """The processor's work in two steps: to bytes of one size, and from those over 255 by a mean and a std.

    Processors name the second in many ways, so it is read from what one does to a picture.
    """
    settings = json.dumps(
        {**json.loads(processor.to_json_string()), "image_processor_type": type(processor).__name__}
    )
    noise = np.random.default_rng(0).integers(256, size=(2, 24, 32, channels), dtype=np.uint8).squeeze()
    wide, tall = PIL.Image.fromarray(noise[0]), PIL.Image.fromarray(noise[1].swapaxes(0, 1))
    full, other = (
        image_processor(settings)(each, return_tensors="pt")["pixel_values"][0] for each in (wide, tall)
    )
    resize = Resize(full.shape[1], full.shape[2], channels=channels, processor=settings)
    raw, wanted = resize(wide).reshape(channels, -1) / 255, full.flatten(1).double().numpy()
    slopes, offsets = np.array([np.polyfit(x, y, 1) for x, y in zip(raw, wanted, strict=True)]).T
    if full.shape != other.shape or np.abs(raw.T * slopes + offsets - wanted.T).max() > _AFFINE:
        raise InputError(
            f"The image processor of {model} does more than bring a picture to one size and normalise it. "
            "Prepare the pictures yourself, and give them with a function that calls the model."
        )
    return resize, (-offsets / slopes).round(6).tolist(), (1 / slopes).round(6).tolist()
