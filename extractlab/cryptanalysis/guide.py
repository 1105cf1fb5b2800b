"""What the walkers know of the victim already, and how it makes their normals cheaper."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.cryptanalysis.arrays import identity, unit
from extractlab.cryptanalysis.prefix import Prefix, gains, with_bias

# Directions in which a Jacobian is weaker than this share of its strongest are rounding errors.
RANK_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Hints:
    """For each of n bends, in the subspace's coordinates."""

    gradient: Tensor  # (n, r) of the one known neuron that switched; zero if none did, or several
    space: Tensor  # (n, k, r) orthonormal rows that should span the next normal, padded with zeros


@dataclass(frozen=True)
class Guide:
    """A wrong guide costs queries but no accuracy: every normal that it suggests is checked."""

    prefix: Prefix
    complete: int = 0  # how many leading layers are believed to lack no neuron

    def to(self, device: torch.device | str) -> "Guide":
        return replace(self, prefix=self.prefix.to(device))

    def hints(self, before: Tensor, after: Tensor) -> Hints:
        """What is known of the bends between the points `before` and `after`, both (n, r)."""
        count, rank = after.shape
        values = torch.stack([before, after])
        jacobian = bottleneck = identity(rank, after).expand(count, -1, -1)
        gradient, switches = torch.zeros_like(after), torch.zeros_like(after[:, 0])
        for depth, layer in enumerate(self.prefix.layers):
            values = with_bias(values) @ layer.rows.T
            jacobian = jacobian @ layer.rows[:, :-1].T
            gain = gains(values, layer, self.prefix.slope)
            switched = (gain[0] != gain[1]).double()
            gradient += (jacobian @ switched[:, :, None])[:, :, 0]
            switches += switched.sum(1)
            values, jacobian = values * gain, jacobian * gain[1][:, None]
            if depth < self.complete:
                bottleneck = jacobian
        gradient = unit(gradient) * (switches == 1)[:, None]
        if not self.complete or self.prefix.slope:
            return Hints(gradient, identity(rank, after).expand(count, -1, -1))
        directions, strengths, _ = torch.linalg.svd(bottleneck, full_matrices=False)
        return Hints(gradient, directions.mT * (strengths > RANK_TOLERANCE * strengths[:, :1])[:, :, None])
