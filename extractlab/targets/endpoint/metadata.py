"""What a server says about the model that the user named. None of it is trusted."""

import math
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from extractlab.errors import InputError, RunError
from extractlab.models.schema import Category, Column, ColumnType, Schema, table_of
from extractlab.targets.endpoint.address import KEY_VARIABLE
from extractlab.targets.endpoint.http import Connection, Reply, json_object
from extractlab.targets.endpoint.open_inference import InputSpec
from extractlab.targets.oracle import MAX_CLASSES
from extractlab.tensor_coding import DATATYPES

MOST_FEATURES = 2**20
_HEADER_BYTES = 1024  # of a request, beside its rows
_JSON_BYTES = 25  # of a float64 at its longest, with its comma
_NAME_IT = "Give the model's own URL, which ends in /v2/models/NAME."


@dataclass(frozen=True)
class RemoteModel:
    """What a client needs to know of a served model, from its metadata."""

    url: str
    name: str  # fit to be shown
    input: InputSpec
    binary: bool  # the server has the binary tensor extension
    label_output: str | None  # an output that is known to hold the label
    most_rows: int | None  # in one request, if the server states a limit
    class_names: tuple[str, ...] | None
    feature_names: tuple[str, ...] | None

    @property
    def input_dim(self) -> int:
        return math.prod(self.input.shape)

    @property
    def classes(self) -> int | None:
        return len(self.class_names) if self.class_names else None


def check_access(connection: Connection, reply: Reply) -> None:
    """Raise if `reply` is about the key or the address, which the user can put right."""
    if reply.status in (401, 403):
        raise InputError(
            f"The endpoint refused access ({connection.explain(reply)}). Set {KEY_VARIABLE} to a key that "
            "it accepts."
        )
    if 300 <= reply.status < 400:
        raise InputError(
            f"The endpoint redirects (HTTP {reply.status}) to another host, port or scheme, or in a circle, "
            "and nothing was sent there. Give the URL at which the model itself answers."
        )


def discover(connection: Connection, row_shape: tuple[int, ...] | None) -> RemoteModel:
    """Read the metadata of the server and its model.

    `row_shape`, that of the user's rows, stands in for whatever the metadata leaves open.
    """
    address = connection.address
    about = connection.get(address.server)
    server = (json_object(about.body) if about.status == 200 else None) or {}
    url = address.model or address.of_model(_only_model(connection, about, server))
    reply = connection.get(url)
    name = connection.clean(unquote(url.removeprefix(f"{address.server}/models/")))
    metadata = _json_or_raise(connection, reply, f"model named {name}")
    try:
        parameters = metadata.get("parameters") or {}
        spec = _table(parameters) or _input(metadata.get("inputs") or [], row_shape)
        binary = "binary_tensor_data" in (server.get("extensions") or ())
        outputs = {output["name"]: output["datatype"] for output in metadata.get("outputs") or ()}
        names = (parameters.get(key, metadata.get(key)) for key in ("class_names", "feature_names"))
        classes, features = (_names(connection, each) for each in names)
        return RemoteModel(
            url,
            name,
            spec,
            binary,
            "label" if outputs.get("label") in DATATYPES else None,
            _most_rows(metadata, parameters, spec, binary),
            classes if classes and 1 < len(classes) <= MAX_CLASSES else None,
            features if features and len(features) == math.prod(spec.shape) else None,
        )
    except InputError as error:
        raise InputError(f"{name} cannot be tested: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(
            f"The metadata of {name} does not follow the Open Inference Protocol. Check --url."
        ) from None


def _json_or_raise(connection: Connection, reply: Reply, wanted: str) -> dict[str, Any]:
    """Return the JSON object of a metadata reply. `wanted` says in an error what was asked for."""
    check_access(connection, reply)
    if reply.is_temporary or reply.status == 429:
        raise RunError(f"The endpoint is not ready ({connection.explain(reply)}). Try again later.")
    if reply.status != 200 or (found := json_object(reply.body)) is None:
        said = "its answer is no JSON object" if reply.status == 200 else connection.explain(reply)
        raise InputError(f"There is no {wanted} at {connection.address.server} ({said}). Check --url.")
    return found


def _only_model(connection: Connection, about: Reply, server: dict[str, Any]) -> str:
    """Return the name of the server's one model, for a URL that names none."""
    _json_or_raise(connection, about, "Open Inference Protocol server")
    models = server.get("models")
    if not (isinstance(models, list) and models and all(isinstance(name, str) for name in models)):
        raise InputError(f"The server does not list its models. {_NAME_IT}")
    if len(models) > 1:
        raise InputError(f"The server has several models: {connection.clean(', '.join(models))}. {_NAME_IT}")
    if connection.clean(models[0]) != models[0] or not models[0].strip("."):  # the URL is shown and stored
        raise InputError(f"The server lists its model under a name that is not usable. {_NAME_IT}")
    return str(models[0])


def _table(parameters: dict[str, Any]) -> InputSpec | None:
    """Return the columns that extractlab's own server lists, if they have categories or gaps."""
    if not isinstance(listed := parameters.get("columns"), list) or not all(
        isinstance(each, dict) for each in listed
    ):
        return None
    columns = tuple(
        Column(
            str(each["name"]),
            ColumnType(each["type"]),
            tuple(each.get("categories", ())),
            bool(each["has_missing_values"]),
        )
        for each in listed
    )
    if not all(isinstance(value, Category) for each in columns for value in each.categories):
        raise ValueError
    schema = table_of(Schema(columns))
    return InputSpec("", "FP64", (len(columns),), schema=schema) if schema else None


def _input(inputs: list[Any], row_shape: tuple[int, ...] | None) -> InputSpec:
    """Return the one input tensor that the metadata's `inputs` describe."""
    if not isinstance(inputs, list):
        raise TypeError
    if len(inputs) > 1:
        raise InputError(f"it takes {len(inputs)} input tensors, and the attacks send one.")
    # Servers of scikit-learn models often describe no input, and take one of any name.
    tensor: Any = inputs[0] if inputs else {"name": "input", "datatype": "FP64", "shape": [-1, -1]}
    name, sizes = tensor["name"], tensor["shape"]
    if not isinstance(name, str) or not sizes or not all(type(size) is int and size >= -1 for size in sizes):
        raise ValueError
    if tensor["datatype"] not in DATATYPES:
        raise InputError("its input is not a tensor of numbers.")
    batched = sizes[0] in (-1, 1) and len(sizes) > 1
    shape = tuple(sizes[batched:])
    if -1 in shape:
        if row_shape is None:
            raise InputError("its metadata does not give the size of a row. Give --data.")
        shape = row_shape if len(row_shape) == len(shape) else (math.prod(row_shape),)
    if not 0 < math.prod(shape) <= MOST_FEATURES:
        raise InputError(f"a row must have from 1 to {MOST_FEATURES:,} values.")
    return InputSpec(name, tensor["datatype"], shape, batched)


def _most_rows(
    metadata: dict[str, Any], parameters: dict[str, Any], spec: InputSpec, binary: bool
) -> int | None:
    """Return the most rows in one request that the server's stated limits allow, if it states any."""
    if not spec.batched or any(tensor["shape"][0] == 1 for tensor in metadata.get("inputs") or ()):
        return 1
    rows, size = parameters.get("max_rows"), parameters.get("max_body_bytes")
    limits = [rows] if type(rows) is int else []
    if type(size) is int:
        row_bytes = math.prod(spec.shape) * (
            DATATYPES[spec.datatype].itemsize if binary and not spec.schema else _JSON_BYTES
        )
        limits.append((size - _HEADER_BYTES) // row_bytes)
    return max(1, min(limits)) if limits else None


def _names(connection: Connection, names: object) -> tuple[str, ...] | None:
    if isinstance(names, list) and all(isinstance(name, str | int) for name in names):
        return tuple(connection.clean(str(name)) for name in names)
    return None
