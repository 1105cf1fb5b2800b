"""Opens a picture file that anyone may have written, and brings it to a model's size."""

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ExifTags
from PIL.Image import Transpose

from extractlab.errors import InputError

MAX_PIXELS = 64_000_000  # in one picture
LARGEST_SIDE = 4096  # that a picture is brought to
MOST_ASPECT = 50  # a thinner picture would grow huge when its shorter side is enlarged
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")  # Pillow hands some others to programs
_SIZE = re.compile(r"(?:(\d+):)?(\d+)(?:[x×,](\d+))?")
_UPRIGHT = {  # by EXIF orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Resize:
    """How a picture of any size becomes one of `height` by `width`: it is scaled, and its middle cut out."""

    height: int
    width: int
    scaled: tuple[int, ...] = ()  # first, to this shorter side, or to this height and width. (): to the end's
    interpolation: str = "bilinear"
    channels: int = 0  # 1 or 3. 0: grey if all pictures are
    processor: str = ""  # the settings, as JSON, of a Hugging Face image processor that does it all instead
    bgr: bool = False  # that processor puts blue first, which is undone, so that rows are always RGB
    transform: str = (
        ""  # the settings, as JSON, of timm's transform for evaluation, which does it all instead
    )
    optional: bool = False  # the model also takes arrays that are not bytes, as they are

    def __post_init__(self) -> None:
        if not all(0 < side <= LARGEST_SIDE for side in (self.height, self.width, *self.scaled)):
            raise InputError(f"The sides of --size must be from 1 to {LARGEST_SIDE:,} pixels.")

    @classmethod
    def parse(cls, size: object) -> "Resize":
        """From --size: 224, 240x320 (height first), or 256:224 for torchvision's Resize and CenterCrop."""
        text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
        if not (match := _SIZE.fullmatch(text.lower().replace(" ", ""))):
            raise InputError(
                f"--size cannot be {text!r}. Give 224, or height and width as in 240x320, or 256:224 to "
                "scale the shorter side to 256 and cut out the middle."
            )
        height, width = int(match[2]), int(match[3] or match[2])
        if match[1] and int(match[1]) < max(height, width):
            raise InputError(f"--size {text} cuts out more than it has. Give the larger number first.")
        return cls(height, width, (int(match[1]),) if match[1] else ())

    @property
    def is_models_own(self) -> bool:
        """Whether the model's library does the work, and not --size."""
        return bool(self.processor or self.transform)

    def __str__(self) -> str:
        size = f"{self.height}×{self.width}"
        if self.is_models_own:
            return f"brought to {size} by the model's {'image processor' if self.processor else 'transform'}"
        if self.scaled in ((), (self.height, self.width)):
            return f"stretched to {size} ({self.interpolation})"
        first = "×".join(map(str, self.scaled)) + " on the shorter side" * (len(self.scaled) == 1)
        return f"scaled to {first} ({self.interpolation}), and cut to {size}"

    def __call__(self, picture: PIL.Image.Image) -> NDArray[np.uint8]:
        """A grey or RGB picture as (C, H, W) bytes."""
        if self.processor:
            raw = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
            values = image_processor(self.processor)(picture, **raw)["pixel_values"][0]
            return np.asarray((values.flip(0) if self.bgr else values).float().round().clamp(0, 255).byte())
        if self.transform:
            return np.asarray(_timm_transform(self.transform)(picture))
        from torchvision.transforms import InterpolationMode, functional

        size = list(self.scaled or (self.height, self.width))
        picture = functional.resize(picture, size, InterpolationMode(self.interpolation))
        return as_bytes(functional.center_crop(picture, [self.height, self.width]))


@lru_cache(maxsize=8)
def image_processor(settings: str) -> Any:
    """The image processor of transformers' own that these settings name."""
    import transformers

    fields = json.loads(settings)
    kind = getattr(transformers, fields["image_processor_type"])
    if not issubclass(kind, transformers.ImageProcessingMixin):
        raise ValueError(f"{kind.__name__} is no image processor")
    return kind.from_dict(fields)


@lru_cache(maxsize=8)
def _timm_transform(settings: str) -> Any:
    """timm's transform for evaluation, up to where it leaves bytes."""
    from timm.data.transforms_factory import transforms_imagenet_eval

    return transforms_imagenet_eval(**json.loads(settings), normalize=False)


def as_bytes(picture: PIL.Image.Image) -> NDArray[np.uint8]:
    """(C, H, W)."""
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)


def pixels(picture: PIL.Image.Image, channels: int, resize: Resize | None, name: object) -> NDArray[np.uint8]:
    """An opened picture, upright and with 1 or 3 `channels`, as (C, H, W) bytes."""
    if resize and max(picture.size) > MOST_ASPECT * min(picture.size):
        raise InputError(f"{name} is over {MOST_ASPECT} times as long as it is wide. Crop or remove it.")
    with _decoding():
        upright = picture.convert("L" if channels == 1 else "RGB")
    # Pillow's exif_transpose also writes the EXIF data back, and fails on any damaged field.
    if (turn := _UPRIGHT.get(orientation(picture))) is not None:
        upright = upright.transpose(turn)
    return resize(upright) if resize else as_bytes(upright)


def orientation(picture: PIL.Image.Image) -> int:
    """The EXIF orientation in what has been read of a picture. It is 1, upright, if absent or damaged."""
    with suppress(OSError), _decoding():
        # PNG's own getexif decodes the whole picture.
        found = PIL.Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
        if found in _UPRIGHT:
            return int(found)
    return 1


@contextmanager
def opened(
    file: IO[bytes], name: object, formats: Sequence[str] = FORMATS, most: int = MAX_PIXELS
) -> Iterator[PIL.Image.Image]:
    """The picture in `file`, of which only the header is read yet. Damage found in the block is named too."""
    too_large = f"{name} has more than {most:,} pixels. Resize it to what the model takes."
    try:
        # Pillow warns of sizes that are refused here anyway, and of transparency that RGB drops.
        with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
            with _decoding():
                picture = stack.enter_context(PIL.Image.open(file, formats=list(formats)))
            if picture.width * picture.height > most:
                raise InputError(too_large)
            if picture.mode.startswith(("I", "F")):
                raise InputError(
                    f"{name} has more than 8 bits a channel. Save it with 8 bits, scaled as the model's "
                    "training pictures were: for example, divide 16-bit values by 257."
                )
            yield picture
    except (InputError, PermissionError):
        raise
    except PIL.Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except (OSError, ValueError) as error:
        kind = "picture" if formats is FORMATS else f"{' or '.join(formats)} picture"
        raise InputError(f"{name} is damaged or not a {kind}. Replace or remove it.") from error


@contextmanager
def _decoding() -> Iterator[None]:
    """Turn whatever Pillow's parsers raise for a damaged file into an OSError."""
    try:
        yield
    except (OSError, MemoryError, PIL.Image.DecompressionBombError):
        raise
    except Exception as error:
        raise OSError(error) from error
