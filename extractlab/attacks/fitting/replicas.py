"""Finds the victim's activation, depth and kind of layers, by fitting a replica of each for a short while."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from extractlab.attacks.fitting.settings import ProbabilitySettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.fitting.student.answers import Logits
from extractlab.attacks.fitting.student.descent import Descent, balancing, descend
from extractlab.attacks.fitting.student.network import FIRST_SLOPE, Activation, Network
from extractlab.executor import Executor, Role
from extractlab.models.architectures.stages import ConvStage, Shape
from extractlab.seeds import generator

REPLICA = Role("fitting replica")
# The two usual ways in which small networks halve a picture, twice: by pooling, and by stride.
CONVOLUTIONS = (
    (ConvStage(16, (3, 3), padding=(1, 1), pooling=2), ConvStage(32, (3, 3), padding=(1, 1), pooling=2)),
    (ConvStage(16, (4, 4), (2, 2), (1, 1)), ConvStage(32, (4, 4), (2, 2), (1, 1))),
)
SMALLEST_PICTURE = 12  # pixels along a side. Dense layers fit smaller ones as cheaply
# The spread of a pre-activation, for a unit that was a ReLU. One that starts too sharp stays so.
SOFT = {Activation.GELU: 2.0, Activation.SILU: 3.0}
SILU_PER_GELU = 1.702  # the gain at which they are most alike


@dataclass(frozen=True)
class Replica:
    """A network to train for a short while."""

    network: Network
    descent: Descent
    seed: int


class Trained(NamedTuple):
    error: float  # on answers that it has not seen
    network: Network


@dataclass(frozen=True)
class Search:
    """Replicas that learn from the `old` answers, and are judged on the `new`."""

    old: Logits
    new: Logits
    space: InputSpace
    descent: Descent  # for those that start from the student's weights
    settings: ProbabilitySettings
    seed: int
    executor: Executor

    def best_activation(self, current: Network, fresh_steps: int) -> Trained:
        """The best that the `current` weights suit, or of the others after any `fresh_steps`."""
        alike = [
            each
            for each in Activation
            if (each is Activation.TANH) == (current.activation is Activation.TANH)
        ]
        replicas = [Replica(_converted(current, each, self.old.x), self.descent, self.seed) for each in alike]
        shallower = replace(current.shape, widths=current.widths[:-1])
        for each in (Activation.GELU, Activation.TANH) if fresh_steps else ():
            if each not in alike:
                replicas.append(self._fresh(current.shape, each, fresh_steps))
            # A smooth layer cannot pass its inputs on, so a student that is too deep stays a little off.
            if shallower.widths and float(self.new.error(current(self.new.x))) < self.settings.poor_error:
                replicas.append(self._fresh(shallower, each, fresh_steps))
        tried = self._tried(replicas)
        return _winner(tried.pop(alike.index(current.activation)), tried, self.settings.better_activation)

    def best_shape(self, holder: Trained) -> Trained:
        """The best of the shapes next to the `holder`'s."""
        network = holder.network
        tried = self._tried(
            [
                self._fresh(each, network.activation, self.settings.shape_steps)
                for each in self._shapes(network.shape)
            ]
        )
        return _winner(holder, tried, self.settings.better_shape)

    def shallower(self, current: Network, steps: int, below: float) -> Network | None:
        """A network with a layer less, if its error gets `below`. The `current` one would never lose it."""
        shape = Shape((), (max(self.settings.width, max(current.widths)),) * (len(current.widths) - 1))
        ((error, network),) = self._tried([self._fresh(shape, current.activation, steps)])
        return network if error < below else None

    def _shapes(self, shape: Shape) -> list[Shape]:
        depth, width, image = len(shape.widths), self.settings.fresh_width, self.space.image
        width = min(width, max(shape.widths, default=width))
        shapes = [Shape(shape.stages, (width,) * (depth + 1))] if depth < self.settings.most_depth else []
        if image and min(image.height, image.width) >= SMALLEST_PICTURE:
            held = [stage.kernel for stage in shape.stages]
            shapes += (Shape(each, (width,)) for each in CONVOLUTIONS if each[0].kernel not in held)
        return shapes

    def _fresh(self, shape: Shape, activation: Activation, steps: int) -> Replica:
        settings, source = self.settings, generator(self.seed, "weights")
        network = Network.random(self.space, shape, self.old.logs.shape[1], activation, source)
        return Replica(
            network,
            replace(
                self.descent,
                steps=steps,
                rate=settings.rate,
                lasso=min(settings.fresh_lasso, max(self.descent.lasso, settings.fresh_lasso / 5)),
            ),
            self.seed,
        )

    def _tried(self, replicas: list[Replica]) -> list[Trained]:
        return self.executor.map(_fit, (self.old, self.new), replicas, role=REPLICA)


def _winner(holder: Trained, rivals: list[Trained], share: float) -> Trained:
    """A rival must get below that `share` of the holder's error, or chance would keep changing it."""
    rival = min(rivals, key=lambda each: each.error, default=holder)
    return rival if rival.error < share * holder.error else holder


def _converted(network: Network, activation: Activation, x: Tensor) -> Network:
    """About the same function with another activation, on the CPU. Only tanh is unlike the others."""
    network, before = network.to(torch.float32), network.activation
    if activation is before:
        return network.to("cpu")
    if activation in SOFT and before in SOFT:
        gain = SILU_PER_GELU if activation is Activation.SILU else 1 / SILU_PER_GELU
        network = network.with_gains([torch.full_like(layer[:1], gain) for layer in network.layers[:-1]])
    elif activation in SOFT:
        spreads = [z.std(dim=0, keepdim=True, correction=0) for z in network.trace(x[-2000:])[1][:-1]]
        network = network.with_gains([SOFT[activation] / each.clamp(min=1e-3) for each in spreads])
    elif before in SOFT:
        network = network.with_gains([(-each).exp() for each in balancing(network)])
    leak = torch.full((1, 1), FIRST_SLOPE) if activation is Activation.LEAKY_RELU else None
    return replace(network, activation=activation, leak=leak).to("cpu")


def _fit(shared: tuple[Logits, Logits], replica: Replica) -> Trained:
    old, new = shared
    network = descend(
        replica.network.to(old.x.device), old, replica.descent, generator(replica.seed, "batches")
    )
    return Trained(float(new.error(network(new.x)).nan_to_num(nan=math.inf)), network.to("cpu"))
