"""Brings pictures that came as arrays to a model's size."""

from dataclasses import replace

import numpy as np
import PIL.Image
import torch

from extractlab.data.dataset import Data, Dataset
from extractlab.data.formats.contents import check_size
from extractlab.errors import InputError
from extractlab.rows.photos import Resize, pixels
from extractlab.rows.pictures import Image, Pictures, image_of


def resized(data: Data, resize: Resize) -> Data:
    """The data with its pictures at that size.

    A model's library also crops a picture that has the size already, and so does this. --size leaves it.
    """
    name, image = data.rows.name, image_of(data.rows.inputs)
    if image is None:
        return data
    if resize.is_models_own and not resize.optional and all(map(_holds_bytes, data.parts)):
        data = data.changed(
            lambda part: replace(part, x=part.x.byte(), inputs=Pictures(image, True, shape=part.inputs.shape))
        )
    wanted = Image(resize.channels or (1 if image.channels < 3 else 3), resize.height, resize.width)
    fits, are_bytes = replace(image, layout="CHW") == wanted, data.rows.x.dtype == torch.uint8
    if (fits and not resize.is_models_own) or (resize.optional and not are_bytes):
        return data
    if not are_bytes and fits:
        note = (
            "The pictures are not bytes, so they were taken to be resized and cropped already. The model "
            "expects values from 0 to 1, and normalises them itself."
        )
        return replace(data, notes=(*data.notes, note))
    if not are_bytes:
        raise InputError(
            f"{name} has {image} pictures that are not bytes, and only bytes are brought to {wanted}. Store "
            f"them as uint8, from 0 to 255, and leave out --scale. Or bring them to {wanted} yourself."
        )
    check_size(sum(map(len, data.parts)) * wanted.size, f"At {wanted}, the pictures of {name}")

    def change(part: Dataset) -> Dataset:
        x = np.empty((len(part), wanted.channels, wanted.height, wanted.width), np.uint8)
        for row, values in enumerate(image.unflatten(part.x).permute(0, 2, 3, 1).squeeze(3).numpy()):
            x[row] = pixels(PIL.Image.fromarray(values), wanted.channels, resize, f"Picture {row} of {name}")
        if fits:  # the rows keep their layout, in which a bundle's clients send them
            return replace(part, x=image.flatten(torch.from_numpy(x)))
        inputs = Pictures(wanted, are_bytes=True, shape=x.shape[1:])
        return replace(part, x=wanted.flatten(torch.from_numpy(x)), inputs=inputs)

    if not fits:
        return data.changed(change, f"The {image} pictures were {resize}.")
    cropped = data.changed(
        change,
        f"The pictures have the model's size, but were scaled and cropped as its library does it. If they "
        f"are cropped already, give --size {wanted.height}x{wanted.width}.",
    )
    return data if torch.equal(cropped.rows.x, data.rows.x) else cropped


def _holds_bytes(part: Dataset) -> bool:
    """Whether its values are whole numbers up to 255, which are not all 0 or 1, in whatever type."""
    return bool(len(part) and 1 < part.x.max() <= 255 and part.x.min() >= 0 and (part.x % 1 == 0).all())
