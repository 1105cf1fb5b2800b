"""Brings pictures that came as arrays to a model's size."""

from dataclasses import replace

import numpy as np
import PIL.Image
import torch

from extractlab.data.dataset import Data, Dataset
from extractlab.data.formats.contents import check_size
from extractlab.errors import InputError
from extractlab.models.image import Image
from extractlab.models.photos import Resize, pixels


def resized(data: Data, resize: Resize) -> Data:
    """The data with its pictures at that size. Those that have it already are taken to be prepared."""
    name, image = data.rows.name, data.rows.image
    if image is None:
        return data
    channels = resize.channels or (1 if image.channels < 3 else 3)
    wanted = Image(channels, resize.height, resize.width)
    if replace(image, layout="CHW") == wanted:
        return data
    if data.rows.x.dtype != torch.uint8:
        raise InputError(
            f"{name} has {image} pictures of real numbers, and only bytes are brought to {wanted}. "
            "Store them as uint8, from 0 to 255."
        )
    check_size(sum(map(len, data.parts)) * wanted.size, f"At {wanted}, the pictures of {name}")

    def change(part: Dataset) -> Dataset:
        x = np.empty((len(part), wanted.size), np.uint8)
        for row, values in enumerate(image.unflatten(part.x).permute(0, 2, 3, 1).squeeze(3).numpy()):
            x[row] = pixels(PIL.Image.fromarray(values), channels, resize, f"Picture {row} of {name}").ravel()
        return replace(
            part, x=torch.from_numpy(x), image=wanted, shape=(channels, wanted.height, wanted.width)
        )

    return data.changed(change, f"The {image} pictures were {resize}.")
