"""Any Python function from a batch of rows to scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from extractlab.models.formats.interface import LoadedModel, ModelFormat, ModelObject, ModelSource
from extractlab.models.options import ModelOptions
from extractlab.models.portable import UserCode


class FunctionFormat(ModelFormat):
    """A function. It does not say what it takes, so NumPy and torch are tried, each in both precisions."""

    name = "function"
    conversion = (
        "Give the model that it calls, as a state dict with --arch or as an ONNX file, and its "
        "preprocessing as --scale, --mean and --std."
    )

    def recognises(self, source: ModelSource) -> bool:
        return (
            isinstance(source, ModelObject) and callable(source.model) and not isinstance(source.model, type)
        )

    def load(self, source: ModelObject, options: ModelOptions) -> list[LoadedModel]:
        calls = {"NumPy arrays": _OnArrays(source.model), "torch tensors": source.model}
        return [
            LoadedModel(UserCode(call), f"a function of {library}", dtype)
            for dtype in (torch.float64, torch.float32)
            for library, call in calls.items()
        ]


@dataclass(frozen=True)
class _OnArrays:
    function: Callable[[Any], object]

    def __call__(self, x: Tensor) -> object:
        return self.function(x.cpu().numpy())
