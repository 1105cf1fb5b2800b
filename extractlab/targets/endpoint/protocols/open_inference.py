"""The Open Inference Protocol (KServe V2), as Triton, MLServer, KServe and `extractlab serve` speak it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractlab import tensor_coding
from extractlab.errors import InputError
from extractlab.targets.endpoint.budget import RequestCost
from extractlab.targets.endpoint.http import Connection, Reply, json_object
from extractlab.targets.endpoint.protocols import plain_json
from extractlab.targets.endpoint.protocols.interface import (
    InputSpec,
    MalformedAnswer,
    NamedOutputs,
    Question,
    RemoteModel,
    RowForm,
    RowLayout,
    WireProtocol,
)
from extractlab.targets.endpoint.protocols.open_inference_metadata import describe
from extractlab.tensor_coding import BOOL, BYTES, DATATYPES, LENGTH_HEADER

_OUTPUT_TYPES = DATATYPES | {BOOL: np.dtype("u1")}


class OpenInference(WireProtocol):
    name = "v2"
    title = "Open Inference Protocol"
    hidden_outputs = ("predict_proba", "probabilities")  # MLServer's runtimes have the first
    checks_first = True
    has_text_tensors = False

    @classmethod
    def recognises(cls, path: str) -> bool:
        return "/v2/models/" in path

    def discover(self, connection: Connection, rows: RowLayout | None) -> RemoteModel:
        if connection.address.query:
            raise InputError(
                "With the Open Inference Protocol, --url takes no query. For another API, give --request."
            )
        return describe(self, connection, connection.address, rows)

    def ask(self, connection: Connection, model: RemoteModel, question: Question, cost: RequestCost) -> Reply:
        rows, spec, binary, parts = question.rows, model.input, model.binary, []
        request: dict[str, Any] = {"parameters": {"binary_data_output": True} if binary else {}}
        if question.form is RowForm.COLUMNS:  # in JSON, which alone has null
            request["inputs"] = _columns(rows, spec)
            request["parameters"]["content_type"] = "pd"  # MLServer and KServe then make a DataFrame
        elif question.form is RowForm.PICTURES:
            request["inputs"] = [_cells(spec.name, BYTES, plain_json.pictures(rows, spec), spec, "base64")]
        else:
            shape = [len(rows), *spec.shape] if spec.batched else list(spec.shape)
            tensor, data = tensor_coding.encode(
                spec.name, _cast(rows, DATATYPES[spec.datatype]).reshape(shape), binary
            )
            request["inputs"], parts = [tensor], [data] if binary else []
        # A server that is asked for the label alone need not run its defense.
        names = [model.label_output] if model.label_output and not question.scores else []
        if question.hidden_output:
            names = [*question.usual_outputs, question.hidden_output]
        if names:
            parameters = {"parameters": {"binary_data": True}} if binary else {}
            request["outputs"] = [{"name": name} | parameters for name in names]
        body, headers = tensor_coding.join_body({key: part for key, part in request.items() if part}, parts)
        return connection.post(f"{model.url}/infer", body, headers, cost)

    def outputs(self, reply: Reply, rows: int) -> NamedOutputs:
        try:
            return _outputs(reply)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise MalformedAnswer("does not follow the Open Inference Protocol") from None


def _columns(rows: NDArray[np.float64], spec: InputSpec) -> list[dict[str, Any]]:
    assert spec.columns is not None
    tensors = []
    for column, values in zip(spec.columns.columns, rows.T.tolist(), strict=True):
        cells, datatype = column.cells(values), column.datatype
        if datatype != BYTES and float in set(map(type, cells)):
            datatype = "FP64"  # an attack on a table of numbers also asks about fractions
        tensors.append(_cells(column.name, datatype, cells, spec, "str"))
    return tensors


def _cells(name: str, datatype: str, cells: list[Any], spec: InputSpec, text_type: str) -> dict[str, Any]:
    """A tensor with one value for each row. `text_type` tells MLServer what BYTES stand for."""
    datatype, axes = spec.tensors.get(name, (datatype, 1))
    if datatype.startswith(("INT", "UINT")):
        cells = [round(each) if isinstance(each, float) else each for each in cells]
    tensor = {"name": name, "datatype": datatype, "shape": [len(cells), *[1] * (axes - 1)], "data": cells}
    return tensor | ({"parameters": {"content_type": text_type}} if datatype == BYTES else {})


def _cast(rows: NDArray[np.float64], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the values nearest to `rows` that `dtype` can hold."""
    if dtype == rows.dtype:
        return rows
    if dtype.kind == "f":
        return rows.clip(np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)
    limits = np.iinfo(dtype)
    return rows.round().clip(limits.min, min(limits.max, 2**53)).astype(dtype)


def _outputs(reply: Reply) -> NamedOutputs:
    """Return the reply's output tensors that hold numbers or text, by name."""
    end = int(reply.headers.get(LENGTH_HEADER, len(reply.body)))
    outputs = {}
    for tensor in (json_object(reply.body[:end]) or {})["outputs"]:
        size, count = (
            (tensor.get("parameters") or {}).get("binary_data_size"),
            math.prod(map(int, tensor["shape"])),
        )
        start, end = end, end + (size or 0)
        if not 0 <= start <= end <= len(reply.body):
            raise ValueError
        data = tensor["data"] if size is None else memoryview(reply.body)[start:end]
        if tensor["datatype"] == BYTES:
            cells = data if size is None else tensor_coding.decode_cells(BYTES, [count], data)
            values = np.array(
                [each.decode(errors="replace") if isinstance(each, bytes) else each for each in cells], str
            )
        elif (dtype := _OUTPUT_TYPES.get(tensor["datatype"])) is not None:
            values = np.array(data) if size is None else np.frombuffer(data, dtype)
            if values.dtype.kind not in "biuf":
                raise ValueError
            values = values.astype(np.float64 if dtype.kind == "f" else values.dtype)
        else:
            continue
        if values.size != count:
            raise ValueError
        outputs[str(tensor["name"])] = values.reshape(tensor["shape"])
    return outputs
