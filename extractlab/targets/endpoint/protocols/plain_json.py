"""Rows as JSON values, and the named outputs in a JSON answer, for all protocols that have no tensors."""

import base64
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import fromarray
from pydantic_core import to_json

from extractlab.targets.endpoint.budget import RequestCost
from extractlab.targets.endpoint.http import Connection, Reply
from extractlab.targets.endpoint.protocols.interface import InputSpec, MalformedAnswer, NamedOutputs

CLASSES, SCORES = "classes", "scores"


def values(rows: NDArray[np.float64], spec: InputSpec) -> list[Any]:
    """A list for each row: of its cells if it is a table's, or else nested in its shape."""
    if spec.columns is None:
        return rows.reshape(len(rows), *spec.shape).tolist()
    columns = (
        column.cells(cells) for column, cells in zip(spec.columns.columns, rows.T.tolist(), strict=True)
    )
    return list(map(list, zip(*columns, strict=True)))


def records(rows: NDArray[np.float64], spec: InputSpec) -> list[dict[str, Any]]:
    """An object for each row, with a field for each column."""
    assert spec.columns is not None
    return [dict(zip(spec.columns.names, cells, strict=True)) for cells in values(rows, spec)]


def pictures(rows: NDArray[np.float64], spec: InputSpec) -> list[str]:
    """A PNG file in base64 for each row, whose values are rounded to bytes."""
    assert spec.picture is not None
    files = []
    for pixels in spec.picture.unflatten(torch.tensor(rows).round().clamp(0, 255).byte()):
        fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(
            file := io.BytesIO(), "PNG", compress_level=1
        )
        files.append(base64.b64encode(file.getvalue()).decode())
    return files


def post(connection: Connection, url: str, message: Any, cost: RequestCost) -> Reply:
    return connection.post(url, to_json(message), {"Content-Type": "application/json"}, cost)


def parsed(reply: Reply, *keys: str) -> Any:
    """The reply's JSON or, if that is an object with one of the `keys`, its value there."""
    try:
        answer = json.loads(reply.body)
    except (ValueError, RecursionError):
        raise MalformedAnswer("is not JSON") from None
    return next((answer[key] for key in keys if isinstance(answer, dict) and key in answer), answer)


def named_arrays(answer: Any, rows: int, name: str = "output") -> NamedOutputs:
    """The outputs in an answer about `rows` rows: a list with an item for each, or an object of those."""
    if isinstance(answer, Mapping):
        lists = {
            str(key): part for key, part in answer.items() if isinstance(part, list) and len(part) == rows
        }
        return {key: array for own, part in lists.items() for key, array in _arrays(part, own).items()}
    return _arrays(answer, name) if isinstance(answer, list) and len(answer) == rows else {}


def _arrays(items: list[Any], name: str, depth: int = 0) -> NamedOutputs:
    """The outputs in one item for each row. What is neither numbers nor text is left out."""
    if all(isinstance(item, dict) for item in items):
        if all(
            len(item) == len(items[0]) > 1 and set(map(type, item.values())) <= {float, int} for item in items
        ):
            numbers = np.array([list(item.values()) for item in items], np.float64)
            if (np.abs(numbers.sum(axis=1) - 1) < 0.03).all():  # {"cat": 0.9, "dog": 0.1}
                return {CLASSES: np.array([list(item) for item in items]), SCORES: numbers}
        shared = [key for key in items[0] if all(key in item for item in items) and depth < 4]
        parts = (_arrays([item[key] for item in items], str(key), depth + 1) for key in shared)
        return {key: array for part in parts for key, array in part.items()}
    if all(isinstance(item, list) and item and isinstance(item[0], dict) for item in items):
        # [{"label": "cat", "score": 0.9}, {"label": "dog", "score": 0.1}]
        if len(set(map(len, items))) > 1 or depth >= 4:
            return {}
        flat = _arrays([entry for item in items for entry in item], name, depth + 1)
        return {key: array.reshape(len(items), -1) for key, array in flat.items()}
    try:
        array = np.array(items)
    except ValueError:  # ragged
        return {}
    return {name: array} if array.dtype.kind in "biufU" else {}
