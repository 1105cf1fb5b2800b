"""The one way in for a user's model."""

import os
from contextlib import nullcontext
from pathlib import Path

from torch import Tensor

from extractlab.data.dataset import Data, Dataset
from extractlab.data.matching import match_features
from extractlab.errors import InputError
from extractlab.models.loading import load_victim, wrap_victim
from extractlab.models.options import ModelOptions
from extractlab.models.portable import importable
from extractlab.models.preprocessing import ExampleRows
from extractlab.models.victim import Victim
from extractlab.tracking.models import is_mlflow_model, logged_model


def open_model(source: str | Path | object, options: ModelOptions, sample: Dataset | None) -> Victim:
    """The user's model as a victim. `source` is a path, a name, an MLflow URI, or a model in memory.

    `sample` gives the shape of a row, and rows on which to tell what the outputs are.
    """
    rows = None if sample is None else _sample(sample)
    if not isinstance(source, str | os.PathLike):
        return wrap_victim(source, options, rows)
    location = os.path.expanduser(os.fspath(source))  # noqa: PTH111 (a Path would fold a URI's slashes)
    if not is_mlflow_model(location):
        return load_victim(location, options, rows)
    with logged_model(location) as logged:
        try:
            with importable(logged.code) if logged.code and options.trust_pickle else nullcontext():
                return load_victim(logged.file, options, rows, name=location)
        except InputError as error:  # a downloaded file's path would mean nothing to the user
            raise InputError(str(error).replace(str(logged.file), location)) from error


def _sample(rows: Dataset) -> ExampleRows:
    def select(names: tuple[str, ...]) -> Tensor:
        return match_features(Data(rows), names).rows.x

    return ExampleRows(rows.x, rows.name, rows.image, rows.shape, select if rows.feature_names else None)
