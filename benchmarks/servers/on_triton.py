"""Serves the four models and those of `forms.py` with Triton, on loopback, in PyTriton's own environment."""

import io
import os
import sys
import sysconfig

import numpy as np
import pandas as pd
from PIL import Image
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig
from served_models import CASES, TARGET, answer, fitted, of_form, table


def bind(triton, name, function, inputs, outputs, most_rows=4096):
    """`function` goes from a request's tensors, by name, to a list with each output's values."""

    def infer(requests):
        found = (zip(outputs, function(**request.data), strict=True) for request in requests)
        return [{each.name: x.reshape(len(x), -1).astype(each.dtype) for each, x in pairs} for pairs in found]

    triton.bind(name, infer, inputs, outputs, config=ModelConfig(max_batch_size=most_rows))


def bind_case(triton, case):
    """Numbers are one tensor. A table with a category has a tensor for each column."""
    model, frame = fitted(case), table(case).drop(columns=TARGET)

    def infer(input__0=None, **columns):
        if columns:
            columns["shop"] = np.char.decode(columns["shop"].astype(bytes))
            rows = pd.DataFrame({name: columns[name][:, 0] for name in frame})
        else:
            rows = pd.DataFrame(input__0, columns=frame.columns)
        found = answer(case, model, rows)
        if case == "ten-classes":
            return [found.argmax(axis=1), found]
        return [np.char.encode(found.astype(str)) if case == "text-labels" else found]

    inputs = [Tensor(name="input__0", dtype=np.float64, shape=(frame.shape[1],))]
    if case == "category":
        inputs = [
            Tensor(name=name, dtype=bytes if name == "shop" else np.float64, shape=(1,)) for name in frame
        ]
    outputs = [Tensor(name="output__1", dtype=bytes if case == "text-labels" else np.float64, shape=(-1,))]
    if case == "ten-classes":
        outputs.insert(0, Tensor(name="label", dtype=np.int64, shape=(1,)))
    bind(triton, case, infer, inputs, outputs)


def bind_forms(triton):
    scores = [Tensor(name="output__0", dtype=np.float32, shape=(-1,))]
    pictures, gaps = of_form("pictures"), of_form("gaps")

    def decoded(files):
        return [pictures(np.stack([Image.open(io.BytesIO(bytes(each))) for each in files]))]

    for name, function, inputs in (
        ("nhwc", lambda x: [pictures(x)], [Tensor(name="x", dtype=np.uint8, shape=(8, 8, 3))]),
        ("files", lambda x: decoded(x[:, 0]), [Tensor(name="x", dtype=bytes, shape=(1,))]),
        ("encoded", lambda x: decoded(x), [Tensor(name="x", dtype=np.uint8, shape=(-1,))]),
        (
            "gaps",
            lambda x, temperature=None: [gaps(x)],
            [
                Tensor(name="x", dtype=np.float32, shape=(4,)),
                Tensor(name="temperature", dtype=np.float32, shape=(1,), optional=True),
            ],
        ),
        (
            "columns",
            lambda **columns: [gaps(np.hstack([columns[name] for name in "abcd"]))],
            [Tensor(name=name, dtype=np.float32, shape=(1,)) for name in "dcba"],
        ),
    ):
        bind(triton, name, function, inputs, scores, most_rows=8)


if __name__ == "__main__":
    # Triton's Python backend must load this interpreter's library, and not the system's.
    os.environ["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
    config = TritonConfig(
        http_address="127.0.0.1",
        http_port=int(sys.argv[1]),
        allow_grpc=False,
        allow_metrics=False,
        allow_sagemaker=False,
        allow_vertex_ai=False,
    )
    with Triton(config=config) as triton:
        for case in CASES:
            bind_case(triton, case)
        bind_forms(triton)
        triton.serve()
