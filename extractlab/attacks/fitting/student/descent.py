"""Gradient descent on the answers, with a penalty that makes spare units vanish."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol, Self

import torch
from torch import Tensor

from extractlab.attacks.fitting.student.convolutions import height_above
from extractlab.attacks.fitting.student.network import FIRST_LENGTH, Network
from extractlab.attacks.soap import Soap
from extractlab.models.descent import cosine, minimise
from extractlab.models.training import one_thread

WARM_UP = 0.03  # of the steps
BALANCING_PASSES, LARGEST_LOG_GAIN = 6, 7.0
STEPS_PER_CLAMP = 10
THREADS_ABOVE = 50_000  # weights. With fewer, threads only wait for each other
LARGEST_SIDE = 400  # of a matrix that SOAP turns. A longer one would take most of a step's time
FULL_RATE_WEIGHT = 0.25  # in root mean square: the size of weights that move at the full rate
MEASURED_ROWS = 256  # on which the features of convolutions are looked at


@dataclass(frozen=True)
class Descent:
    """One run of SOAP."""

    steps: int
    batch: int
    rate: float
    lasso: float  # the weight of the group lasso on each unit's weights in and out
    sharpest: float = math.inf  # the largest spread of a smooth unit's pre-activation
    least_off: float = 0.0  # the share of places at which a channel that feeds a convolution must be off


class Lessons(Protocol):
    """Points, and what a student's logits on them should be."""

    @property
    def x(self) -> Tensor: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: Tensor, /) -> Self: ...
    def to(self, precision: torch.dtype, /) -> Self: ...
    def error(self, logits: Tensor, /) -> Tensor: ...


FurtherError = Callable[[Network], Tensor] | None


def descend(
    network: Network,
    answers: Lessons,
    descent: Descent,
    source: torch.Generator,
    further: FurtherError = None,
) -> Network:
    """The network after the `descent` on its error on the `answers` and any `further` one, in float32."""
    with one_thread() if network.parameters < THREADS_ABOVE else nullcontext():
        return _descend(network.to(torch.float32), answers, descent, source, further)


def _descend(
    network: Network, answers: Lessons, descent: Descent, source: torch.Generator, further: FurtherError
) -> Network:
    # The lasso would make smooth units bend less sharply. So each gets a gain that is learnt free of it.
    log_gains = balancing(network) if network.activation.smooth else []
    network = network.with_gains([(-each).exp() for each in log_gains])
    # The features of convolutions are mostly positive, so a step would move a dense unit's mean far more
    # than its spread. Their weights are therefore learnt on the features less their means.
    means = network.trace(answers.x[-MEASURED_ROWS:])[0][0].mean(dim=0) if network.convolutions else None
    network = _less(network, None if means is None else -means)
    network = network.with_matrices([each.clone().requires_grad_() for each in network.matrices])
    learnt = [*network.matrices, *(each.requires_grad_() for each in log_gains)]
    answers = answers.to(torch.float32)
    steps, drawn = descent.steps, descent.batch if len(answers) > descent.batch else 0

    def error_and_values(batch: Tensor) -> Sequence[Tensor]:
        """On the answers at the indices `batch`, or on all of them if it is empty."""
        rows = answers[batch] if len(batch) else answers
        _, values = _less(network, means).trace(rows.x, [each.exp() for each in log_gains])
        error = rows.error(values[-1])
        return error + further(network) if further else error, *values[: len(log_gains)]

    def add_lasso(gradients: Sequence[Tensor]) -> None:
        _add_lasso(network, network.with_matrices(gradients[: len(network.matrices)]), descent.lasso)

    def keep_limits(step: int, outputs: Sequence[Tensor]) -> None:
        if step % STEPS_PER_CLAMP == 0:
            for gain, z in zip(log_gains, outputs[1:], strict=True):
                gain.detach().clamp_(max=(descent.sharpest / z.std(dim=0, correction=0)).log())
            if descent.least_off:
                _lower_biases(network, answers.x[-MEASURED_ROWS:], descent.least_off)

    minimise(
        error_and_values,
        Soap(learnt, LARGEST_SIDE, _rate_shares(network, learnt)),
        (
            [torch.randint(len(answers), (drawn,), generator=source).to(answers.x.device)]
            for _ in range(steps)
        ),
        lambda step: descent.rate * cosine(step, steps) * min(1.0, (step + 1) / (WARM_UP * steps)),
        add_penalty=add_lasso,
        after_step=keep_limits,
        replay=answers.x.is_cuda,
    )
    return _less(network, means).with_gains([each.exp() for each in log_gains]).to(torch.float32)


def _rate_shares(network: Network, learnt: Sequence[Tensor]) -> list[float]:
    """With convolutions, each layer moves in proportion to its weights.

    At one rate for all, either the kernels stand still or the dense units die.
    """
    sizes = {id(each): float(each.detach()[:-1].square().mean().sqrt()) for each in network.chain}
    shares = [sizes.get(id(each), FULL_RATE_WEIGHT) / FULL_RATE_WEIGHT for each in learnt]
    return shares if network.convolutions else []


def _less(network: Network, means: Tensor | None) -> Network:
    """The network whose dense layers read their inputs less any `means`."""
    if means is None:
        return network
    weight, bias = network.layers[0].split([len(means), 1])
    return network.with_layers([torch.cat([weight, bias - means @ weight]), *network.layers[1:]])


@torch.no_grad()
def _lower_biases(network: Network, x: Tensor, least_off: float) -> None:
    """Allow no constant channel before a convolution.

    With the padding, it would switch whole places of that one on and off, which mimics the victim's bends
    well enough to hide them.
    """
    if convolutions := network.convolutions:
        values = convolutions.trace(x, network.activate)[1]
        for kernel, z in zip(convolutions.kernels[:-1], values, strict=False):
            kernel[-1] -= height_above(z, least_off)


@torch.no_grad()
def _add_lasso(network: Network, gradients: Network, lasso: float) -> None:
    """Add the lasso's gradient, by hand since autograd would take a fifth of a step for it."""
    for (before, into), (after, out) in pairwise(zip(network.chain, gradients.chain, strict=True)):
        into[:-1].addcdiv_(before[:-1], _lengths(before[:-1], 0), value=lasso)
        by_unit = after[:-1].reshape(before.shape[1], -1)  # a channel has a row for each place
        out[:-1].add_((by_unit / _lengths(by_unit, 1)).view_as(after[:-1]), alpha=lasso)


def balancing(network: Network) -> list[Tensor]:
    """The logarithms of the gains without which each unit's weights in and out are equally long."""
    logs = [network.layers[0].new_zeros(1, width) for width in network.widths]
    for _ in range(BALANCING_PASSES):
        for depth in range(len(logs)):
            layers = network.with_gains([(-each).exp() for each in logs]).layers
            into, out = _lengths(layers[depth][:-1], 0), _lengths(layers[depth + 1][:-1], 1).T
            logs[depth] = (
                logs[depth] + torch.where(out > 1e-6, (into / out).sqrt(), into / FIRST_LENGTH).log()
            )
            logs[depth] = logs[depth].clamp(-LARGEST_LOG_GAIN, LARGEST_LOG_GAIN)
    return logs


def _lengths(weight: Tensor, dim: int) -> Tensor:
    return weight.square().sum(dim=dim, keepdim=True).add_(1e-20).sqrt_()
