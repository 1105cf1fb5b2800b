"""A model format from outside the package: a linear model's weights as text, known by its first line."""

import io

import numpy as np
import torch

from extractlab.models.fingerprint import fingerprint
from extractlab.models.formats.interface import LoadedModel, ModelFile, ModelFormat
from extractlab.models.portable import Reopened


def write_toy(path, weight, bias):
    """`weight` is (K, d), and `bias` is (K,)."""
    np.savetxt(path, np.column_stack([weight, bias]), header="toy model")
    return path


def open_toy(text):
    table = np.loadtxt(io.BytesIO(text))
    return lambda x: x.numpy() @ table[:, :-1].T + table[:, -1]


class ToyFormat(ModelFormat):
    name = file_type = "toy"

    def recognises(self, source):
        return isinstance(source, ModelFile) and source.start.startswith(b"# toy model")

    def load(self, source, options):
        module = Reopened(text := source.path.read_bytes(), open_toy)
        takes = (np.loadtxt(source.path).shape[1] - 1,)
        return [LoadedModel(module, "a toy model", torch.float64, takes, identity=fingerprint(text))]

    def store(self, module):
        return {"txt": module.stored}

    def restore(self, files):
        return Reopened(files["txt"], open_toy)


TOY_FORMAT = ToyFormat()  # what an entry point in the group extractlab.model_formats names
