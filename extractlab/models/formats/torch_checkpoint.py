"""Files that torch.save wrote. Unless trusted, they are read without running anything that they name."""

import pickle
import re
import warnings
import zipfile
from contextlib import nullcontext
from pathlib import Path

import torch

from extractlab.models.files import SAVE_HINT, importing, reading, untrusted
from extractlab.models.formats.interface import (
    ModelFile,
    ModelFormat,
    ModelObject,
    ModelSource,
)
from extractlab.models.formats.scikit_learn import is_estimator
from extractlab.models.formats.state_dict import find_weights
from extractlab.models.options import ModelOptions
from extractlab.models.portable import importable

_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".bin", ".tar")
_OLD_START = b"\x80\x02\x8a\x0al\xfc\x9c"  # of PyTorch's format before it was a zip archive
# What training scripts store beside the weights: a best accuracy, the arguments, a path, a date.
_IGNORED_TYPES = (
    *(f"numpy.{part}.multiarray.{name}" for part in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{name}Path" for module in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "types.SimpleNamespace"),
    *("datetime.datetime", "datetime.date", "datetime.timedelta", "torch.torch_version.TorchVersion"),
)


class TorchCheckpointFormat(ModelFormat):
    """A checkpoint holds a state dict, perhaps among other things. A whole model in one needs trust."""

    name = "torch-checkpoint"

    def recognises(self, source: ModelSource) -> bool:
        return isinstance(source, ModelFile) and (
            source.has_member("data.pkl")
            or source.start.startswith(_OLD_START)
            or source.has_suffix(*_SUFFIXES)
        )

    def load(self, source: ModelFile, options: ModelOptions) -> ModelObject:
        with importable(Path()) if options.trust_pickle else nullcontext():
            saved = _read(source.path, options.trust_pickle)
        whole = callable(saved) or is_estimator(saved)
        return ModelObject(saved if whole else find_weights(saved, source.path, options.weights), source.path)


class _Ignored:
    """Stands in for each of the ignored types, so that none of its own code runs."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


def _read(path: Path, trust_pickle: bool) -> object:
    """Whatever torch.save wrote."""
    with reading(path, "a PyTorch checkpoint"):
        try:
            ignored = torch.serialization.safe_globals([(_Ignored, name) for name in _IGNORED_TYPES])
            with ignored, warnings.catch_warnings(action="ignore"):  # of pickle protocols that it may lack
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not trust_pickle:
                # Outside a zip archive, that name may be where the file was cut off.
                named = re.search(r"GLOBAL (\S+)", str(error)) if zipfile.is_zipfile(path) else None
                what = f"a pickle that names {named[1]}" if named else "damaged, or holds more than tensors"
                raise untrusted(path, what, SAVE_HINT) from error
        with importing(path, "A PyTorch model can also be given as its state dict, with --arch."):
            return torch.load(path, map_location="cpu", weights_only=False)
