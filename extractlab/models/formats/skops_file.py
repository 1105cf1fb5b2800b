"""skops files, which hold a scikit-learn model and list the types that reading them would build."""

import warnings
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

from extractlab.errors import InputError
from extractlab.models.files import reading, untrusted
from extractlab.models.formats.interface import ModelFile, ModelFormat, ModelObject, ModelSource
from extractlab.models.options import ModelOptions
from extractlab.models.portable import importable

# Not on skops' list. They hold an MLPClassifier's training state, which prediction never calls.
_INERT_TYPES = {f"sklearn.neural_network._stochastic_optimizers.{name}Optimizer" for name in ("Adam", "SGD")}


class SkopsFormat(ModelFormat):
    """A skops file needs trust only for types that skops does not vouch for.

    An MLflow model lists types to trust, but that list comes with the file, so it is not consulted.
    """

    name = "skops"
    file_type = "skops"

    def recognises(self, source: ModelSource) -> bool:
        return isinstance(source, ModelFile) and source.has_member("schema.json")

    def load(self, source: ModelFile, options: ModelOptions) -> ModelObject:
        path = source.path
        if not find_spec("skops"):
            raise InputError(f"{path} needs skops. Install it with: pip install skops")
        from skops import io

        with reading(path, "a skops file"), warnings.catch_warnings(action="ignore"):
            needed = io.get_untrusted_types(file=path)
            if (unknown := sorted(set(needed) - _INERT_TYPES)) and not options.trust_pickle:
                what = f"a skops file with types that skops does not vouch for ({', '.join(unknown[:3])})"
                raise untrusted(path, what, "Otherwise export it to ONNX.")
            with importable(Path()) if options.trust_pickle else nullcontext():
                return ModelObject(io.load(path, trusted=needed), path)
