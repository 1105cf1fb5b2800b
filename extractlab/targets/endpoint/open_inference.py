"""The client's side of the Open Inference Protocol: writes requests, and reads any server's replies."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractlab import tensor_coding
from extractlab.models.schema import Schema
from extractlab.targets.endpoint.http import Reply, json_object
from extractlab.targets.oracle import MAX_CLASSES
from extractlab.tensor_coding import DATATYPES, LENGTH_HEADER

_OUTPUT_TYPES = DATATYPES | {"BOOL": np.dtype("u1")}
_LABEL_NAMES = re.compile("label|class|predict", re.IGNORECASE)
_SCORE_NAMES = re.compile("prob|score|logit|softmax", re.IGNORECASE)


class MalformedAnswer(Exception):
    """A reply is not what a classifier's should be. The text goes on from "its answer"."""


@dataclass(frozen=True)
class InputSpec:
    """The input tensor that a served model takes."""

    name: str
    datatype: str  # one of DATATYPES
    shape: tuple[int, ...]  # of one row
    batched: bool = True  # if not, a request holds one row and has no axis for it
    schema: Schema | None = None  # if given, it takes a tensor for each of these columns instead


@dataclass(frozen=True)
class Predictions:
    """A server's answers to the n rows of one request."""

    labels: NDArray[np.int64]  # (n,)
    scores: NDArray[np.float64] | None  # (n, K) as served: probabilities, their logarithms, or logits


def encode(
    rows: NDArray[np.float64], spec: InputSpec, output: str | None, binary: bool
) -> tuple[bytes, dict[str, str]]:
    """Return the body and headers that ask about `rows`, (n, d), for one `output` or for all."""
    if spec.schema is None:
        values = _cast(rows, DATATYPES[spec.datatype])
        shape = [len(rows), *spec.shape] if spec.batched else list(spec.shape)
        tensor, data = tensor_coding.encode(spec.name, values.reshape(shape), binary)
        tensors, parts = [tensor], [data] if binary else []
    else:  # in JSON, which alone has null
        columns = zip(spec.schema.columns, rows.T.tolist(), strict=True)
        tensors, parts = (
            [
                {
                    "name": each.name,
                    "datatype": each.datatype,
                    "shape": [len(rows)],
                    "data": each.cells(cells),
                }
                for each, cells in columns
            ],
            [],
        )
    request: dict[str, Any] = {"inputs": tensors}
    if output is not None:
        request["outputs"] = [{"name": output} | ({"parameters": {"binary_data": True}} if binary else {})]
    if binary:
        request["parameters"] = {"binary_data_output": True}
    return tensor_coding.join_body(request, parts)


def _cast(rows: NDArray[np.float64], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the values nearest to `rows` that `dtype` can hold."""
    if dtype == rows.dtype:
        return rows
    if dtype.kind == "f":
        return rows.clip(np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)
    limits = np.iinfo(dtype)
    return rows.round().clip(limits.min, min(limits.max, 2**53)).astype(dtype)


def decode(reply: Reply, rows: int) -> Predictions:
    """Read the labels and scores for `rows` rows from a reply, or raise MalformedAnswer."""
    try:
        outputs = _outputs(reply)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise MalformedAnswer("does not follow the Open Inference Protocol") from None
    by_row = {
        name: values.reshape(rows, -1)
        for name, values in outputs.items()
        if values.size and (values.shape[:1] == (rows,) or rows == 1)
    }
    if not by_row:
        raise MalformedAnswer(f"has no numbers for each of the {rows:,} rows")
    scores = _scores(by_row)
    return Predictions(_labels(by_row, scores), scores)


def _outputs(reply: Reply) -> dict[str, NDArray[Any]]:
    """Return the reply's output tensors that hold numbers, by name."""
    end = int(reply.headers.get(LENGTH_HEADER, len(reply.body)))
    outputs = {}
    for tensor in (json_object(reply.body[:end]) or {})["outputs"]:
        size, dtype = (
            (tensor.get("parameters") or {}).get("binary_data_size"),
            _OUTPUT_TYPES.get(tensor["datatype"]),
        )
        start, end = end, end + (size or 0)
        if not 0 <= start <= end <= len(reply.body):
            raise ValueError
        if dtype is None:
            continue
        values = np.array(tensor["data"]) if size is None else np.frombuffer(reply.body[start:end], dtype)
        if values.dtype.kind not in "biuf" or values.size != math.prod(map(int, tensor["shape"])):
            raise ValueError
        outputs[str(tensor["name"])] = values.reshape(tensor["shape"]).astype(
            np.float64 if dtype.kind == "f" else values.dtype
        )
    return outputs


def _scores(outputs: dict[str, NDArray[Any]]) -> NDArray[np.float64] | None:
    """Return the output that holds the class scores, (n, K), if one can be told by name or shape."""
    names = [name for name, values in outputs.items() if values.shape[1] > 1]
    named = [name for name in names if _SCORE_NAMES.search(name)]
    if not named and (len(names) != 1 or "label" in outputs):
        return None
    scores = outputs["probabilities" if "probabilities" in named else (named or names)[0]].astype(np.float64)
    if not np.isfinite(scores.max(axis=1)).all():  # the maximum is NaN if any score is
        raise MalformedAnswer("has NaN or infinity among its scores")
    if scores.shape[1] > MAX_CLASSES:
        raise MalformedAnswer(f"scores over {MAX_CLASSES:,} classes")
    return scores


def _labels(outputs: dict[str, NDArray[Any]], scores: NDArray[np.float64] | None) -> NDArray[np.int64]:
    """Return the labels, (n,). A served label wins over the scores, which rounding may have tied."""
    single = {name: values[:, 0] for name, values in outputs.items() if values.shape[1] == 1}
    named = [name for name in single if _LABEL_NAMES.search(name) and single[name].dtype.kind != "f"]
    if "label" in single or named:
        labels = single["label" if "label" in single else named[0]]
    elif scores is not None:
        return scores.argmax(axis=1)
    elif len(outputs) == len(single) == 1:
        (labels,) = single.values()
    else:
        raise MalformedAnswer("has several outputs, and no name tells which holds the label or the scores")
    classes = MAX_CLASSES if scores is None else scores.shape[1]
    labels = labels.astype(np.float64)
    if not ((labels >= 0) & (labels < classes) & (labels == labels.round())).all():
        raise MalformedAnswer(f"has labels that are not class indices from 0 to {classes - 1:,}")
    return labels.astype(np.int64)
