"""Serves the four models with MLServer's scikit-learn runtime, on loopback, in its own environment."""

import json
import os
import sys
from pathlib import Path

import joblib
from served_models import CASES, answer, fitted


class OneSigmoid:
    """A model whose `predict` is a probability, as a booster's is."""

    def __init__(self):
        self.model = fitted("sigmoid")

    def predict(self, rows):
        return answer("sigmoid", self.model, rows)


if __name__ == "__main__":
    import on_mlserver  # so that the stored class is not this script's

    for case in CASES:
        Path(case).mkdir()
        joblib.dump(on_mlserver.OneSigmoid() if case == "sigmoid" else fitted(case), f"{case}/model.joblib")
        settings = {
            "name": case,
            "implementation": "mlserver_sklearn.SKLearnModel",
            "parameters": {"uri": "model.joblib"},
        }
        Path(case, "model-settings.json").write_text(json.dumps(settings))
    ports = {"http_port": int(sys.argv[1]), "grpc_port": 0, "metrics_endpoint": None}
    Path("settings.json").write_text(
        json.dumps({"host": "127.0.0.1", "parallel_workers": 0, "debug": False, **ports})
    )
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    os.execv(Path(sys.executable).with_name("mlserver"), ["mlserver", "start", "."])
