"""TorchScript modules, and what they share with the other format that keeps PyTorch's graph."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor, nn

from extractlab.models.files import reading, untrusted
from extractlab.models.fingerprint import fingerprint
from extractlab.models.formats.interface import (
    LoadedModel,
    ModelFile,
    ModelObject,
    ModelSource,
    Unstorable,
)
from extractlab.models.formats.torch_module import NetworkFormat, from_module
from extractlab.models.options import ModelOptions
from extractlab.models.portable import Reopened


@contextmanager
def quiet_loader() -> Iterator[None]:
    """Silence PyTorch's graph loaders, which log a traceback before they raise and warn of deprecation."""
    logger = logging.getLogger("torch.export")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


class GraphFormat(NetworkFormat):
    """The base of PyTorch's formats with a graph. Reading one can run code, so a bundle cannot hold it."""

    def read(
        self, source: ModelFile, options: ModelOptions, load: Callable[[bytes], LoadedModel]
    ) -> LoadedModel:
        """`load` of the file's bytes, if the user trusts the file."""
        what = f"a {self.file_type} file"
        if not options.trust_pickle:
            raise untrusted(
                source.path, what, "Otherwise give its state dict with --arch, or export it to ONNX."
            )
        with reading(source.path, f"{what} that this PyTorch reads"):
            return load(source.path.read_bytes())

    def store(self, module: nn.Module) -> NoReturn:
        raise Unstorable("reading its file can run code")


class TorchScriptFormat(GraphFormat):
    """A scripted or traced module, in memory or as torch.jit.save wrote it."""

    name = "torchscript"
    file_type = "TorchScript"

    def recognises(self, source: ModelSource) -> bool:
        if isinstance(source, ModelObject):
            return isinstance(source.model, torch.jit.ScriptModule)
        return isinstance(source, ModelFile) and source.has_member("constants.pkl")

    def load(self, source: ModelFile | ModelObject, options: ModelOptions) -> list[LoadedModel]:
        if isinstance(source, ModelFile):
            return [self.read(source, options, _from_bytes)]
        return [_from_bytes(_to_bytes(source.model))]


@quiet_loader()
def _to_bytes(module: torch.jit.ScriptModule) -> bytes:
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    return buffer.getvalue()


def _from_bytes(stored: bytes) -> LoadedModel:
    """The module in a TorchScript file's bytes. Reading them can run code."""
    module = _load_script(stored)
    loaded = from_module(module, "a TorchScript module")
    identity = fingerprint(module.state_dict(), [getattr(part, "code", None) for part in module.modules()])
    return replace(loaded, module=Reopened(stored, _open_script), identity=identity)


@quiet_loader()
def _load_script(stored: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(stored), map_location="cpu")


def _open_script(stored: bytes) -> Callable[[Tensor], object]:
    module = _load_script(stored)
    from_module(module)
    return module
