"""Checks pictures, missing values, optional inputs and logits through real Triton, TorchServe and MLflow.

The first two each need an environment, with scikit-learn, pandas and Pillow: `pip install nvidia-pytriton`,
and `pip install torchserve torchvision captum pyyaml`.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import pandas as pd
from hosting import Relay, running
from PIL import Image
from served_models import TARGET, form_data, table

import extractlab

LEAST_ACCURACY = 0.9  # the models were fitted to these rows


def photos() -> dict[str, object]:
    for number, (pixels, label) in enumerate(zip(*form_data("pictures"), strict=True)):
        Path(folder := f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"{folder}/{number}.png")
    return {"data": "photos"}


def endpoints(arguments: argparse.Namespace) -> Iterator[tuple[str, str, dict[str, object]]]:
    """The server's URL, a model's path and its data, while that server runs."""
    pictures, (x, y) = photos(), form_data("gaps")
    rows = {"data": pd.DataFrame(x, columns=list("abcd")).assign(**{TARGET: y}), "target": TARGET}
    if arguments.triton:
        with running("on_triton.py", "/v2/models/columns/ready", python=arguments.triton) as url:
            yield from ((url, f"/v2/models/{name}", pictures) for name in ("nhwc", "files", "encoded"))
            yield from ((url, f"/v2/models/{name}", rows) for name in ("gaps", "columns"))
    if arguments.torchserve:
        with running("on_torchserve.py", "/ping", python=arguments.torchserve) as url:
            yield url, "/predictions/pictures", pictures
    if arguments.mlflow:
        with running("on_mlflow.py", "/ping", "logits") as url:
            yield url, "/invocations", {"data": table("ten-classes"), "target": TARGET}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", type=os.path.abspath, help="the Python of its environment")
    parser.add_argument("--torchserve", type=os.path.abspath, help="the same")
    parser.add_argument("--mlflow", action="store_true")
    arguments, right = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for url, path, data in endpoints(arguments):
            with Relay(url) as relay:
                found = extractlab.check(url=relay.url + path, **data)
            right &= found.accuracy >= LEAST_ACCURACY and found.rows_sent == relay.rows and not found.warnings
            print(
                f"| {path} | {found.outputs} | {round(found.accuracy * found.rows)} of {found.rows} right "
                f"| {found.rows_sent} of {relay.rows} rows counted |",
                *found.notes,
                *found.warnings,
                flush=True,
            )
    sys.exit(not right)


if __name__ == "__main__":
    main()
