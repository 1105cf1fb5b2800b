"""PyTorch's update rules, through its functional interface.

Its optimiser classes import its compiler, which costs each new worker the time of several small trials.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd


def cosine(step: int, steps: int) -> float:
    """The share of the full rate at `step`, from 1 at the first towards 0 after the last."""
    return (1 + math.cos(math.pi * step / steps)) / 2


def _gradients(loss: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """They are not left on the parameters, or they would travel with every copy of the network."""
    return list(torch.autograd.grad(loss, parameters))


class Nesterov:
    """SGD with Nesterov momentum."""

    def __init__(self, parameters: Iterable[Tensor], momentum: float, weight_decay: float) -> None:
        self._parameters, self._momentum, self._weight_decay = list(parameters), momentum, weight_decay
        self._velocities: list[Tensor | None] = [None] * len(self._parameters)

    def step(self, loss: Tensor, rate: float) -> None:
        gradients = _gradients(loss, self._parameters)
        with torch.no_grad():
            sgd(
                self._parameters,
                gradients,
                self._velocities,
                foreach=True,
                lr=rate,
                momentum=self._momentum,
                nesterov=self._momentum > 0,
                weight_decay=self._weight_decay,
                dampening=0.0,
                maximize=False,
            )


class Adam:
    """With the defaults of `torch.optim.Adam`."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        self._means = [torch.zeros_like(each) for each in self._parameters]
        self._squares = [torch.zeros_like(each) for each in self._parameters]
        self._steps = [torch.zeros((), dtype=torch.float32, device=each.device) for each in self._parameters]

    def step(self, loss: Tensor, rate: float) -> None:
        # The fused kernel reads a gradient in its parameter's layout.
        gradients = [each.contiguous() for each in _gradients(loss, self._parameters)]
        with torch.no_grad():
            adam(
                self._parameters,
                gradients,
                self._means,
                self._squares,
                [],
                self._steps,
                fused=True,
                lr=rate,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
            )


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
        for index, gradient in enumerate(_gradients(loss, self._matrices)):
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
