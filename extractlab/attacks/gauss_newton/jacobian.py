"""A network's weighted Jacobian. A layer's part of it is, at each point, a pull times the layer's input.

The pull is the gradient of a residual with respect to the layer's pre-activations. A vector of weights holds
the layers one after another, each as (units, inputs).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from extractlab.models.training import one_thread

TILE = 512  # rows and columns of the Jacobian per product, so that only one triangle is computed
SHARED_FROM = 1e10  # points times weights squared, from which on workers share the products: 0.3 seconds

LayerFactors = tuple[Tensor, Tensor]  # its pulls, (n, m, units) for m residuals a point, and its inputs
Compute = Callable[[Callable[..., Tensor], Any, Sequence[Any]], list[Tensor]]  # (function, shared, tasks)


class Jacobian(ABC):
    """J, of the residuals at n points with respect to p weights."""

    places: Tensor | None = None  # (p,): of the fitted weights among all, if some are held fixed

    @abstractmethod
    def times(self, vector: Tensor) -> Tensor:
        """How the residuals change when the weights move by `vector`, (p,)."""

    @abstractmethod
    def transposed(self, residuals: Tensor) -> Tensor:
        """Jᵀ times the `residuals`, (p,)."""

    @abstractmethod
    def parts(self) -> Iterator[list[LayerFactors]]:
        """Every layer's part, for one batch of points after another."""

    @abstractmethod
    def gram(self) -> Tensor:
        """The lower triangle of JᵀJ, (p, p)."""

    @cached_property
    def diagonal(self) -> Tensor:
        """Of JᵀJ, (p,)."""
        total = torch.zeros(())
        for parts in self.parts():
            total = total + torch.cat([(pull.square().sum(1).T @ x.square()).flatten() for pull, x in parts])
        return total if self.places is None else total[self.places]


class PullJacobian(Jacobian):
    """With one residual a point, as on a decision boundary, the pulls are small enough to keep."""

    def __init__(
        self,
        layers: Sequence[tuple[Tensor, Tensor]],
        masks: Sequence[Tensor] | None = None,
        compute: Compute | None = None,
    ) -> None:
        """Each of the `layers` is its pulls, (n, units), and its inputs, (n, inputs).

        `masks`, each (units, inputs), say which weights are fitted. `compute` shares out heavy products.
        """
        # Kept with the points along the rows, which for narrow layers is a third faster.
        self._layers = [(pull.T.contiguous(), x.T.contiguous()) for pull, x in layers]
        self._compute = compute
        self._sizes = [pull.shape[1] * x.shape[1] for pull, x in layers]
        if masks is not None and not all(mask.all() for mask in masks):
            self._layers = [layer for layer, mask in zip(self._layers, masks, strict=True) if mask.any()]
            self._sizes = [mask.numel() for mask in masks if mask.any()]
            (self.places,) = torch.where(torch.cat([mask.flatten() for mask in masks if mask.any()]))

    def times(self, vector: Tensor) -> Tensor:
        if self.places is not None:
            vector = vector.new_zeros(sum(self._sizes)).index_put_((self.places,), vector)
        total = vector.new_zeros(self._layers[0][0].shape[1])
        for (pull, x), change in zip(self._layers, vector.split(self._sizes), strict=True):
            total += (change.view(len(pull), len(x)) @ x).mul_(pull).sum(0)
        return total

    def transposed(self, residuals: Tensor) -> Tensor:
        every = torch.cat([((pull * residuals) @ x.T).flatten() for pull, x in self._layers])
        return every if self.places is None else every[self.places]

    def parts(self) -> Iterator[list[LayerFactors]]:
        yield [(pull.T[:, None], x.T) for pull, x in self._layers]

    def gram(self) -> Tensor:
        pulls, inputs = (torch.cat(side) for side in zip(*self._layers, strict=True))
        units = torch.arange(len(pulls)).split([len(pull) for pull, _ in self._layers])
        features = torch.arange(len(inputs)).split([len(x) for _, x in self._layers])
        pairs = torch.cat(list(map(torch.cartesian_prod, units, features))).to(pulls.device)
        columns = _Columns(pulls, inputs, *(pairs if self.places is None else pairs[self.places]).T)
        size = len(columns.unit)
        bands = [slice(start, min(start + TILE, size)) for start in range(0, size, TILE)]
        tiles = [(rows, others) for index, rows in enumerate(bands) for others in bands[: index + 1]]
        if self._compute and pulls.shape[1] * size**2 > SHARED_FROM:
            products = iter(self._compute(_tile_alone, columns, tiles))
        else:
            products = (_tile(columns, tile) for tile in tiles)
        gram = pulls.new_zeros(size, size)
        for tile, product in zip(tiles, products, strict=True):
            gram[tile] = product
        return gram


@dataclass(frozen=True)
class _Columns:
    """p columns of the Jacobian at n points. Each is one unit's pull times one of its inputs."""

    pulls: Tensor  # (units, n)
    inputs: Tensor  # (features, n)
    unit: Tensor  # (p,)
    feature: Tensor  # (p,)

    def transposed(self, columns: slice, points: slice) -> Tensor:
        return self.pulls[self.unit[columns], points].mul_(self.inputs[self.feature[columns], points])


def _tile(columns: _Columns, tile: tuple[slice, slice]) -> Tensor:
    rows, others = tile
    product = columns.pulls.new_zeros(rows.stop - rows.start, others.stop - others.start)
    for start in range(0, columns.pulls.shape[1], TILE):
        left = columns.transposed(rows, points := slice(start, start + TILE))
        product.addmm_(left, (left if others == rows else columns.transposed(others, points)).T)
    return product


@one_thread()
def _tile_alone(columns: _Columns, tile: tuple[slice, slice]) -> Tensor:
    return _tile(columns, tile)
