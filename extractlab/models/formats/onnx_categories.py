"""The categories that an ONNX graph's encoders list for its inputs of text."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

# The attribute in which each encoder holds the texts that it knows.
_LISTS = {"OneHotEncoder": "cats_strings", "CategoryMapper": "cats_strings", "LabelEncoder": "keys_strings"}


def listed_categories(model: Any) -> dict[str, tuple[str, ...]]:
    """The categories of each input, by its name. One that reaches no encoder unchanged has none.

    Converters join, slice and impute columns in many ways. So the part of the graph before the encoders is
    run with each input's name as its value, and each encoder gets the name of its own column.
    """
    encoders = [
        (node.input[0], attribute.strings)
        for node in model.graph.node
        for attribute in node.attribute
        if attribute.name == _LISTS.get(node.op_type) and attribute.strings
    ]
    found: dict[str, dict[str, None]] = {item.name: {} for item in model.graph.input}
    try:
        arriving = _values(model, list(dict.fromkeys(tensor for tensor, _ in encoders))) if encoders else {}
        for tensor, texts in encoders:
            for name in found.keys() & set(arriving[tensor].flat):
                found[name] |= dict.fromkeys(text.decode() for text in texts if text)  # "" is a missing value
    except Exception:  # the graph may refuse such a row, and ONNX Runtime's errors have no other common class
        return {}
    return {name: tuple(texts) for name, texts in found.items()}


def _values(model: Any, tensors: Sequence[str]) -> dict[str, Any]:
    """What these `tensors` of text hold when each input of text is its own name, and the others are zero."""
    import onnx
    import onnxruntime
    from onnx.helper import make_graph, make_model, make_tensor_value_info, tensor_dtype_to_np_dtype

    graph = model.graph
    nodes, read = _ancestors(graph, tensors)
    weights = {item.name: item for item in graph.initializer if item.name in read}
    inputs = [item for item in graph.input if item.name in read and item.name not in weights]
    outputs = [make_tensor_value_info(name, onnx.TensorProto.STRING, None) for name in tensors]
    part = make_model(
        make_graph(nodes, "before the encoders", inputs, outputs, list(weights.values())),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
    feed = {}
    for item in inputs:
        kind = item.type.tensor_type
        value = item.name if kind.elem_type == onnx.TensorProto.STRING else 0
        shape = [max(1, size.dim_value) for size in kind.shape.dim]
        feed[item.name] = np.full(shape, value, tensor_dtype_to_np_dtype(kind.elem_type))
    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(part.SerializeToString(), settings, ["CPUExecutionProvider"])
    return dict(zip(tensors, session.run(None, feed), strict=True))


def _ancestors(graph: Any, tensors: Iterable[str]) -> tuple[list[Any], set[str]]:
    """The nodes that the `tensors` come from, in the graph's order, and the names of all that those read."""
    nodes, read = [], set(tensors)
    for node in reversed(graph.node):
        if read.intersection(node.output):
            nodes.append(node)
            read.update(node.input)
    return nodes[::-1], read
