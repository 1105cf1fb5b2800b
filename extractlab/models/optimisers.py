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
