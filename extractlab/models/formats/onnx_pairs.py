"""ONNX support vector machines that score each pair of classes, and not each class."""

from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from extractlab.errors import InputError

_KEEP_VALUES = ("Identity", "Cast", "Reshape", "Flatten")
_RESCALE_VALUES = ("Softmax", "LogSoftmax", "Sigmoid", "Normalizer", "Neg")
_OPSET = 13


def score_each_class(model: Any, path: Path) -> tuple[str, ...]:
    """If the one output of `model` scores pairs of classes, make it score each class. Returns a note if so.

    Three classes have three pairs, so the number of columns does not show this.
    """
    from onnx.helper import get_attribute_value

    makers = {name: node for node in model.graph.node for name in node.output}
    name, rescaled = model.graph.output[0].name, False
    for _ in makers:  # bounded, since a damaged graph may have a cycle
        if name in makers and makers[name].op_type in (*_KEEP_VALUES, *_RESCALE_VALUES):
            rescaled |= makers[name].op_type in _RESCALE_VALUES
            name = makers[name].input[0]
    if name not in makers or makers[name].op_type != "SVMClassifier":
        return ()
    settings = {item.name: get_attribute_value(item) for item in makers[name].attribute}
    vectors = settings.get("vectors_per_class", ())
    if len(vectors) < 3 or not any(vectors) or settings.get("prob_a"):
        return ()
    # ONNX Runtime cannot run a graph that gives more pairs to a ZipMap than it has classes.
    broken = len(vectors) > 3 and any(node.op_type == "ZipMap" for node in model.graph.node)
    if broken or rescaled or settings.get("post_transform", b"NONE") != b"NONE":
        raise InputError(
            f"{path} scores pairs of classes, and not each class. Export a classifier that was trained with "
            "probability=True, or with decision_function_shape='ovr'."
        )
    _add_votes(model, name, len(vectors))
    return (
        "It scores pairs of classes. A class's score here is the number of pairs that it wins, with ties "
        "broken by the margins, as in scikit-learn's decision_function.",
    )


def _add_votes(model: Any, margins: str, classes: int) -> None:
    """Make the output of `model` scikit-learn's one-against-rest scores, from the tensor of `margins`."""
    from onnx import TensorProto, helper, numpy_helper

    def add(operator: str, *inputs: str, **settings: Any) -> str:
        output = f"class_scores_{len(model.graph.node)}"
        model.graph.node.append(helper.make_node(operator, inputs, [output], **settings))
        return output

    def constant(values: object) -> str:
        return add("Constant", value=numpy_helper.from_array(np.asarray(values, np.float32)))

    first, second = np.eye(classes)[np.array(list(combinations(range(classes), 2))).T]
    signs, margins = constant(first - second), add("Cast", margins, to=TensorProto.FLOAT)
    lost = add("Cast", add("Less", margins, constant(0)), to=TensorProto.FLOAT)
    votes = add("Sub", constant(first.sum(axis=0)), add("MatMul", lost, signs))
    total = add("MatMul", margins, signs)
    bounded = add("Div", total, add("Mul", add("Add", add("Abs", total), constant(1)), constant(3)))
    scores = helper.make_tensor_value_info(add("Add", votes, bounded), TensorProto.FLOAT, None)
    model.graph.output[0].CopyFrom(scores)
    if all(opset.domain not in ("", "ai.onnx") for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", _OPSET))
