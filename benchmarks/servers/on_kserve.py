"""Serves the four models with KServe's REST application, on loopback. It runs in KServe's own environment."""

import sys

import uvicorn
from kserve import Model, ModelRepository
from kserve.model_server import app
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.server import RESTServer
from kserve.utils.utils import get_predict_input, get_predict_response
from served_models import CASES, answer, fitted


class Served(Model):
    """It reads and answers requests with the helpers that KServe's own servers use."""

    def __init__(self, case):
        super().__init__(case)
        self.model, self.ready = fitted(case), True

    def predict(self, payload, headers=None, response_headers=None):
        found = answer(self.name, self.model, get_predict_input(payload))
        return get_predict_response(payload, found.tolist() if found.dtype.kind in "OU" else found, self.name)


if __name__ == "__main__":
    repository = ModelRepository()
    for case in CASES:
        repository.update(Served(case))
    server = RESTServer(
        "kserve.model_server:app", DataPlane(repository), ModelRepositoryExtension(repository), 0
    )
    server.create_application()
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
