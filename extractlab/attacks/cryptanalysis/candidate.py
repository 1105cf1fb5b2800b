"""A network placed in the attack's frame, so that it can be compared with the victim."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from extractlab.attacks.cryptanalysis.arrays import Draws, dot, unit
from extractlab.attacks.cryptanalysis.boundary import BoundaryPoints, random_points
from extractlab.attacks.cryptanalysis.frame import Frame, magnitude
from extractlab.attacks.cryptanalysis.network import Network

ROUGH = (
    1e-4  # bisection to here nearly always ends in the right linear region, where one Newton step is exact
)
CHUNK = 2048  # boundary points at a time, which bounds the memory on large inputs


@dataclass(frozen=True)
class Copy:
    network: Network
    frame: Frame
    basis: Tensor  # (d, r)

    def __call__(self, points: Tensor) -> Tensor:
        return self.network.logits(points @ self.basis).argmax(1)

    def boundary(self, count: int, scales: Sequence[float], draws: Draws) -> BoundaryPoints:
        """Up to `count` random points of the copy's own boundary, each with its normal. They cost no
        query."""
        parts: list[BoundaryPoints] = []
        for start in range(0, max(count, 1), CHUNK):
            wanted = min(CHUNK, max(count - start, 1))
            parts.append(self._boundary(wanted, scales, draws))
            if 2 * len(parts[-1]) < wanted:  # the copy is all but constant, and more draws would not help
                break
        return BoundaryPoints.join(parts)[:count]

    def export(self) -> nn.Sequential:
        samples = self.frame.sample(256, (1.0, 3.0), Draws(0, device=self.basis.device))
        return self.network.export(self.frame, self.basis, samples @ self.basis)

    def _boundary(self, count: int, scales: Sequence[float], draws: Draws) -> BoundaryPoints:
        rough = random_points(self, self.frame, count, scales, ROUGH, draws)
        trace = self.network.trace(rough.point @ self.basis, rough.classes)
        normal = unit(trace.gradient) @ self.basis.T
        # Along the chord, which stays inside the box.
        points = rough.point - (trace.distance() / dot(normal, rough.across))[:, None] * rough.across
        size = magnitude(points)
        step = 1e-10 * size[:, None] * normal
        sides = torch.stack([self(points - step), self(points + step)], 1)
        return BoundaryPoints(points, normal, rough.classes)[(sides == rough.classes).all(1)]
