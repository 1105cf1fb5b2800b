"""The one loop of gradient descent, and the optimisers that PyTorch has for it.

The optimisers call PyTorch's functional interface. The first use of a torch.optim class imports PyTorch's
compiler, which costs each worker of an audit 1.0 s of processor time. A small student takes 0.2 s.
`python benchmarks/optimisers.py` repeats that measurement.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from extractlab.models.replay import Replayed

Batch = Sequence[Tensor]


class Optimiser(Protocol):
    """A rule that changes `parameters` in place."""

    parameters: list[Tensor]

    def apply(self, gradients: Sequence[Tensor], rate: float) -> None:
        """Take one step against `gradients`, which it may change."""


def minimise(
    loss: Callable[..., Tensor | Sequence[Tensor]],
    optimiser: Optimiser,
    batches: Iterable[Batch],
    rate: Callable[[int], float],
    *,
    add_penalty: Callable[[Sequence[Tensor]], None] | None = None,
    after_step: Callable[[int, Sequence[Tensor]], None] | None = None,
    replay: bool = False,
) -> None:
    """Take one step down `loss(*batch)` for each batch, at the learning rate `rate(step)`, from step 0.

    Several losses in one tensor are summed. `loss` may return further tensors after it, and `after_step` gets
    them all. `add_penalty` adds to the gradients in place. With `replay`, the gradients are computed by
    a CUDA graph, under the conditions of `Replayed`.
    """
    count = len(optimiser.parameters)

    def differentiate(*batch: Tensor) -> Sequence[Tensor]:
        found = loss(*batch)
        outputs = [found] if isinstance(found, Tensor) else found
        # Gradients are not left on the parameters, or they would travel with every copy of the network.
        total = outputs[0].sum() if outputs[0].ndim else outputs[0]
        gradients = torch.autograd.grad(total, optimiser.parameters)
        if add_penalty is not None:
            add_penalty(gradients)
        return *gradients, *(each.detach() for each in outputs)

    differentiated = Replayed(differentiate) if replay else differentiate
    for step, batch in enumerate(batches):
        with torch.enable_grad():
            results = differentiated(*batch)
        with torch.no_grad():
            optimiser.apply(results[:count], rate(step))
        if after_step is not None:
            after_step(step, results[count:])


def cosine(step: int, steps: int) -> float:
    """The share of the full rate at `step`, from 1 at the first towards 0 after the last."""
    return (1 + math.cos(math.pi * step / steps)) / 2


class Nesterov:
    """SGD with Nesterov momentum."""

    def __init__(self, parameters: Iterable[Tensor], momentum: float, weight_decay: float) -> None:
        self.parameters, self._momentum, self._weight_decay = list(parameters), momentum, weight_decay
        self._velocities: list[Tensor | None] = [None] * len(self.parameters)

    def apply(self, gradients: Sequence[Tensor], rate: float) -> None:
        sgd(
            self.parameters,
            list(gradients),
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
    """Adam with PyTorch's default settings."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        self._means = [torch.zeros_like(each) for each in self.parameters]
        self._squares = [torch.zeros_like(each) for each in self.parameters]
        self._steps = [each.new_zeros((), dtype=torch.float32) for each in self.parameters]

    def apply(self, gradients: Sequence[Tensor], rate: float) -> None:
        # The fused kernel reads a gradient in the memory order of its parameter.
        ordered = [
            gradient if gradient.stride() == each.stride() else torch.empty_like(each).copy_(gradient)
            for each, gradient in zip(self.parameters, gradients, strict=True)
        ]
        adam(
            self.parameters,
            ordered,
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
