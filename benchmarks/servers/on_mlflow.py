"""Serves one of the four models with `mlflow models serve`, on loopback."""

import os
import sys
from pathlib import Path

import mlflow
from mlflow.models import infer_signature
from served_models import TARGET, answer, fitted, table

if __name__ == "__main__":
    port, case = sys.argv[1:]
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
    folder = Path(sys.executable).parent
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    flags = ["--model-uri", "model", "--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    os.execv(folder / "mlflow", ["mlflow", "models", "serve", *flags])
