"""Splits a Hugging Face image processor's work in two: to RGB bytes of one size, and from those on."""

import json
import math
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from extractlab.errors import InputError
from extractlab.models.files import first_line
from extractlab.rows.photos import Resize

_CLOSE = 0.02  # of a byte's step, to which the two halves must repeat what the processor does
_DIGITS = 6  # of a mean and a deviation
_SIZES = ((24, 32), (32, 24), (301, 517))  # of the pictures that are tried
_DARK_TO_BRIGHT = (0, 100, 200)


def steps_of(processor: Any, channels: int, model: object) -> tuple[Resize, list[float], list[float]]:
    """How `processor` brings a picture to bytes, and the mean and std with which it takes those over 255.

    Processors name the second step in many ways, so it is read from what one does to some pictures.
    """
    rng = np.random.default_rng(0)
    pictures = [
        PIL.Image.fromarray(rng.integers(256, size=(*size, channels), dtype=np.uint8).squeeze())
        for size in _SIZES
    ]
    try:
        if not type(processor).__module__.startswith("transformers."):
            raise ValueError("it is not one of transformers' own")
        wanted = [_prepared(processor, picture) for picture in pictures]
        if len({each.shape for each in wanted}) > 1:
            raise ValueError("the size that it gives depends on the picture")
        resize = _geometry(processor, *wanted[0].shape)
        raw = np.hstack([resize(picture).reshape(channels, -1) for picture in pictures]) / 255
        values = np.hstack([each.reshape(channels, -1) for each in wanted])[:: -1 if resize.bgr else 1]
        slopes, offsets = np.array([np.polyfit(x, y, 1) for x, y in zip(raw, values, strict=True)]).T
        if not (np.abs((values.T - offsets) / slopes - raw.T) * 255 < _CLOSE).all():
            raise ValueError("it does more than bring a picture to one size and normalise it")
    except InputError:
        raise
    except Exception as error:  # each processor fails in a way of its own
        raise InputError(
            f"The image processor of {model} is not supported: {first_line(error)}. Prepare the pictures "
            "yourself, and give them with a function that calls the model."
        ) from error
    digits = _DIGITS + max(0, math.floor(math.log10(np.abs(slopes).max())))
    return resize, (-offsets / slopes).round(digits).tolist(), (1 / slopes).round(digits).tolist()


def _prepared(processor: Any, picture: PIL.Image.Image) -> NDArray[np.float64]:
    """What the model would get for `picture`: (C, H, W)."""
    inputs = processor(picture, return_tensors="pt")
    if list(inputs) != ["pixel_values"] or inputs["pixel_values"].ndim != 4:
        raise ValueError(f"it gives the model {', '.join(inputs)}, and not one picture")
    return np.asarray(inputs["pixel_values"][0].double())


def _geometry(processor: Any, channels: int, height: int, width: int) -> Resize:
    """The part of the processor's work that leaves bytes."""
    settings = {**json.loads(processor.to_json_string()), "image_processor_type": type(processor).__name__}
    if "include_top" in settings:  # EfficientNet's second normalisation
        settings["include_top"] = False
    resize = Resize(height, width, channels=channels, processor=json.dumps(settings))
    if channels != len(_DARK_TO_BRIGHT):
        return resize
    first, _, last = resize(PIL.Image.new("RGB", (width, height), _DARK_TO_BRIGHT)).mean(axis=(1, 2))
    return replace(resize, bgr=bool(first > last))
