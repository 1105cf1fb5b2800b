"""What has been read from the dual points so far."""

from dataclasses import dataclass, replace
from itertools import takewhile

from torch import Tensor

from extractlab.attacks.cryptanalysis.guide import Guide
from extractlab.attacks.cryptanalysis.network import Network
from extractlab.attacks.cryptanalysis.prefix import Layer, Prefix
from extractlab.attacks.cryptanalysis.rows import Rows

# Walkers look for a normal behind a layer first only if the layer is known on this share of the boundary.
TRUSTED = 0.85


@dataclass(frozen=True)
class Memo:
    """What the next round is told of a layer."""

    members: tuple[Tensor, ...]  # the duals of each row, then of each tentative one
    signs: Tensor
    settled: bool  # hardly a normal is unexplained, so there is no need to look for more rows
    stable: bool  # some round added no frequent neuron, so what the layer still lacks will be slow to come


@dataclass(frozen=True)
class Level:
    """One hidden layer, and how it was found."""

    layer: Layer
    memo: Memo
    rows: Rows  # as the duals alone give them: unsigned, and with the tentative ones last
    complete: bool  # the normals show that no neuron is missing
    coverage: float  # the share of all segments at which this layer and those below are known


@dataclass(frozen=True)
class Geometry:
    levels: tuple[Level, ...] = ()
    slope: float = 0.0
    head: Tensor | None = None  # (K, m + 1), once the last hidden layer has been reached
    fit: float = 0.0  # the share of all segments that the head reproduces
    loose: Tensor | None = None  # the numbers of the duals that no row explains
    rough: "Geometry | None" = None  # without a head: the leading layers that come closest to having one

    @property
    def prefix(self) -> Prefix:
        return Prefix(tuple(level.layer for level in self.levels), self.slope)

    @property
    def memos(self) -> tuple[Memo, ...]:
        return tuple(level.memo for level in self.levels)

    @property
    def score(self) -> float:
        """Grows by at least 1 with every neuron found, and also as rows are filled in."""
        return sum(level.layer.switching * (1 + level.coverage) for level in self.levels) + 20 * self.fit

    def with_level(self, level: Level) -> "Geometry":
        return replace(self, levels=(*self.levels, level))

    def whole_levels(self, coverage: float) -> tuple[Level, ...]:
        """The leading layers that are complete, and known on this share of the boundary."""
        return tuple(takewhile(lambda level: level.complete and level.coverage >= coverage, self.levels))

    def stuck_level(self, coverage: float) -> Level | None:
        """The next layer after those, if its rows are known as widely and what it lacks will not come."""
        rest = self.levels[len(self.whole_levels(coverage)) :]
        return rest[0] if rest and rest[0].memo.stable and rest[0].coverage >= coverage else None

    def network(self) -> Network | None:
        if self.head is None:
            return None
        layers = [level.layer for level in self.levels]
        return Network(
            (*(x.rows for x in layers), self.head), tuple(x.persistent for x in layers), self.slope
        )

    def guide(self) -> Guide:
        tentative = tuple(level.rows.layer.rows[level.layer.switching :] for level in self.levels)
        return Guide(self.prefix, tentative, len(self.whole_levels(TRUSTED))).to("cpu")
