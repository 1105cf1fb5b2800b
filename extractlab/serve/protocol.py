"""The two kinds of request and their responses: the Open Inference Protocol's, and plain JSON for curl."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from extractlab.errors import InputError
from extractlab.serve.model import INPUT, LABEL, PROBABILITIES, VERSION, ServedModel
from extractlab.tensor_coding import (
    LENGTH_HEADER,
    decode,
    encode,
    from_lists,
    join_body,
    parse_json,
    split_body,
)

_Message = TypeVar("_Message", bound=BaseModel)


@dataclass(frozen=True)
class ParsedRequest:
    """A request that was understood, and has not yet reached the model."""

    x: NDArray[np.float64]  # (n, d)
    probabilities: bool  # whether they are wanted
    write: Callable[[Mapping[str, NDArray[Any]]], tuple[bytes, dict[str, str]]]  # outputs -> body, headers


class _StrictMessage(BaseModel):
    model_config = ConfigDict(strict=True)


class InputParameters(_StrictMessage):
    binary_data_size: int | None = None


class RequestInput(_StrictMessage):
    name: str
    shape: list[Annotated[int, Field(ge=0, lt=2**40)]] = Field(max_length=16)
    datatype: str
    parameters: InputParameters | None = None
    data: list[Any] | None = None


class OutputParameters(_StrictMessage):
    binary_data: bool | None = None
    classification: Literal[0] = 0  # Triton's extension, which must not pass for granted


class RequestOutput(_StrictMessage):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(_StrictMessage):
    binary_data_output: bool = False


class InferenceRequest(_StrictMessage):
    id: str | None = Field(None, max_length=4096)
    parameters: RequestParameters | None = None
    inputs: list[RequestInput] = Field(min_length=1, max_length=1)
    outputs: list[RequestOutput] | None = Field(None, max_length=16)


def read_infer(model: ServedModel, body: bytes, headers: Mapping[str, str]) -> ParsedRequest:
    """Parse and check the body of an Open Inference Protocol request."""
    fields, binary = split_body(body, headers.get(LENGTH_HEADER), model.row_shape)
    request = _validated(InferenceRequest, fields)
    (tensor,), wanted = request.inputs, _wanted_outputs(model, request)
    if tensor.name != INPUT:
        raise InputError(f"The input tensor must be named '{INPUT}', not {reprlib.repr(tensor.name)}.")
    model.check_shape(tuple(tensor.shape))
    x = model.rows(decode(tensor.datatype, tensor.shape, _input_data(tensor, binary)))

    def write(outputs: Mapping[str, NDArray[Any]]) -> tuple[bytes, dict[str, str]]:
        encoded = {name: encode(name, outputs[name], as_binary) for name, as_binary in wanted.items()}
        response = {
            "model_name": model.name,
            "model_version": VERSION,
            **({} if request.id is None else {"id": request.id}),
            "outputs": [description for description, _ in encoded.values()],
        }
        return join_body(response, [data for name, (_, data) in encoded.items() if wanted[name]])

    return ParsedRequest(x, PROBABILITIES in wanted, write)


def _validated(kind: type[_Message], fields: Any) -> _Message:
    if not isinstance(fields, dict):
        raise InputError("The body must be a JSON object. /docs shows one.")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        raise InputError(f"The request's {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def _wanted_outputs(model: ServedModel, request: InferenceRequest) -> dict[str, bool]:
    """Return the outputs in the order asked for, and whether each is to be binary."""
    usual = request.parameters is not None and request.parameters.binary_data_output
    wanted = {}
    for output in request.outputs or ():
        if output.name not in model.outputs:
            raise InputError(
                f"There is no output {reprlib.repr(output.name)}, only {' and '.join(model.outputs)}."
            )
        chosen = output.parameters.binary_data if output.parameters else None
        wanted[output.name] = usual if chosen is None else chosen
    return wanted or dict.fromkeys(model.outputs, usual)


def _input_data(tensor: RequestInput, binary: memoryview) -> list[Any] | memoryview:
    size = tensor.parameters.binary_data_size if tensor.parameters else None
    if (tensor.data is None) == (size is None):
        raise InputError("The input needs either data or the parameter binary_data_size, and not both.")
    if (size or 0) != len(binary):
        raise InputError(
            f"{len(binary)} bytes follow the JSON, which is not the input's binary_data_size. "
            f"Check that, and {LENGTH_HEADER}."
        )
    return binary if tensor.data is None else tensor.data


class PredictRequest(_StrictMessage):
    input: list[Any] = Field(
        validation_alias=AliasChoices("input", "inputs", "instances"), description="Rows, or one flat row."
    )


def read_predict(model: ServedModel, body: bytes, _headers: Mapping[str, str]) -> ParsedRequest:
    """Parse and check the body of a request to /predict."""
    array = from_lists(_validated(PredictRequest, parse_json(body, model.row_shape)).input, "FP64")
    if array.ndim == 1:
        array = array[None] if len(array) else array.reshape(0, *model.row_shape)

    def write(outputs: Mapping[str, NDArray[Any]]) -> tuple[bytes, dict[str, str]]:
        response = {name: values.tolist() for name, values in outputs.items()}
        if names := model.bundle.class_names:
            response["class_name"] = [names[label] for label in response[LABEL]]
        return join_body(response, [])

    return ParsedRequest(model.rows(array), True, write)
