"""The SOAP optimiser, which fits networks to points on a decision boundary. PyTorch does not have it."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


class Soap:
    """Adam in the left and right eigenvectors of each matrix's gradients. It fits far closer than Adam does.

    Its averages start at zero, which makes the first steps large: warm the rate up.
    """

    MOMENTUM, MEMORY = 0.95, 0.99
    STEPS_PER_BASIS = 40

    def __init__(
        self, matrices: Iterable[Tensor], largest_side: float = math.inf, shares: Sequence[float] = ()
    ) -> None:
        """A matrix is not turned on a side that is longer than `largest_side`.

        With `shares`, each matrix moves at its own share of the rate.
        """
        self.parameters, self._steps = list(matrices), 0
        self._shares = shares or [1.0] * len(self.parameters)
        self._means = [torch.zeros_like(each) for each in self.parameters]
        self._squares = [torch.zeros_like(each) for each in self.parameters]
        self._grams = [
            {side: each.new_zeros(n, n) for side, n in enumerate(each.shape) if n <= largest_side}
            for each in self.parameters
        ]
        self._bases: list[dict[int, Tensor]] = [{} for _ in self.parameters]

    def apply(self, gradients: Sequence[Tensor], rate: float) -> None:
        for index, gradient in enumerate(gradients):
            grams = self._grams[index]
            for side, gram in grams.items():
                rows = gradient.T if side else gradient
                gram.addmm_(rows, rows.T, beta=self.MEMORY, alpha=1 - self.MEMORY)
            if self._steps < 3 or self._steps % self.STEPS_PER_BASIS == 0:
                self._bases[index] = {side: _eigenvectors(gram) for side, gram in grams.items()}
                # The averages of a unit that is always off would decay into denormal numbers, which are slow.
                for average in (*grams.values(), self._means[index], self._squares[index]):
                    average[average.abs() < 1e-25] = 0
            left, right = self._bases[index].get(0), self._bases[index].get(1)
            mean = self._means[index].lerp_(gradient, 1 - self.MOMENTUM)
            spread = (
                self._squares[index].lerp_(_turned(gradient, left, right).square(), 1 - self.MEMORY).sqrt()
            )
            # Where there is no gradient, its rounding must not count as one.
            move = (_turned(mean, left, right) / (spread + 1e-6 * spread.max() + 1e-20)).clamp_(-1, 1)
            move = move if left is None else left @ move
            if right is None:
                self.parameters[index].sub_(move, alpha=rate * self._shares[index])
            else:
                self.parameters[index].addmm_(move, right.T, alpha=-rate * self._shares[index])
        self._steps += 1


def _turned(matrix: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    matrix = matrix if left is None else left.T @ matrix
    return matrix if right is None else matrix @ right


def _eigenvectors(gram: Tensor) -> Tensor:
    """Entries that are zero but for rounding are made so, or their products would be denormal."""
    return torch.nn.functional.hardshrink(torch.linalg.eigh(gram.double()).eigenvectors, 1e-7).to(gram)
