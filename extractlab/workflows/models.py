"""The one way in for a user's model."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from extractlab.data.dataset import Data, Dataset
from extractlab.data.table_matching import cell_error, match_table
from extractlab.errors import InputError
from extractlab.models.formats.scikit_learn import ScikitLearnFormat
from extractlab.models.loading import ReadModel, read_object, read_path
from extractlab.models.options import ModelOptions
from extractlab.models.portable import importable
from extractlab.models.preprocessing import ExampleRows
from extractlab.models.probing import CellsRefused
from extractlab.models.victim import Victim
from extractlab.tracking.models import is_mlflow_model, logged_model


def open_model(source: str | Path | object, options: ModelOptions, sample: Dataset | None) -> Victim:
    """The user's model as a victim. `source` is a path, a name, an MLflow URI, or a model in memory.

    `sample` gives the shape of a row, and rows on which to tell what the outputs are.
    """
    model = read_model(source, options)
    return model.fit(options, None) if sample is None else fit_model(model, options, Data(sample))[0]


def read_model(source: str | Path | object, options: ModelOptions) -> ReadModel:
    if not isinstance(source, str | os.PathLike):
        return read_object(source, options)
    location = os.path.expanduser(os.fspath(source))  # noqa: PTH111 (a Path would fold a URI's slashes)
    if not is_mlflow_model(location):
        return read_path(location, options)
    with logged_model(location) as logged:
        try:
            with importable(logged.code) if logged.code and options.trust_pickle else nullcontext():
                return read_path(logged.file, options, name=location)
        except InputError as error:  # a downloaded file's path would mean nothing to the user
            raise InputError(str(error).replace(str(logged.file), location)) from error


def fit_model(
    model: ReadModel, options: ModelOptions, data: Data, as_numbers: bool = False
) -> tuple[Victim, Data]:
    """The victim, and the data in its columns and categories.

    With `as_numbers`, a table of numbers stays one, even if a pipeline takes some of them for categories.
    """
    takes = next((each.table for each in model.candidates if each.table), None)
    as_numbers = as_numbers or bool(options.mean or options.std or options.scale not in (None, 1))
    if takes and as_numbers and model.format == ScikitLearnFormat.name and data.rows.schema is None:
        takes = replace(takes, categories={})
    data = match_table(data, model.candidates[0].feature_names, takes)
    rows = data.rows
    # The test rows may have gaps or categories of their own, which the model must take too.
    x = rows.x if rows.schema is None else torch.cat([part.x for part in data.parts])
    try:
        sample = ExampleRows(x, rows.name, rows.image, rows.shape, rows.table.schema if rows.table else None)
        return model.fit(options, sample), data
    except CellsRefused as error:
        raise cell_error(data, error.gaps, error.texts, error.categories) from error
