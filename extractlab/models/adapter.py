"""Any model as a network from flat raw rows to logits."""

import torch
from torch import Tensor, nn

from extractlab.models.formats.interface import (
    LoadedModel,
)
from extractlab.models.inference import CPU_IMAGE_BATCH_VALUES, DENSE_BATCH_VALUES
from extractlab.models.options import Outputs
from extractlab.models.outputs import as_logits, scores
from extractlab.models.preprocessing import Preprocess

# An unknown model's hidden layers may be far wider than its input.
_MOST_ROWS = 2**14


class Adapter(nn.Module):
    """A loaded model behind its preprocessing: raw rows, (n, d), of any type -> logits, (n, K) float64.

    Probing settles how its answers are read. Its repr enters a victim's fingerprint, so it must not change.
    """

    def __init__(self, loaded: LoadedModel, preprocess: Preprocess) -> None:
        super().__init__()
        self.preprocess, self.model = preprocess, loaded.module
        self.input_dtype, self.least_rows = loaded.dtype, max(loaded.least_rows, 1)
        values = CPU_IMAGE_BATCH_VALUES if preprocess.form.stored else DENSE_BATCH_VALUES
        rows = min(values // len(preprocess.mean), loaded.most_rows or _MOST_ROWS)
        self.batch_rows = max(rows, self.least_rows)
        self.outputs: Outputs = "logits"
        weight = next(loaded.module.parameters(), None)
        double = (loaded.dtype if weight is None else weight.dtype) == torch.float64
        self.precision = torch.float64 if double else torch.float32
        self.identity, self.arch = loaded.identity, loaded.arch
        self.swaps = False  # its two columns

    def extra_repr(self) -> str:
        return f"{self.input_dtype}, {self.outputs}, {self.swaps}, {self.identity}"

    @torch.no_grad()
    def answers(self, x: Tensor) -> Tensor:
        """The model's own answers to raw rows: (n, d) -> (n, K). K may be 1."""
        return torch.cat([self._answer(batch) for batch in x.split(self.batch_rows)])

    def forward(self, x: Tensor) -> Tensor:
        logits = as_logits(self.answers(x), self.outputs)
        return logits.flip(1) if self.swaps else logits

    def _answer(self, x: Tensor) -> Tensor:
        rows, batch = len(x), self.preprocess(x)
        if rows < self.least_rows:
            filler = batch[-1:] if rows else batch.new_zeros(1, *batch.shape[1:])
            batch = torch.cat([batch, filler.expand(self.least_rows - rows, *batch.shape[1:])])
        if not self.input_dtype.is_floating_point:
            limits = torch.iinfo(self.input_dtype)
            batch = batch.round().clamp(limits.min, limits.max)
        # A copy, since a model may work in place.
        answer = scores(self.model(batch.to(self.input_dtype, copy=True)))
        if len(batch) == 1 and answer.ndim < 2:  # squeeze() takes a lone row's axis too
            answer = answer.reshape(1, -1)
        if answer.shape[:1] != batch.shape[:1] or sum(size > 1 for size in answer.shape[1:]) > 1:
            raise ValueError(f"it answers {len(batch)} rows with the shape {tuple(answer.shape)}")
        return answer.reshape(len(batch), -1)[:rows]
