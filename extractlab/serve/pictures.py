"""Turns encoded JPEG and PNG pictures into rows."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from extractlab.errors import InputError
from extractlab.rows.photos import Resize, opened, pixels
from extractlab.rows.pictures import Image
from extractlab.serve.errors import RequestError

FORMATS, MEDIA_TYPES = ("JPEG", "PNG"), ("image/jpeg", "image/png")
# A few kilobytes of PNG can hold millions of pixels, so the size of the body does not bound the work.
MOST_PIXELS, MOST_REQUEST_PIXELS = 25_000_000, 100_000_000
MOST_VALUES = 2**24  # in the rows of one request


def is_encoded(item: object) -> bool:
    return isinstance(item, str) or (isinstance(item, dict) and "b64" in item)


def from_base64(item: Any, place: int) -> bytes:
    """The bytes of a string, of a data URL, or of {"b64": ...} as TensorFlow Serving takes them."""
    text: Any = item.get("b64") if isinstance(item, dict) else item
    try:
        return base64.b64decode("".join(text.rpartition("base64,")[2].split()), validate=True)
    except (AttributeError, ValueError):
        raise InputError(f"Picture {place} must be a JPEG or PNG file in base64.") from None


def rows_of_pictures(files: Sequence[bytes], image: Image, resize: Resize | None) -> NDArray[np.float64]:
    """(n, d), with the values from 0 to 255 that the same files give in a folder."""
    x, total = np.empty((len(files), image.size)), 0
    for place, data in enumerate(files):
        name = f"Picture {place}"
        with opened(io.BytesIO(data), name, FORMATS, MOST_PIXELS) as picture:
            if (total := total + picture.width * picture.height) > MOST_REQUEST_PIXELS:
                raise RequestError(413, f"The pictures have over {MOST_REQUEST_PIXELS:,} pixels in all.")
            values = pixels(picture, image.channels, resize, name)
        if values.shape != (image.channels, image.height, image.width):
            raise InputError(
                f"{name} is {values.shape[1]} pixels high and {values.shape[2]} wide, but the model takes "
                f"{image.height} by {image.width}, and its bundle was made without --size."
            )
        x[place] = image.flatten(torch.tensor(values)[None])[0].numpy()
    return x
