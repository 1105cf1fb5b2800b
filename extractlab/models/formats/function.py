"""Any Python function from a batch of rows to scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extractlab.models.formats.interface import LoadedModel, ModelFormat, ModelObject, ModelSource, TableInput
from extractlab.models.options import ModelOptions
from extractlab.models.portable import UserCode


class FunctionFormat(ModelFormat):
    """A function. It does not say what it takes, so NumPy, torch and then pandas are tried."""

    name = "function"
    conversion = (
        "Give the model that it calls, as its own file or as a state dict with --arch, and its "
        "preprocessing as --scale, --mean and --std."
    )

    def recognises(self, source: ModelSource) -> bool:
        return (
            isinstance(source, ModelObject) and callable(source.model) and not isinstance(source.model, type)
        )

    def load(self, source: ModelObject, options: ModelOptions) -> list[LoadedModel]:
        calls = {"NumPy arrays": _OnArrays(source.model), "torch tensors": source.model}
        on_numbers = [
            LoadedModel(UserCode(call), f"a function of {library}", dtype)
            for dtype in (torch.float64, torch.float32)
            for library, call in calls.items()
        ]
        return on_numbers + [
            LoadedModel(
                UserCode(call), "a function of DataFrames", torch.float64, table=TableInput(always=True)
            )
            for call in (_OnText(source.model), source.model)
        ]


def as_text(frame: Any) -> Any:
    """The frame with its categories as plain values, as pandas reads them from a file."""
    plain = frame.copy()
    for name in frame.columns[frame.dtypes == "category"]:
        plain[name] = np.asarray(frame[name])
    return plain


@dataclass(frozen=True)
class _OnText:
    function: Callable[[Any], object]

    def __call__(self, frame: Any) -> object:
        return self.function(as_text(frame))


@dataclass(frozen=True)
class _OnArrays:
    function: Callable[[Any], object]

    def __call__(self, x: Tensor) -> object:
        return self.function(x.cpu().numpy())
