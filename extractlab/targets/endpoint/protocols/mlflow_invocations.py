"""The `/invocations` route of `mlflow models serve`, and of the platforms that host MLflow models."""

from typing import Any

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

ROUTE = "/invocations"


class MlflowInvocations(WireProtocol):
    name = "mlflow"
    title = "MLflow's /invocations"
    hidden_outputs = ("predict_proba",)  # as the parameter `predict_method`, which MLflow's guides use

    @classmethod
    def recognises(cls, path: str) -> bool:
        return path.endswith(ROUTE)

    def discover(self, connection: Connection, rows: RowLayout | None) -> RemoteModel:
        url = connection.address.ending_in(ROUTE)
        spec = InputSpec.like(rows, url)
        assert rows is not None
        return RemoteModel(self, url, url, spec, rows.forms(RowForm.COLUMNS))

    def ask(self, connection: Connection, model: RemoteModel, question: Question, cost: RequestCost) -> Reply:
        rows, spec = question.rows, model.input
        message: dict[str, Any]
        if question.form is RowForm.COLUMNS:
            assert spec.columns is not None
            message = {
                "dataframe_split": {"columns": spec.columns.names, "data": plain_json.values(rows, spec)}
            }
        elif question.form is RowForm.PICTURES:
            message = {"dataframe_split": {"data": [[each] for each in plain_json.pictures(rows, spec)]}}
        else:
            message = {"inputs": plain_json.values(rows, spec)}
        if question.hidden_output:
            message["params"] = {"predict_method": question.hidden_output}
        return plain_json.post(connection, model.url, message, cost)

    def outputs(self, reply: Reply, rows: int) -> NamedOutputs:
        return plain_json.named_arrays(plain_json.parsed(reply, "predictions"), rows)
