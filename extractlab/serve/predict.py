"""The plain JSON request, for curl."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from pydantic import AliasChoices, Field

from extractlab.serve.model import LABEL, ServedModel
from extractlab.serve.protocol import Query, Strict, validated
from extractlab.tensor_coding import from_lists, join_body, parse_json


class PredictRequest(Strict):
    input: list[Any] = Field(
        validation_alias=AliasChoices("input", "inputs", "instances"), description="Rows, or one flat row."
    )


def read_predict(model: ServedModel, body: bytes, _headers: Mapping[str, str]) -> Query:
    array = from_lists(validated(PredictRequest, parse_json(body, model.row_shape)).input, "FP64")
    if array.ndim == 1:
        array = array[None] if len(array) else array.reshape(0, *model.row_shape)

    def write(outputs: Mapping[str, NDArray[Any]]) -> tuple[bytes, dict[str, str]]:
        response = {name: values.tolist() for name, values in outputs.items()}
        if names := model.bundle.class_names:
            response["class_name"] = [names[label] for label in response[LABEL]]
        return join_body(response, [])

    return Query(model.rows(array), True, write)
