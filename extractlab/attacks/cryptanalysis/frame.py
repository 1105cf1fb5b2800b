"""The attack's coordinates: every feature centred and scaled, so that one step size suits them all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws

# Searches start this share of the box's width away from its walls, to leave room for their probes.
WALL_MARGIN = 0.02
# A feature whose spread is under this share of its size is constant: the rest is rounding.
CONSTANT = 1e-12
# Example rows are jittered by this many spreads, so that no two draws are the same point.
JITTER = 0.3


@dataclass(frozen=True)
class Frame:
    """Maps a point z of the attack to the victim's input x = centre + scale * z. Fields are (d,)."""

    centre: Tensor
    scale: Tensor
    low: Tensor | None  # the box, in the victim's units
    high: Tensor | None
    examples: Tensor | None  # (n, d), in the attack's units

    @classmethod
    def around(cls, dim: int, inputs: Tensor | None, box: tuple[Tensor, Tensor] | None) -> "Frame":
        """Centre on the example rows, else on the box, else on N(0, 1)."""
        centre, scale = torch.zeros(dim, dtype=torch.float64), torch.ones(dim, dtype=torch.float64)
        low, high = box or (None, None)
        if low is not None and high is not None:
            centre, scale = (low + high) / 2, torch.where(high > low, (high - low) / 12**0.5, 1.0)
        if inputs is None:
            return cls(centre, scale, low, high, None)
        centre, spread = inputs.mean(0), inputs.std(0, correction=0)
        varies = spread > CONSTANT * centre.abs()
        if box is not None:
            # A pixel that is almost always 0 still has the whole box open to it.
            scale = torch.maximum(spread, scale / 2)
        elif varies.any():
            scale = torch.where(varies, spread, torch.maximum(spread[varies].median(), centre.abs() / 10))
        return cls(centre, scale, low, high, (inputs - centre) / scale)

    @property
    def dim(self) -> int:
        return len(self.centre)

    def to(self, device: torch.device | str) -> "Frame":
        return replace(self, **{name: t.to(device) for name, t in vars(self).items() if t is not None})

    def inputs(self, points: Tensor) -> Tensor:
        """The victim's inputs for `points`. The clamp is what keeps every query inside the box."""
        inputs = torch.addcmul(self.centre, points, self.scale)
        return inputs if self.low is None else inputs.clamp_(self.low, self.high)

    def clip(self, points: Tensor) -> Tensor:
        """Where the queries for `points` really land."""
        return points if self.low is None else points.clamp(*self._walls(0.0))

    def reference(self, count: int, draws: Draws) -> Tensor:
        """The random inputs on which agreement is measured: uniform in a box, else Gaussian."""
        if self.low is None:
            return draws.normal(count, self.dim)
        low, high = self._walls(0.0)
        return low + (high - low) * draws.uniform(count, self.dim)

    def sample(self, count: int, scales: Sequence[float], draws: Draws) -> Tensor:
        """Draw (count, d) points to search from. Row i lies at scales[i % len(scales)] times the spread."""
        spread = self.centre.new_tensor(scales).repeat(count // len(scales) + 1)[:count, None]
        noise = draws.normal(count, self.dim)
        points = spread * noise
        if self.examples is not None:
            near = self.examples[draws.integers(len(self.examples), count)] + JITTER * noise
            points = torch.where(draws.uniform(count, 1) < 1 / 3, spread * near, points)
        if self.low is None:
            return points
        low, high = self._walls(WALL_MARGIN)
        points = torch.where(spread * draws.uniform(count, 1) < 0.5, self.reference(count, draws), points)
        # Walls differ from point to point, so that no two points share a coordinate.
        inset = 2 * WALL_MARGIN * (high - low) * draws.uniform(count, self.dim)
        return points.clamp(low + inset, high - inset)

    def inward(self, points: Tensor, headings: Tensor) -> Tensor:
        """The headings, reflected off the walls that the points are close to."""
        if self.low is None:
            return headings
        low, high = self._walls(4 * WALL_MARGIN)
        return torch.where(
            points < low, headings.abs(), torch.where(points > high, -headings.abs(), headings)
        )

    def room(self, points: Tensor, directions: Tensor) -> Tensor:
        """How far each point can go along its direction and stay clear of the walls: (n,)."""
        if self.low is None:
            return torch.full_like(points[:, 0], torch.inf)
        low, high = self._walls(WALL_MARGIN / 2)
        gaps = torch.where(directions > 0, high - points, points - low).clamp_min(0)
        # A feature that the box pins to one value is clamped, and the victim sees no step along it.
        return torch.where((high > low) & (directions != 0), gaps / directions.abs(), torch.inf).amin(1)

    def _walls(self, margin: float) -> tuple[Tensor, Tensor]:
        assert self.low is not None and self.high is not None
        low, high = (self.low - self.centre) / self.scale, (self.high - self.centre) / self.scale
        return low + margin * (high - low), high - margin * (high - low)


def magnitude(points: Tensor) -> Tensor:
    """The length scale at each point. Far out, linear regions and rounding errors grow with it."""
    return (points.norm(dim=-1) / points.shape[-1] ** 0.5).clamp_min(1.0)
