"""What the fits to probabilities and to labels share: rounds that grow, and a student that follows them.

The wide student and its group lasso follow Martinelli et al., "Expand-and-Cluster".
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from extractlab.attacks.budgets import FIRST, fine_budgets
from extractlab.attacks.fitting.settings import StudentSettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.fitting.student.channels import (
    with_even_kernels,
    with_mirrored_channels,
    with_more_channels,
    without_spare_channels,
)
from extractlab.attacks.fitting.student.descent import balancing
from extractlab.attacks.fitting.student.network import Activation, Network
from extractlab.attacks.fitting.student.pruning import pruned, widened
from extractlab.models.architectures.stages import Shape
from extractlab.seeds import generator

Ask = Callable[[Tensor], Tensor]  # from float64 rows in the victim's units to its answers


class Fit(ABC):
    """A student, and the answers that it has learnt from."""

    def __init__(
        self,
        space: InputSpace,
        seed: int,
        settings: StudentSettings,
        device: str,
        granted: Shape | None = None,
    ) -> None:
        self.granted = granted
        self.space, self.seed, self.device, self._student = space, seed, device, settings
        self.source = generator(seed, "fitting")
        self.network: Network | None = None  # its logits have a spread of about 1
        self.scale = 1.0  # which turns them into log-units
        self.asked = 0
        self.lasso_share = min(1.0, space.dim / settings.lasso_features) ** 0.5
        self.errors: dict[int, float] = {}  # by queries: on a round's answers, before it learnt from them
        self.x = torch.zeros(0, space.dim, device=device)
        self.answers = torch.zeros(0, device=device)  # (n, K) probabilities or (n,) labels

    @abstractmethod
    def learn(self, count: int) -> None:
        """Spend `count` more queries, and fit all the answers."""

    @property
    def error(self) -> float:
        return next(reversed(self.errors.values()), 1.0)

    @property
    def solved(self) -> bool:
        """Whether the student is the victim, for all that new answers show."""
        return False

    @property
    def stalled(self) -> bool:
        """Whether more queries promise little: the victim is of another kind, or its answers are noisy."""
        if self.asked < self._student.fewest_for_stall:
            return False
        return not self.gained(self._student.least_gain, growth=4)

    def gained(self, share: float, growth: float) -> bool:
        """Whether the error fell to that `share` while the queries grew so many times."""
        then = [error for asked, error in self.errors.items() if asked * growth <= self.asked]
        return self.error < share * (then[-1] if then else 1.0)

    def rounds(self, budget: int) -> Iterator[int]:
        """The queries of each round until `budget` have been asked in all. Each is to be learnt in turn."""
        most = max(FIRST, self._student.most_values // self.space.dim // 4)
        for total in (*fine_budgets(max(self.asked, FIRST - 1), budget), budget):
            while total > self.asked:
                yield min(most, total - self.asked)

    def copy(self) -> nn.Sequential:
        """The student for raw rows. Before any answer, it gives the first class."""
        network = self.network or Network.constant(self.space.dim)
        return network.scaled(self.scale).exported(self.space)

    def keep(self, x: Tensor, answers: Tensor) -> None:
        most = self._student.most_values // self.space.dim
        self.answers = torch.cat([self.answers, answers])[-most:] if len(self.x) else answers
        self.x = torch.cat([self.x, x])[-most:]

    def first_network(self, classes: int) -> Network:
        """Two dense layers of ReLU, or the victim's shape with more channels if that is granted."""
        settings = self._student
        shape, activation = Shape((), (settings.width,) * 2), Activation.RELU
        if granted := self.granted:
            stages = (
                replace(each, channels=settings.channel_overshoot * each.channels) for each in granted.stages
            )
            shape = Shape(tuple(stages), tuple(min(each, settings.width) for each in granted.widths))
            activation = Activation(granted.activation or activation)
        return Network.random(self.space, shape, classes, activation, self.source).to(self.device)

    def reshaped(self, network: Network, tolerance: float, numbers: int) -> Network:
        """The student without its spare units, and with new ones for what it has not explained yet.

        It may grow only while the answers hold more `numbers` than it has weights.
        """
        settings = self._student
        if len(self.x) < 4 * max(network.widths, default=0):  # on so few rows, any unit can be replaced
            return network
        if network.convolutions:
            network = self._with_other_channels(network, tolerance)
        kept = pruned(network, self.x[-settings.pruning_rows :], tolerance)
        # Behind convolutions a layer's rate follows its weights, which would grow with it round after round.
        if kept.convolutions and not kept.activation.smooth:
            kept = kept.with_gains([(-each).exp() for each in balancing(kept)])
        most = settings.most_width
        if self.granted:  # behind convolutions, more units would cost more time than they gain
            most = min(most, max((2 * settings.width, *self.granted.widths)))
        widths = [
            min(
                max(settings.width, round(settings.overshoot * width)),
                max(before, most if network.parameters < numbers else 0),
            )
            for width, before in zip(kept.widths, network.widths, strict=True)
        ]
        return widened(kept, widths, self.source)

    def _with_other_channels(self, network: Network, tolerance: float) -> Network:
        """Without its spare channels. With a granted shape, it also gets new ones."""
        settings, x = self._student, self.x[-self._student.pruning_rows :]
        if len(x) < settings.fewest_for_channels:
            return network
        held = [stage.channels for stage in network.shape.stages]
        if not self.granted:
            return with_even_kernels(without_spare_channels(network, x, tolerance, held))
        true, (first, later) = [stage.channels for stage in self.granted.stages], settings.mirrored_shares
        splits = [math.ceil(settings.split_channel_share * each) for each in true]
        mirrors = [math.ceil((later if depth else first) * each) for depth, each in enumerate(true)]
        most = [
            max(
                math.ceil((1 + settings.spare_share) * each), int(settings.fastest_narrowing * now) - sum(new)
            )
            for each, now, *new in zip(true, held, splits, mirrors, strict=True)
        ]
        network = with_even_kernels(without_spare_channels(network, x, tolerance, most))
        wanted = [stage.channels + more for stage, more in zip(network.shape.stages, splits, strict=True)]
        share = min(settings.most_split, settings.split_per_root_error * self.error**0.5)
        network = with_more_channels(network, wanted, share, self.source)
        return with_mirrored_channels(network, mirrors, x, self.source)


def logit_spread(logits: Tensor) -> float:
    """The root mean square of the logits, (n, K), less each row's mean. It is 1 for those that are level."""
    return float((logits - logits.mean(dim=1, keepdim=True)).square().mean().sqrt()) or 1.0
