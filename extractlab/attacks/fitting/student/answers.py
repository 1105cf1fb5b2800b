"""What a student is fitted to: the logarithms of served probabilities, or labels."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from extractlab.attacks.fitting.clean import grid_step

# An entry's weight falls once its rounding is this large in log-units, which is about a good fit's error.
TOLERATED_ROUNDING = 0.01
SMALLEST = 1e-300  # below it, float64 itself loses digits
LEAST_LOGIT = -30.0  # below the top one. Lower ones would give denormal gradients, which are slow
# Of an interval, the share in its middle in which a logit counts as right. Aiming within it leaves a margin.
INSIDE = 0.8


@dataclass(frozen=True)
class Logits:
    """n points, and what the victim's logits on them must be, up to a shift of each row."""

    x: Tensor  # (n, d), float32
    logs: Tensor  # (n, K) in units of the output scale; for a served 0, the most that it can be
    weights: Tensor | None = None  # (n, K), 0 for a served 0. None if every entry is precise
    leeway: float = 0.0  # of coarse scores: how far each margin to the top class may be off either way

    @classmethod
    def of(cls, x: Tensor, served: Tensor, output_scale: float) -> "Logits":
        """Where zeros were served, the smallest other value tells how coarsely all were rounded."""
        if (known := served > SMALLEST).all():
            logs = served.log()
            centred = logs - logs.mean(dim=1, keepdim=True)
            return cls(x, centred / output_scale, leeway=grid_step(served) / 2 / output_scale)
        smallest, counts = torch.where(known, served, 1.0).amin(dim=1, keepdim=True), known.sum(dim=1)
        step = smallest.min()
        rounding = step / 12**0.5 / served.clamp(min=step)
        # A top-k's values are not rounded, and its zeros may be large.
        if counts.min() == counts.max():
            rounding, bound = 0 * rounding, smallest.clamp(max=0.5)
        else:
            bound = smallest if (counts == counts.max()).double().mean() > 0.9 else step / 2
        weights = known / (1 + (rounding / TOLERATED_ROUNDING).square()).sqrt()
        return cls(x, torch.where(known, served, bound).log() / output_scale, weights)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> "Logits":
        weights = None if self.weights is None else _taken(self.weights, rows)
        return Logits(_taken(self.x, rows), _taken(self.logs, rows), weights, self.leeway)

    def to(self, where: torch.device | torch.dtype | str) -> "Logits":
        x = self.x if isinstance(where, torch.dtype) else self.x.to(where)
        weights = None if self.weights is None else self.weights.to(where)
        return replace(self, x=x, logs=self.logs.to(where), weights=weights)

    def residuals(self, logits: Tensor) -> Tensor:
        """How far `logits`, (n, K), are off after the best shift. Below a bound they are not off at all."""
        apart = logits - self.logs
        if self.leeway:
            top = self.logs.argmax(dim=1, keepdim=True)
            return softshrink(apart - apart.gather(1, top), INSIDE * self.leeway)
        if self.weights is None:
            return apart - apart.mean(dim=1, keepdim=True)
        squares = self.weights.square()
        apart = apart - (squares * apart).sum(dim=1, keepdim=True) / squares.sum(dim=1, keepdim=True)
        return torch.where(
            self.weights > 0, self.weights * apart, apart.relu() * self.weights.amax(dim=1, keepdim=True)
        )

    def typical_error(self, residuals: Tensor) -> float:
        """How far off the logits with these `residuals`, (n, K), are as a rule.

        One that is off by e leaves its interval with a chance of e / (2 leeway), by e / 2 on average.
        """
        if not self.leeway:
            return float(residuals.norm(dim=1).mean()) / residuals.shape[1] ** 0.5
        outside = float(softshrink(residuals, (1 - INSIDE) * self.leeway).abs().mean())
        return max(outside, (4 * self.leeway * outside) ** 0.5)

    def worst(self, logits: Tensor) -> float:
        return float(self.residuals(logits).abs().max())

    def error(self, logits: Tensor) -> Tensor:
        """The mean over rows of their root mean square residual.

        Unlike a square, its gradient does not fade as the fit improves,
        and a few wrong answers cannot sway it.
        """
        return self.residuals(logits).norm(dim=1).mean() / logits.shape[1] ** 0.5


@dataclass(frozen=True)
class Labels:
    """n points and their labels, which are taken to follow the softmax of the logits times `sharpness`."""

    x: Tensor  # (n, d), float32
    y: Tensor  # (n,)
    sharpness: float

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> "Labels":
        return Labels(_taken(self.x, rows), _taken(self.y, rows), self.sharpness)

    def to(self, _precision: torch.dtype) -> "Labels":
        return self

    def error(self, logits: Tensor) -> Tensor:
        """The cross-entropy, in the logits' own units, so that its gradient keeps its size."""
        # Transposed, because along short rows a softmax is several times slower.
        behind = (logits - logits.gather(1, self.y[:, None])).T.contiguous() * self.sharpness
        return behind.clamp(min=LEAST_LOGIT).logsumexp(dim=0).mean() / self.sharpness


def _taken(values: Tensor, rows: Tensor | slice) -> Tensor:
    """`values[rows]`, which for a tensor of indices takes several times as long."""
    return values[rows] if isinstance(rows, slice) else values.index_select(0, rows)
