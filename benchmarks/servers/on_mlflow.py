"""Serves one of the four models, or a network's logits, with `mlflow models serve`, on loopback."""

import os
import sys
from pathlib import Path

import mlflow
from mlflow.models import infer_signature
from served_models import TARGET, answer, fitted, table


def save_network():
    """The model of ten classes as a PyTorch module. Without a signature, its logits come as columns."""
    import torch

    scaler, fit = fitted("ten-classes")
    weight, linear = fit.coef_ / scaler.scale_, torch.nn.Linear(*fit.coef_.T.shape)
    linear.load_state_dict(
        {"weight": torch.tensor(weight), "bias": torch.tensor(fit.intercept_ - weight @ scaler.mean_)}
    )
    mlflow.pytorch.save_model(linear, "model", serialization_format="pickle", pip_requirements=[])


def save_case(case):
    model, rows = fitted(case), table(case).drop(columns=TARGET)[:5]
    options = {"signature": infer_signature(rows), "pip_requirements": []}
    if case == "sigmoid":
        import cloudpickle
        import served_models

        cloudpickle.register_pickle_by_value(served_models)
        mlflow.pyfunc.save_model(
            "model", python_model=lambda model_input: answer(case, model, model_input), **options
        )
    else:
        function = "predict" if case == "text-labels" else "predict_proba"
        mlflow.sklearn.save_model(
            model, "model", pyfunc_predict_fn=function, serialization_format="cloudpickle", **options
        )


if __name__ == "__main__":
    port, case = sys.argv[1:]
    if case == "logits":
        save_network()
    else:
        save_case(case)
    folder = Path(sys.executable).parent
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    flags = ["--model-uri", "model", "--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    os.execv(folder / "mlflow", ["mlflow", "models", "serve", *flags])
