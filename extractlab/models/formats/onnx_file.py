"""ONNX files, run by ONNX Runtime. Both are in the optional extra `onnx`."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.files import check_size, reading, require_extra
from extractlab.models.fingerprint import fingerprint
from extractlab.models.formats.interface import (
    LoadedModel,
    ModelFile,
    ModelFormat,
    ModelSource,
)
from extractlab.models.formats.onnx_categories import listed_categories
from extractlab.models.formats.onnx_pairs import score_each_class
from extractlab.models.options import ModelOptions
from extractlab.models.portable import Reopened
from extractlab.rows.columns import ColumnType
from extractlab.rows.descriptions import NUMBER, ColumnInput, TableInput

_TEXT_PARTS = {"input_ids", "attention_mask", "Tokenizer", "TfIdfVectorizer"}  # inputs and operators
MAX_ONNX_BYTES = 2**31 - 1  # of a protocol buffer, in which the model travels to workers


class OnnxFormat(ModelFormat):
    """An ONNX graph, with any external weights beside it. A bundle keeps it as one file."""

    name = "onnx"
    file_type = "ONNX"
    mlflow_flavour = "onnx"
    conversion = "Export it to ONNX again, in eval mode."

    def recognises(self, source: ModelSource) -> bool:
        return isinstance(source, ModelFile) and source.has_suffix(".onnx")

    def load(self, source: ModelFile, options: ModelOptions) -> list[LoadedModel]:
        with reading(source.path, "an ONNX model that ONNX Runtime can run"):
            return [_from_file(source.path, options.scores)]

    def store(self, module: nn.Module) -> dict[str, bytes]:
        assert isinstance(module, Reopened)
        return {"onnx": module.stored}

    def restore(self, files: Mapping[str, bytes]) -> Reopened:
        require_extra("The bundle's victim", "ONNX Runtime", "onnx", "onnxruntime")
        import onnx

        if _refers_outside(onnx.load_from_string(files["onnx"])):
            raise ValueError("its ONNX model refers to other files")
        module = Reopened(files["onnx"], _session)
        module.open()
        return module

    def categories(self, module: nn.Module) -> dict[str, tuple[str, ...]]:
        import onnx

        assert isinstance(module, Reopened)
        return listed_categories(onnx.load_from_string(module.stored))


def _from_file(path: Path, scores: str | None) -> LoadedModel:
    require_extra(path, "ONNX Runtime", "onnx", "onnxruntime")
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=False)
    graph = model.graph
    declared = sum(math.prod(item.dims) * _dtype(item.data_type).itemsize for item in graph.initializer)
    check_size(path, declared, MAX_ONNX_BYTES)
    onnx.load_external_data_for_model(model, str(path.parent))
    weights = {item.name for item in graph.initializer}
    inputs = [item for item in graph.input if item.name not in weights]
    batch, *shape = _shape(inputs[0]) or [None]
    # skl2onnx gives each column of a DataFrame an input of its own.
    columns = tuple(item.name for item in inputs) if len(inputs) > 1 else None
    if _TEXT_PARTS & {*(item.name for item in inputs), *(node.op_type for node in graph.node)}:
        raise InputError(f"{path} is a text classifier, and those are not supported.")
    if columns and any(math.prod(size or 0 for size in _shape(item)[1:]) != 1 for item in inputs):
        raise InputError(f"{path} takes {', '.join(columns)}. Export it with one input: a batch of rows.")
    types = [_dtype(item.type.tensor_type.elem_type) for item in inputs]
    texts = [k for k, dtype in enumerate(types) if dtype.kind == "O"]
    if texts and not columns:
        raise InputError(f"{path} takes text. Export it with an input for each column, or one of numbers.")
    class_names = _class_names(graph)
    labelled = class_names and "label" in graph.output[0].name
    predict = Reopened(model.SerializeToString(), _session) if labelled else None
    notes = (*_keep_scores(graph, path, scores), *score_each_class(model, path))
    stored = model.SerializeToString()
    module = Reopened(stored, _session)
    module.open()
    listed = listed_categories(model) if texts else {}
    wanted = {
        k: ColumnInput(ColumnType.CATEGORY, listed.get(inputs[k].name, ()), is_text=True) for k in texts
    }
    # An encoder of integers must get even the largest exactly, which a tensor of floats would round.
    has_integers = columns and any(dtype == np.int64 for dtype in types)
    wanted |= {k: ColumnInput(ColumnType.INTEGER) for k, dtype in enumerate(types) if dtype == np.int64}
    return LoadedModel(
        module,
        "an ONNX model",
        torch.float64 if texts else torch.from_numpy(np.empty(0, np.result_type(*types))).dtype,
        takes=(len(columns),) if columns else tuple(shape) or None,
        least_rows=batch or 0,
        most_rows=batch,
        raw=types[0] == np.uint8,
        identity=fingerprint(stored),
        predict=predict,
        notes=notes,
        class_names=class_names,
        feature_names=columns,
        table=TableInput(wanted, NUMBER) if texts or has_integers else None,
    )


def _refers_outside(message: Any) -> bool:
    """Whether a tensor at any depth of this part of a model keeps its values in a file."""
    if message.DESCRIPTOR.name == "TensorProto":
        return bool(message.data_location or message.external_data)
    fields = [value for field, value in message.ListFields() if field.message_type]
    parts = (part for value in fields for part in ([value] if hasattr(value, "ListFields") else value))
    return any(map(_refers_outside, parts))


def _dtype(code: int) -> np.dtype[Any]:
    from onnx.helper import tensor_dtype_to_np_dtype

    return np.dtype(tensor_dtype_to_np_dtype(code))


def _shape(value: Any) -> list[int | None]:
    return [size.dim_value if size.dim_value > 0 else None for size in value.type.tensor_type.shape.dim]


def _class_names(graph: Any) -> tuple[str, ...] | None:
    """The class names, where a converter from scikit-learn leaves them: on an operator or in a constant."""
    from onnx.numpy_helper import to_array

    attributes = [item for node in reversed(graph.node) for item in node.attribute]
    found = [list(item.strings or item.ints) for item in attributes if item.name.startswith("classlabels_")]
    found += [list(to_array(item).flat) for item in graph.initializer if item.name == "classes"]
    labels = next(filter(None, found), [])
    return tuple(label.decode() if isinstance(label, bytes) else str(label) for label in labels) or None


def _keep_scores(graph: Any, path: Path, scores: str | None) -> tuple[str, ...]:
    """Leaves `graph` with one output, a tensor of scores. Returns a note if there was a choice."""
    from onnx import TensorProto
    from onnx.helper import make_tensor_value_info

    # A ZipMap turns each row of scores into a dictionary.
    zipped = [node.input[0] for node in graph.node if node.op_type == "ZipMap"]
    outputs = [make_tensor_value_info(name, TensorProto.FLOAT, None) for name in zipped]
    outputs += [
        item
        for item in graph.output
        if item.type.tensor_type.elem_type and _dtype(item.type.tensor_type.elem_type).kind == "f"
    ]
    if not outputs:
        raise InputError(f"{path} answers with labels, not scores. Export it with logits or probabilities.")
    names = [item.name for item in outputs]
    if scores is None and len(outputs) > 1 and (whole := _split_from(graph, names)):
        outputs = [make_tensor_value_info(whole, TensorProto.FLOAT, None)]
    named = [item for item in outputs if any(word in item.name.lower() for word in ("logit", "prob"))]
    if scores is not None:
        named = [item for k, item in enumerate(outputs) if scores in (item.name, str(k))]
        if not named:
            raise InputError(f"{path} has no output {scores!r}. Give --scores one of: {', '.join(names)}.")
    chosen = (named or outputs)[0]
    del graph.output[:]
    graph.output.append(chosen)
    if len(outputs) == 1 or scores is not None:
        return ()
    return (
        f"Of its outputs ({', '.join(names)}), {chosen.name!r} is read as the class scores. Name another "
        "with --scores.",
    )


def _split_from(graph: Any, outputs: list[str]) -> str | None:
    """The tensor of which each of the `outputs` is a slice, as skl2onnx cuts one for each class."""
    makers, sources = {name: node for node in graph.node for name in node.output}, set()
    for name in outputs:
        while name in makers and makers[name].op_type in ("Identity", "Reshape", "Squeeze", "Cast"):
            name = makers[name].input[0]
        sources.add(makers[name].input[0] if name in makers and makers[name].op_type == "Slice" else None)
    return sources.pop() if len(sources) == 1 else None


def _numbers(column: Any) -> Any:
    return column if column.dtype.kind in "iu" and not column.hasnans else column.astype(float)


def _session(stored: bytes) -> Callable[[Tensor], object]:
    """A function that runs the serialised model `stored` on a batch, and gives its first output."""
    import onnx
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(stored, settings, providers=["CPUExecutionProvider"])
    declared = {
        item.name: item.type.tensor_type.elem_type for item in onnx.load_from_string(stored).graph.input
    }
    types = {item.name: _dtype(declared[item.name]) for item in session.get_inputs()}

    axes = {item.name: len(item.shape) for item in session.get_inputs()}

    def run(x: Any) -> object:
        if not isinstance(x, Tensor):  # ONNX has no missing text, and its converters take "" for that
            columns = (x.iloc[:, k] for k in range(x.shape[1]))
            parts = [
                column.astype(object).fillna("").map(str) if dtype.kind == "O" else _numbers(column)
                for column, dtype in zip(columns, types.values(), strict=True)
            ]
        else:
            parts = list(x.numpy().T) if len(types) > 1 else [x.numpy()]
        feed = {}
        for name, part in zip(types, parts, strict=True):
            if types[name].kind in "iub" and np.isnan(np.asarray(part, float)).any():
                raise ValueError(f"its input {name} takes no missing value")
            values = np.ascontiguousarray(part, types[name])
            feed[name] = values.reshape(-1, *[1] * (axes[name] - 1)) if len(types) > 1 else values
        return session.run(None, feed)[0]

    return run
