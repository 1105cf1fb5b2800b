"""A bundle as clients see it: what it tells them, which rows it takes, and what it answers."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from extractlab.defenses.bundle import Bundle
from extractlab.errors import InputError
from extractlab.serve.errors import RequestError

INPUT, LABEL, PROBABILITIES = "input", "label", "probabilities"
VERSION = "1"
# With few features and many classes, a small body could ask for a huge answer.
MOST_ROWS, MOST_ANSWER_VALUES = 2**17, 2**22
# A refusal is free, and the size at which a model overflows tells of its weights. This limit is the same
# for every model, and comes first unless the model multiplies its inputs by over 1e8 in float32.
LARGEST_INPUT = 1e30


@dataclass(frozen=True)
class ServedModel:
    """A bundle under its name in URLs, with its secret and the device that it runs on."""

    name: str
    bundle: Bundle = field(repr=False)
    secret: bytes = field(default=b"", repr=False)
    device: str = "cpu"

    @property
    def outputs(self) -> tuple[str, ...]:
        return (LABEL,) if self.bundle.labels_only else (LABEL, PROBABILITIES)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.bundle.shape or (self.bundle.victim.input_dim,)

    @property
    def max_rows(self) -> int:
        return max(1, min(MOST_ROWS, MOST_ANSWER_VALUES // self.bundle.victim.classes))

    def metadata(self, max_body_bytes: int) -> dict[str, Any]:
        """Return the model's metadata, in which nothing depends on the defense or the architecture."""
        bundle, classes = self.bundle, self.bundle.victim.classes
        outputs = [
            {"name": LABEL, "datatype": "INT64", "shape": [-1]},
            {"name": PROBABILITIES, "datatype": "FP64", "shape": [-1, classes]},
        ]
        features = {"feature_names": bundle.feature_names} if bundle.feature_names else {}
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "extractlab",
            "inputs": [{"name": INPUT, "datatype": "FP64", "shape": [-1, *self.row_shape]}],
            "outputs": [output for output in outputs if output["name"] in self.outputs],
            "parameters": {
                "class_names": bundle.class_names or [str(label) for label in range(classes)],
                **features,
                "max_rows": self.max_rows,
                "max_body_bytes": max_body_bytes,
            },
        }

    def check_shape(self, shape: tuple[int, ...]) -> None:
        forms = dict.fromkeys([self.row_shape, (math.prod(self.row_shape),)])
        if shape[1:] not in forms:
            wanted = " or ".join(f"[n, {', '.join(map(str, form))}]" for form in forms)
            raise InputError(f"The input has the shape {list(shape)}, but {self.name} takes {wanted}.")

    def rows(self, array: NDArray[Any]) -> NDArray[np.float64]:
        """Return a checked (n, d) copy of an input that is (n, d) or (n, *row_shape), of any type."""
        self.check_shape(array.shape)
        if len(array) > self.max_rows:
            raise RequestError(
                413, f"{len(array)} rows are over the limit of {self.max_rows} in one request."
            )
        x = array.astype(np.float64).reshape(len(array), math.prod(self.row_shape))
        largest = np.finfo(np.float64).max if self.bundle.bounds else LARGEST_INPUT
        if not -largest <= x.min(initial=0) <= x.max(initial=0) <= largest:
            row = int((np.abs(x) <= largest).all(axis=1).argmin())
            finite = np.isfinite(x[row]).all()
            cause = f"a value too large, beyond ±{largest:g}" if finite else "NaN or infinity"
            raise InputError(f"Row {row} of the input holds {cause}.")
        return x

    def answer(self, x: NDArray[np.float64], probabilities: bool) -> dict[str, NDArray[Any]]:
        """Answer `x`, (n, d), with (n,) int64 labels and, if asked for and served, (n, K) float64."""
        if not len(x):  # not every model takes an empty batch
            classes = self.bundle.victim.classes
            empty = {LABEL: np.zeros(0, np.int64), PROBABILITIES: np.zeros((0, classes))}
            return {name: empty[name] for name in self.outputs}
        overflow = InputError("The input's values are too large for the model. Scale them as in training.")
        try:
            rows = torch.from_numpy(x).to(self.device)
            answers = self.bundle.answer(rows, self.secret, probabilities=probabilities)
        except InputError:  # its message is for the owner, and may name logits or the penalty
            raise overflow from None
        outputs = {LABEL: answers.labels.cpu().numpy()}
        if answers.probabilities is not None:
            outputs[PROBABILITIES] = answers.probabilities.cpu().numpy()
            if not np.isfinite(outputs[PROBABILITIES]).all():
                raise overflow
        return outputs
