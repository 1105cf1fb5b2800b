"""Rows that are pictures: their shape, their normalisation and their augmentation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from extractlab.errors import InputError
from extractlab.rows.interface import Rows
from extractlab.rows.numbers import Numbers, blended, picked
from extractlab.rows.photos import Resize

MOST_SHIFT = 0.08  # of a varied picture's side


@dataclass(frozen=True)
class Image:
    """How a flat row is read: channel by channel ("CHW"), or pixel by pixel ("HWC")."""

    channels: int
    height: int
    width: int
    layout: Literal["CHW", "HWC"] = "CHW"

    def __post_init__(self) -> None:
        if min(self.channels, self.height, self.width) < 1:
            raise InputError(f"An image cannot be {self}. Give channels, height and width of 1 or more.")
        if self.layout not in ("CHW", "HWC"):
            raise InputError(f"There is no image layout {self.layout!r}. Use CHW or HWC.")

    def __str__(self) -> str:
        return f"{self.channels}×{self.height}×{self.width}"

    @property
    def size(self) -> int:
        """The number of values in a row."""
        return self.channels * self.height * self.width

    def unflatten(self, x: Tensor) -> Tensor:
        """Rows as pictures: (n, size) -> (n, channels, height, width)."""
        if self.layout == "CHW":
            return x.reshape(len(x), self.channels, self.height, self.width)
        return x.reshape(len(x), self.height, self.width, self.channels).permute(0, 3, 1, 2)

    def flatten(self, images: Tensor) -> Tensor:
        """Pictures as rows: (n, channels, height, width) -> (n, size)."""
        return (images if self.layout == "CHW" else images.permute(0, 2, 3, 1)).flatten(1)


@dataclass(frozen=True)
class Pictures(Numbers):
    """Pictures of one size."""

    image: Image
    are_bytes: bool = False  # from 0 to 255, as a file holds them
    resize: Resize | None = None  # how a picture of another size becomes a row

    @property
    def can_be_files(self) -> bool:
        """Whether a row can come from a PNG or JPEG file, and be sent as one."""
        return self.are_bytes and self.image.channels in (1, 3)

    def vary(self, x: Tensor, count: int, source: torch.Generator) -> Iterator[Tensor]:
        """Blends of two pictures, each of which is moved a little."""
        shift = round(MOST_SHIFT * min(self.image.height, self.image.width))
        while True:
            first, second = (
                augment(picked(x, count, source), self.image, shift, False, source) for _ in range(2)
            )
            yield self.nearest(blended(first, second, source), x)


def image_of(inputs: Rows) -> Image | None:
    """How a row is read as a picture, if it is one."""
    return inputs.image if isinstance(inputs, Pictures) else None


class Pixels(nn.Module):
    """Turns flat raw rows of any type into normalised images of `dtype`: (n, d) -> (n, C, H, W).

    `mean` and `std`, (C,), are in the units of the raw rows: 0 to 255 for uint8 pictures.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, image: Image, mean: Tensor, std: Tensor, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.image = image
        self.register_buffer("mean", mean.to(dtype))
        self.register_buffer("std", std.to(dtype))

    @classmethod
    def like(cls, x: Tensor, image: Image, dtype: torch.dtype) -> "Pixels":
        """Normalises each channel by its mean and deviation in the rows `x`, (n, d)."""
        std, mean = torch.std_mean(image.unflatten(x).double(), dim=(0, 2, 3), correction=0)
        return cls(image, mean, torch.where(std > 0, std, 1.0), dtype)

    def forward(self, x: Tensor) -> Tensor:
        # Channels lie last in memory, where convolution and pooling are fastest.
        pixels = self.image.unflatten(x).permute(0, 2, 3, 1).to(self.mean.dtype)
        normalised = ((pixels - self.mean) / self.std).flatten(1)
        return normalised.reshape(pixels.shape).permute(0, 3, 1, 2)


def augment(x: Tensor, image: Image, padding: int, flip: bool, source: torch.Generator) -> Tensor:
    """Each row of `x`, (n, d), cropped at random after `padding` pixels of zeros, and mirrored half the time.

    torchvision's transforms draw once for a whole batch, so they would need a call for every row.
    """
    count = len(x)
    top, left = torch.randint(2 * padding + 1, (2, count, 1), generator=source)
    rows, columns = top + torch.arange(image.height), left + torch.arange(image.width)
    if flip:
        columns = torch.where(torch.rand(count, 1, generator=source) < 0.5, columns.flip(1), columns)
    padded = pad(image.unflatten(x), [padding] * 4)
    # A blocking copy would wait for a GPU to finish the previous step.
    rows, columns = (each.to(x.device, non_blocking=x.is_cuda) for each in (rows, columns))
    strips = padded.take_along_dim(rows[:, None, :, None], dim=2)
    return image.flatten(strips.take_along_dim(columns[:, None, None, :], dim=3))
