"""Fits the user's rows to what an endpoint takes: its columns, and the size, layout and scale of pictures."""

from dataclasses import replace

import torch

from extractlab.data.dataset import Data, Dataset
from extractlab.data.resizing import resized
from extractlab.data.table_matching import cell_error, match_table
from extractlab.errors import InputError
from extractlab.models.formats.interface import TableInput
from extractlab.models.options import ModelOptions
from extractlab.models.photos import Resize
from extractlab.models.preprocessing import InputForm, Preprocess
from extractlab.models.schema import Column, Schema
from extractlab.targets.endpoint.protocols.interface import (
    PixelOrder,
    RemoteModel,
    RowForm,
    RowLayout,
    picture_shape,
)
from extractlab.targets.endpoint.protocols.stated_inputs import stated_picture
from extractlab.tensor_coding import BYTES


def row_layout(rows: Dataset) -> RowLayout:
    columns = rows.table.schema if rows.table and (rows.feature_names or rows.schema) else None
    if columns is None and rows.feature_names:
        columns = Schema(tuple(map(Column, rows.feature_names)))
    is_picture = rows.image is not None and rows.image.channels in (1, 3) and rows.x.dtype == torch.uint8
    return RowLayout(
        rows.shape or (rows.x.shape[1],), columns, rows.image if is_picture else None, rows.image
    )


def fitted_to(
    model: RemoteModel, data: Data | None, options: ModelOptions
) -> tuple[RemoteModel, Data | None]:
    """The model with all that is needed to write the data's rows, and the data in the model's terms."""
    if data is not None:
        model, data = _with_columns(model, data)
        model, data = _with_pictures(model, data, options)
        _check_shape(model, data.rows)
    return _prepared(model, options), data


def _with_columns(model: RemoteModel, data: Data) -> tuple[RemoteModel, Data]:
    """The data in the model's columns, and the model with any further categories of the data's."""
    spec = model.input
    if (schema := spec.schema) and model.is_described:
        lists = {k: each.categories for k, each in enumerate(schema.columns) if each.is_category}
        data = match_table(data, schema.names, TableInput(lists, always=True))
    else:
        data = match_table(data, model.feature_names, None)
    schema = data.rows.schema
    if schema and (spec.is_stated or not spec.columns):
        _check_types(model, data, schema)
    if spec.columns:
        spec = replace(spec, columns=row_layout(data.rows).columns, shape=(data.rows.x.shape[1],))
    elif schema:
        spec = replace(spec, columns=schema)
    if schema and schema.has_categories and not model.protocol.has_text_tensors:
        model = replace(model, forms=(RowForm.COLUMNS,))
    return replace(model, input=spec), data


def _check_types(model: RemoteModel, data: Data, schema: Schema) -> None:
    """Refuse text for a tensor of numbers, and missing values for one that has no NaN."""
    spec, texts, gaps = model.input, [], []
    for k, column in enumerate(schema.columns):
        datatype = spec.tensors[column.name][0] if column.name in spec.tensors else spec.datatype
        if datatype != BYTES:
            texts += [k] * (column.is_text if spec.tensors else column.is_category)
            gaps += [k] * (column.gaps and (model.is_described or not datatype.startswith("FP")))
    if texts or gaps:
        takes = "these as numbers of a fixed type" if spec.tensors else "one tensor of numbers"
        fix = f"{model.name} takes {takes}. Fill in and encode these as its clients do."
        raise cell_error(data, gaps, texts, (), fix)


def _with_pictures(model: RemoteModel, data: Data, options: ModelOptions) -> tuple[RemoteModel, Data]:
    """The data's pictures at the size that the model states, and the model with its layout."""
    spec, own = model.input, data.rows.image
    if own is None or spec.tensors:
        return model, data
    stated = stated_picture(spec.shape, own) if spec.is_stated else None
    if stated and stated.size != own.size and row_layout(data.rows).picture and options.size is None:
        data = resized(data, Resize(stated.height, stated.width, channels=stated.channels))
    rows = row_layout(data.rows)
    spec = replace(spec, image=rows.image, picture=rows.picture)
    if stated and str(stated) == str(rows.image):
        spec = replace(spec, layout=stated.layout)
    return replace(model, input=spec), data


def _check_shape(model: RemoteModel, rows: Dataset) -> None:
    if rows.x.shape[1] != model.input_dim:
        raise InputError(
            f"{model.name} takes {model.input_dim} features, but each row of {rows.name} has "
            f"{rows.x.shape[1]}. Check that the endpoint and the data belong together."
        )
    own, taken = ([size for size in shape if size > 1] for shape in (rows.shape, model.input.shape))
    if min(len(own), len(taken)) > 1 and own != taken and model.input.layout is None:
        raise InputError(
            f"{model.name} takes rows of shape {model.input.shape}, but those of {rows.name} have "
            f"{rows.shape}. Store them in the endpoint's order."
        )


def _prepared(model: RemoteModel, options: ModelOptions) -> RemoteModel:
    """The model with what --layout, --scale, --mean and --std say of its tensor."""
    spec, scales = model.input, bool(options.scale or options.mean or options.std)
    if not (scales or options.layout):
        return model
    forms = tuple(form for form in model.forms if form in (RowForm.TENSOR, RowForm.TORCH))
    if not forms or (spec.schema and spec.schema.has_categories):
        raise InputError(
            f"--layout, --scale, --mean and --std prepare a tensor of numbers, but {model.name} gets "
            f"{model.forms[0]}. Leave them out."
        )
    if options.layout == "flat":
        spec = spec if spec.is_stated else replace(spec, shape=(model.input_dim,), image=None)
    elif options.layout:
        layout: PixelOrder = "CHW" if options.layout == "NCHW" else "HWC"
        if spec.image is None:
            raise InputError("--layout is for pictures, and --data has none. Leave it out.")
        shape = picture_shape(spec.image, layout)
        if spec.is_stated and len(spec.shape) == len(shape) and spec.shape != shape:
            raise InputError(f"{model.name} states rows of shape {spec.shape}. Leave out --layout.")
        spec = replace(spec, layout=layout, shape=spec.shape if spec.is_stated else shape)
    if scales:
        if spec.picture and options.scale is None:
            raise InputError("With --url, --mean and --std of pictures need --scale too, such as 255 or 1.")
        form = InputForm((model.input_dim,), image := model.input.image, image.layout if image else None)
        spec = replace(spec, scaling=Preprocess(form, options.scale or 1.0, options))
    return replace(model, input=spec, forms=forms)
