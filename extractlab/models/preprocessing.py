"""From flat raw rows to what a model takes: scale, mean, deviation and layout."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.formats.interface import (
    LoadedModel,
)
from extractlab.models.options import ModelOptions
from extractlab.rows.interface import Rows
from extractlab.rows.numbers import NUMBERS
from extractlab.rows.pictures import Image, image_of

BYTE_RANGE = 255.0
# Deviations of pictures in [0, 1] are about 0.25, and of those in [0, 255] about 60.
_LARGEST_UNIT_STATISTIC = 2.0


@dataclass(frozen=True)
class ExampleRows:
    """Rows like those that the model will be given."""

    x: Tensor  # (n, d), flat and raw
    name: str
    inputs: Rows = NUMBERS

    @property
    def image(self) -> Image | None:
        return image_of(self.inputs)


@dataclass(frozen=True)
class InputForm:
    """One way to hand a row to a model."""

    shape: tuple[int, ...]
    stored: Image | None = None  # how the row is read as a picture
    layout: str | None = None  # the order in which the model gets that picture: "CHW" or "HWC"

    def order(self) -> Tensor | None:
        """For each value that the model gets, its place in the row. None if they are in order."""
        if self.stored is None or self.stored.channels == 1 or self.layout == self.stored.layout:
            return None
        places = self.stored.unflatten(torch.arange(self.stored.size)[None])
        return replace(self.stored, layout="CHW" if self.layout == "CHW" else "HWC").flatten(places)[0]

    def __str__(self) -> str:
        return "×".join(map(str, self.shape))


def input_forms(loaded: LoadedModel, sample: ExampleRows, options: ModelOptions) -> list[InputForm]:
    """The ways to hand a row to the model that fit what is known of it, the likeliest first."""
    size, image = sample.x.shape[1], sample.image
    if loaded.picture is not None:
        stored = image or loaded.picture
        fits = replace(stored, layout=loaded.picture.layout) == loaded.picture and size == stored.size
        return [InputForm((size,), stored, loaded.picture.layout)] if fits else []
    own = image.layout if image else None
    found = [InputForm(sample.inputs.shape or (size,), image, own), InputForm((size,), image, own)]
    pictures = [image] if image else _squares(size)
    shaped = [form for picture in pictures for form in _picture_forms(picture)]
    if options.layout == "flat":
        found = found[1:]
    elif options.layout:
        # A model that takes flat rows still reads their values in one order or the other.
        found = [form for form in shaped if f"N{form.layout}" == options.layout]
        found += [replace(form, shape=(size,)) for form in found]
    else:
        found[1:1] = shaped if image else []
        found += [] if image else shaped
        if (
            loaded.takes
            and None not in loaded.takes
            and not image
            and math.prod(_known(loaded.takes)) == size
        ):
            found.append(InputForm(_known(loaded.takes)))
    fitting = [form for form in dict.fromkeys(found) if _matches(form.shape, loaded.takes)]
    return fitting or list(
        dict.fromkeys(filter(None, (_with_unit_axes(form, loaded.takes) for form in found)))
    )


def _with_unit_axes(form: InputForm, takes: tuple[int | None, ...] | None) -> InputForm | None:
    """The form with the model's axes of length one, such as (1, 1, 30) for (30,), if it then fits."""
    own = [size for size in form.shape if size != 1]
    if not takes or not _matches(tuple(own), tuple(size for size in takes if size != 1)):
        return None
    return replace(form, shape=tuple(1 if size == 1 else own.pop(0) for size in takes))


def _known(shape: tuple[int | None, ...]) -> tuple[int, ...]:
    return tuple(filter(None, shape))


def _squares(size: int) -> list[Image]:
    sides = {channels: math.isqrt(size // channels) for channels in (1, 3)}
    return [Image(c, side, side) for c, side in sides.items() if side > 1 and c * side**2 == size]


def _picture_forms(image: Image) -> list[InputForm]:
    c, h, w = image.channels, image.height, image.width
    grey = [InputForm((h, w), image, "CHW")] if c == 1 else []
    return [InputForm((c, h, w), image, "CHW"), InputForm((h, w, c), image, "HWC"), *grey]


def _matches(shape: tuple[int, ...], takes: tuple[int | None, ...] | None) -> bool:
    if takes is None:
        return True
    return len(shape) == len(takes) and all(b in (a, None) for a, b in zip(shape, takes, strict=True))


def scale_for(loaded: LoadedModel, sample: ExampleRows, options: ModelOptions) -> float:
    """What raw values are divided by: --scale, or else 255 for bytes that the model does not take as such."""
    if options.scale is not None:
        return options.scale
    in_bytes = any(value > _LARGEST_UNIT_STATISTIC for value in (*(options.mean or ()), *(options.std or ())))
    return BYTE_RANGE if sample.x.dtype == torch.uint8 and not loaded.raw and not in_bytes else 1.0


class Preprocess(nn.Module):
    """Prepares rows as (x / scale - mean) / std in float64, in the model's layout: (n, d) -> (n, *shape)."""

    mean: Tensor
    std: Tensor
    order: Tensor | None

    def __init__(self, form: InputForm, scale: float, options: ModelOptions) -> None:
        super().__init__()
        self.form, self.scale = form, scale
        self.register_buffer("mean", _per_value(options.mean or (0.0,), "--mean", form))
        self.register_buffer("std", _per_value(options.std or (1.0,), "--std", form))
        self.register_buffer("order", form.order())
        self.rescales = bool(scale != 1 or self.mean.any() or (self.std != 1).any())

    @property
    def changes_rows(self) -> bool:
        """Whether the model gets anything but the flat raw rows."""
        return self.rescales or self.order is not None or len(self.form.shape) > 1

    def extra_repr(self) -> str:
        return f"{self.form}, scale={float(self.scale)}"

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.mean)
        if self.rescales:
            x = (x / self.scale - self.mean) / self.std
        if self.order is not None:
            x = x[:, self.order]
        return x.reshape(len(x), *self.form.shape)

    def folded(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The float64 layer that does to raw rows what `weight`, (m, d), and `bias` do to prepared ones."""
        weight = (weight if self.order is None else weight[:, self.order.argsort()]).double()
        return weight / (self.scale * self.std), bias.double() - weight @ (self.mean / self.std)


def _per_value(values: tuple[float, ...], option: str, form: InputForm) -> Tensor:
    """The numbers of --mean or --std, one for each value of a raw row: (d,)."""
    size, image = math.prod(form.shape), form.stored
    given = torch.tensor(values, dtype=torch.float64)
    if len(given) in (1, size):
        return given.expand(size).clone()
    if image is not None and len(given) == image.channels:
        return image.flatten(given[None, :, None, None].expand(1, -1, image.height, image.width))[0].clone()
    each = f"{image.channels} channels" if image else f"{size:,} features"
    raise InputError(f"{option} has {len(given)} numbers. Give one, or one for each of the {each}.")


def preprocessing_notes(preprocess: Preprocess, sample: ExampleRows, options: ModelOptions) -> list[str]:
    """What happens to a row on its way to the model."""
    form, notes = preprocess.form, []
    steps = [f"divided by {preprocess.scale:g}"] if preprocess.scale != 1 else []
    given = {"mean": options.mean, "std": options.std}
    if statistics := [f"{name} {_listed(values)}" for name, values in given.items() if values]:
        steps.append(f"normalised with {' and '.join(statistics)}")
    if steps:
        notes.append(f"Raw values are {', then '.join(steps)}.")
    if form.stored is None:
        return notes
    order = "channel by channel (NCHW)" if form.layout == "CHW" else "pixel by pixel (NHWC)"
    if sample.image is None:
        notes.append(f"Each flat row is read as a {form.stored} picture, channel by channel.")
    elif len(form.shape) > 1:
        notes.append(f"The model gets each picture as {form}.")
    elif form.stored.channels > 1:
        notes.append(f"The model gets each picture as a flat row, {order}.")
    return notes


def _listed(values: tuple[float, ...]) -> str:
    return ", ".join(f"{value:g}" for value in values[:4]) + (", ..." if len(values) > 4 else "")
