"""Pickle and joblib files. They hold a model of another format, and are read only if trusted."""

from pathlib import Path

from extractlab.models.files import SAVE_HINT, importing, reading, untrusted
from extractlab.models.formats.interface import ModelFile, ModelFormat, ModelObject, ModelSource
from extractlab.models.options import ModelOptions
from extractlab.models.portable import importable


class PickleFormat(ModelFormat):
    """A pickle is known by its suffix, since joblib may have compressed it in any of several ways."""

    name = "pickle"
    file_type = "joblib"

    def recognises(self, source: ModelSource) -> bool:
        return isinstance(source, ModelFile) and source.has_suffix(".pkl", ".pickle", ".joblib", ".sav")

    def load(self, source: ModelFile, options: ModelOptions) -> ModelObject:
        path = source.path
        if not options.trust_pickle:
            raise untrusted(
                path, "a pickle", f"Otherwise use skops, a booster's save_model, or for PyTorch: {SAVE_HINT}"
            )
        import joblib

        with importable(Path()), reading(path, "a pickle of the library versions here"), importing(path):
            return ModelObject(joblib.load(path), path)
