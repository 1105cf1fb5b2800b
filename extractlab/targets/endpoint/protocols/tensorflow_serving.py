"""The `:predict` route of TensorFlow Serving, which is also KServe's V1 protocol."""

from typing import Any
from urllib.parse import unquote

from extractlab.errors import InputError
from extractlab.targets.endpoint.budget import RequestCost
from extractlab.targets.endpoint.http import Connection, Reply
from extractlab.targets.endpoint.protocols import plain_json
from extractlab.targets.endpoint.protocols.interface import (
    InputSpec,
    NamedOutputs,
    Question,
    RemoteModel,
    RowForm,
    RowLayout,
    WireProtocol,
)

VERB, MODELS = ":predict", "/v1/models/"


class TensorFlowServing(WireProtocol):
    name = "v1"
    title = "TensorFlow Serving and KServe V1's :predict"

    @classmethod
    def recognises(cls, path: str) -> bool:
        return path.endswith(VERB) or (MODELS in path and "/v2/" not in path)

    def discover(self, connection: Connection, rows: RowLayout | None) -> RemoteModel:
        address = connection.address
        if not address.path:
            raise InputError(f"Give the model's own URL, which ends in {MODELS}NAME{VERB}.")
        name = connection.clean(unquote(address.path.removesuffix(VERB).rpartition("/models/")[2]))
        spec = InputSpec.like(rows, name)
        assert rows is not None
        # KServe's own servers make a DataFrame of each instance, which takes only lists.
        forms = rows.forms(RowForm.COLUMNS, RowForm.LISTED_COLUMNS)
        return RemoteModel(self, address.ending_in(VERB), name, spec, forms)

    def ask(self, connection: Connection, model: RemoteModel, question: Question, cost: RequestCost) -> Reply:
        rows, spec = question.rows, model.input
        instances: list[Any]
        if question.form is RowForm.COLUMNS:
            instances = plain_json.records(rows, spec)
        elif question.form is RowForm.LISTED_COLUMNS:
            instances = [
                {name: [cell] for name, cell in each.items()} for each in plain_json.records(rows, spec)
            ]
        elif question.form is RowForm.PICTURES:
            instances = [{"b64": each} for each in plain_json.pictures(rows, spec)]
        else:
            instances = plain_json.values(rows, spec)
        return plain_json.post(connection, model.url, {"instances": instances}, cost)

    def outputs(self, reply: Reply, rows: int) -> NamedOutputs:
        return plain_json.named_arrays(plain_json.parsed(reply, "predictions", "outputs"), rows)
