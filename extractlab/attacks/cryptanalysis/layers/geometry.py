"""The layers that have been recovered from the dual points so far."""

from dataclasses import dataclass, replace
from itertools import takewhile

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.boundary.known_neurons import KnownNeurons
from extractlab.attacks.cryptanalysis.prefix import EstimatedLayer, Prefix
from extractlab.attacks.cryptanalysis.reconstruction.network import SubspaceNetwork
from extractlab.attacks.cryptanalysis.settings import WalkSettings
from extractlab.attacks.cryptanalysis.signatures.rows import LayerRows

UNSEEN = 0.05  # the error of a weight, in a row of gradient 1
WIDE, PARTIAL_ROW = 48, 0.6


@dataclass(frozen=True)
class LayerCache:
    """What one round keeps of a layer, for the next round to start from."""

    members: tuple[Tensor, ...]  # the duals of each row, then of each tentative one
    signs: Tensor
    settled: bool  # hardly a normal is unexplained, so there is no need to look for more rows
    stable: bool  # some round added no frequent neuron, so what the layer still lacks will be slow to come
    proven: Tensor | None = None  # the signs that the next layer has shown, with 0 for any other


@dataclass(frozen=True)
class HiddenLayer:
    """One hidden layer, and how it was found."""

    layer: EstimatedLayer
    cache: LayerCache
    rows: LayerRows  # as the duals alone give them: unsigned, and with the tentative ones last
    complete: bool  # the normals show that no neuron is missing
    coverage: float  # the share of all segments at which this layer and those below are known

    def errors(self) -> Tensor:
        """How far off each weight of `layer` may be: (n, m + 1). A span's are taken to be unknown."""
        rows = self.rows.first(self.layer.switching)
        errors = rows.layer.spread.norm(dim=2) * rows.strength[:, None]
        return torch.nn.functional.pad(errors, (0, 0, 0, self.layer.persistent), value=1.0)


@dataclass(frozen=True)
class Geometry:
    """The hidden layers recovered in one round and, if they are all there, the output layer."""

    hidden_layers: tuple[HiddenLayer, ...] = ()
    slope: float = 0.0
    head: Tensor | None = None  # (K, m + 1), once the last hidden layer has been reached
    fit: float = 0.0  # the share of all segments that the head reproduces
    unexplained: Tensor | None = None  # the numbers of the duals that no row explains
    rough: "Geometry | None" = None  # without a head: the leading layers that come closest to having one

    @property
    def prefix(self) -> Prefix:
        return Prefix(tuple(hidden.layer for hidden in self.hidden_layers), self.slope)

    @property
    def caches(self) -> tuple[LayerCache, ...]:
        return tuple(hidden.cache for hidden in self.hidden_layers)

    @property
    def widest(self) -> int:
        return max((hidden.layer.switching for hidden in self.hidden_layers), default=0)

    @property
    def partial_rows(self) -> int:
        """How many rows have a weight that no dual has shown."""
        errors = (hidden.errors()[: hidden.layer.switching] for hidden in self.hidden_layers)
        return sum(int((each > UNSEEN).any(1).sum()) for each in errors)

    @property
    def score(self) -> float:
        """A measure of progress, which grows by at least 1 with every neuron, and as rows are filled in."""
        rows = sum(hidden.layer.switching * (1 + hidden.coverage) for hidden in self.hidden_layers)
        # In a wide layer, one row's last weights hardly move the coverage.
        return rows + 20 * self.fit - (PARTIAL_ROW * self.partial_rows if self.widest > WIDE else 0)

    def with_layer(self, hidden: HiddenLayer) -> "Geometry":
        return replace(self, hidden_layers=(*self.hidden_layers, hidden))

    def complete_layers(self, coverage: float) -> tuple[HiddenLayer, ...]:
        """The leading layers that are complete, and known on this share of the boundary."""
        return tuple(
            takewhile(lambda hidden: hidden.complete and hidden.coverage >= coverage, self.hidden_layers)
        )

    def stuck_layer(self, coverage: float) -> HiddenLayer | None:
        """The first incomplete layer, if it is known on this share of the boundary and gains no more."""
        rest = self.hidden_layers[len(self.complete_layers(coverage)) :]
        return rest[0] if rest and rest[0].cache.stable and rest[0].coverage >= coverage else None

    def network(self) -> SubspaceNetwork | None:
        """The whole network, or None without an output layer."""
        if self.head is None:
            return None
        layers = [hidden.layer for hidden in self.hidden_layers]
        return SubspaceNetwork(
            (*(x.rows for x in layers), self.head), tuple(x.persistent for x in layers), self.slope
        )

    def known_neurons(self, settings: WalkSettings) -> KnownNeurons:
        """What the next round's walkers are told of these layers."""
        tentative = tuple(hidden.rows.layer.rows[hidden.layer.switching :] for hidden in self.hidden_layers)
        prefix = Prefix(tuple(hidden.layer.without_errors() for hidden in self.hidden_layers), self.slope)
        return KnownNeurons(prefix, tentative, len(self.complete_layers(settings.trusted_coverage)))
