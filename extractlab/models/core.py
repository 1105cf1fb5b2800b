"""A model as it was brought, before it is fitted to the user's rows."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from extractlab.models.image import Image
from extractlab.models.options import Outputs


@dataclass(frozen=True)
class Core:
    module: nn.Module  # from a batch, in its own shape and units, to whatever it answers
    kind: str  # such as "an ONNX model"
    dtype: torch.dtype = torch.float32  # of its input
    takes: tuple[int | None, ...] | None = None  # the shape of one input, where it is stated. None: any size
    usual: tuple[int, ...] | None = None  # the shape to assume when there are no rows
    least_rows: int = 0  # in a batch: an exported graph may have a fixed size
    most_rows: int | None = None
    outputs: Outputs | None = None  # None: to be told from its answers
    raw: bool = False  # it is known to take the user's numbers unscaled
    picture: Image | None = None  # how it reads a flat row, where it does that itself
    chain: nn.Sequential | None = None  # a plain MLP that may be the same function. It is tested before use.
    identity: str | None = ""  # a hash of what its state dict leaves out. None: only its answers show that.
    opaque: bool = False  # code of the user's may do what `identity` misses, so its answers count too
    predict: Callable[[Tensor], object] | None = None  # the classes that it names itself, beside its scores
    may_differ: bool = False  # by its design, those need not be the classes that it scores highest
    arch: str | None = None  # the torchvision model or the factory that built it from a state dict
    notes: tuple[str, ...] = ()
    class_names: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Sample:
    """Rows like those that the model will be given."""

    x: Tensor  # (n, d), flat and raw
    name: str
    image: Image | None = None
    shape: tuple[int, ...] = ()  # of a row as it was stored
    select: Callable[[tuple[str, ...]], Tensor] | None = (
        None  # `x`, with just the named columns, in that order
    )


def first_line(error: BaseException) -> str:
    """What another library's error says, short enough to quote."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return textwrap.shorten(line, 200, placeholder=" ...").rstrip(".")
