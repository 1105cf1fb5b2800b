"""The SOAP optimiser, which fits networks to points on a decision boundary. PyTorch does not have it."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Soap:
    """Adam in the left and right eigenvectors of each matrix's gradients. It fits far closer than Adam does.

    Its averages start at zero, which makes the first steps large: warm the rate up.
    """

    MOMENTUM, MEMORY = 0.95, 0.99
    STEPS_PER_BASIS = 40

    def __init__(self, matrices: Iterable[Tensor]) -> None:
        self._matrices, self._steps = list(matrices), 0
        self._means = [torch.zeros_like(each) for each in self._matrices]
        self._squares = [torch.zeros_like(each) for each in self._matrices]
        self._grams = [[each.new_zeros(n, n) for n in each.shape] for each in self._matrices]
        self._bases: list[list[Tensor]] = [[] for _ in self._matrices]

    def step(self, loss: Tensor, rate: float) -> None:
        for index, gradient in enumerate(torch.autograd.grad(loss, self._matrices)):
            for gram, side in zip(self._grams[index], (gradient, gradient.T), strict=True):
                gram.addmm_(side, side.T, beta=self.MEMORY, alpha=1 - self.MEMORY)
            if self._steps < 3 or self._steps % self.STEPS_PER_BASIS == 0:
                self._bases[index] = [_eigenvectors(gram) for gram in self._grams[index]]
                # The averages of a unit that is always off would decay into denormal numbers, which are slow.
                for average in (*self._grams[index], self._means[index], self._squares[index]):
                    average[average.abs() < 1e-25] = 0
            left, right = self._bases[index]
            mean = self._means[index].lerp_(gradient, 1 - self.MOMENTUM)
            spread = self._squares[index].lerp_((left.T @ gradient @ right).square(), 1 - self.MEMORY).sqrt()
            # Where there is no gradient, its rounding must not count as one.
            turned = (left.T @ mean @ right) / (spread + 1e-6 * spread.max() + 1e-20)
            self._matrices[index].detach().addmm_(left @ turned.clamp(-1, 1), right.T, alpha=-rate)
        self._steps += 1


def _eigenvectors(gram: Tensor) -> Tensor:
    """Entries that are zero but for rounding are made so, or their products would be denormal."""
    return torch.nn.functional.hardshrink(torch.linalg.eigh(gram.double()).eigenvectors, 1e-7).to(gram)
