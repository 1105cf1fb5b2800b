"""Serves the model of pictures with TorchServe's own image classifier, on loopback. It needs Java 17."""

import json
import os
import socket
import sys
from pathlib import Path

import numpy as np
import torch
from served_models import form_data

SIDE = 8


def network():
    """A linear model of what the handler makes of a picture, pooled back to its first size."""
    from PIL import Image
    from sklearn.linear_model import LogisticRegression
    from ts.torch_handler.image_classifier import ImageClassifier

    x, y = form_data("pictures")
    pool = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(SIDE), torch.nn.Flatten())
    features = np.stack(
        [pool(ImageClassifier.image_processing(Image.fromarray(each))[None])[0] for each in x]
    )
    fit, linear = LogisticRegression(max_iter=2000).fit(features, y), torch.nn.Linear(3 * SIDE**2, 10)
    linear.load_state_dict({"weight": torch.tensor(fit.coef_), "bias": torch.tensor(fit.intercept_)})
    return torch.jit.script(torch.nn.Sequential(pool, linear))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


if __name__ == "__main__":
    Path("store/pictures/MAR-INF").mkdir(parents=True)
    network().save("store/pictures/model.pt")
    model = {
        "modelName": "pictures",
        "serializedFile": "model.pt",
        "handler": "image_classifier",
        "modelVersion": "1",
    }
    Path("store/pictures/MAR-INF/MANIFEST.json").write_text(json.dumps({"runtime": "python", "model": model}))
    settings = {
        "inference_address": f"http://127.0.0.1:{sys.argv[1]}",
        **{f"{name}_address": f"http://127.0.0.1:{free_port()}" for name in ("management", "metrics")},
        **{f"grpc_{name}_address": "127.0.0.1" for name in ("inference", "management")},
        **{f"grpc_{name}_port": free_port() for name in ("inference", "management")},
        "default_workers_per_model": 1,
        "disable_system_metrics": "true",
    }
    Path("config.properties").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    flags = ["--model-store", "store", "--models", "pictures=pictures", "--ts-config", "config.properties"]
    flags += ["--start", "--foreground", "--no-config-snapshots", "--disable-token-auth"]
    os.environ["TEMP"] = os.environ["TMPDIR"] = str(Path.cwd())  # for its sockets and its process id
    os.execv(sys.executable, [sys.executable, "-c", "from ts.model_server import start; start()", *flags])
