"""Fits a student to labels, which it asks for on its own decision boundary.

A label there says on which side the victim's boundary lies, which is a whole bit however good the student is.
So once the student has the victim's neurons, its error falls faster than its queries grow.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from extractlab.attacks.fitting.fit import Ask, Fit, logit_spread
from extractlab.attacks.fitting.settings import LabelSettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.fitting.student.answers import Labels
from extractlab.attacks.fitting.student.boundary import FEWEST_DRAWN, near_boundary, onto_boundary
from extractlab.attacks.fitting.student.descent import Descent, descend
from extractlab.attacks.fitting.student.network import Activation, Network
from extractlab.models.architectures.stages import Shape

LEAST_SHARPNESS = 2.0
TRIED_FACTORS = [2 ** (step / 4) for step in range(-4, 5)]  # of the sharpness, in each round
SEARCH_REACH = 3.0  # while only one class is known, points are drawn this many times further out
MEASURED_ROWS = 4000


class LabelFit(Fit):
    """Its student has two hidden layers of ReLU. Its `scale` is the sharpness."""

    def __init__(
        self, ask: Ask, classes: int, space: InputSpace, seed: int, settings: LabelSettings, device: str
    ) -> None:
        """`classes` may be too few, or 0: the student gains an output for each label that it is given."""
        super().__init__(space, seed, settings, device)
        self._ask, self._settings, self.scale = ask, settings, LEAST_SHARPNESS
        self._missed = self.x  # the last round's points whose label the student had all but ruled out
        shape = Shape((), (settings.width, settings.width))
        self.network: Network = Network.random(
            space, shape, max(2, classes), Activation.RELU, self.source
        ).to(device)

    def learn(self, count: int) -> None:
        settings, before = self._settings, len(self.x)
        x = self._questions(count)
        y, self.asked = self._ask(self.space.inputs(x)).to(x.device), self.asked + count
        if (more := int(y.max()) + 1 - self.network.classes) > 0:
            self.network = self.network.with_layers(
                [*self.network.layers[:-1], pad(self.network.layers[-1], (0, more))]
            )
        if before:
            self._measure(x[-MEASURED_ROWS:], y[-MEASURED_ROWS:])
        self.keep(x, y)
        error, labels = 1 / self.scale, len(self.x)
        steps = settings.steps_per_doubling * (labels / settings.usual_labels) ** settings.steps_growth
        steps = min(steps, settings.most_steps_per_doubling) * math.log2(1 + count / max(count, before))
        descent = Descent(
            max(settings.fewest_steps, round(steps)),
            settings.batch,
            min(settings.rate, settings.rate_per_error * error),
            self.lasso_share * settings.lasso * (error / labels) ** 0.5,
        )
        network = self.reshaped(self.network, settings.pruning_per_error * error, labels // 4)
        network = descend(network, Labels(self.x, self.answers, self.scale), descent, self.source)
        self.network = network.scaled(1 / logit_spread(network(self._draw(FEWEST_DRAWN))))

    def _draw(self, count: int, reach: float = 1.0) -> Tensor:
        return self.space.draw(count, self.source, reach).to(self.device)

    def _questions(self, count: int) -> Tensor:
        """Points, (count, d): most lie beside the student's boundary, about as far off as that may be."""
        settings = self._settings
        if len(self.answers.unique()) < 2:
            return self._draw(count, SEARCH_REACH if self.asked else 1.0)
        drawn = self._draw(max(FEWEST_DRAWN, count))
        commonest = self.network(drawn).argmax(dim=1).bincount().max() / len(drawn)
        scouts = self._scouts(count) if commonest > settings.lopsided_share else drawn[:0]
        guided = count - len(scouts) - int(settings.unguided_share * count)
        x = near_boundary(self.network, drawn, guided, settings.bisections, self.source)
        if not len(x):
            return self._draw(count, SEARCH_REACH)
        x, step, _ = onto_boundary(self.network, x)
        off = settings.scatter / self.scale * torch.randn(len(x), 1, generator=self.source).to(x)
        x = torch.cat([self._draw(count - len(x) - len(scouts)), scouts, self.space.clip(x + off * step)])
        return x[torch.randperm(count, generator=self.source)]

    def _scouts(self, count: int) -> Tensor:
        """The part of a round of `count` that looks for regions of a class that the student lacks.

        Its own boundary leads to none of them, and random points seldom hit those of a rare class.
        """
        settings = self._settings
        unsure = int(settings.unsure_share * count)
        x = self._draw(settings.candidates * unsure, settings.unsure_reach)
        top = self.network(x).topk(2).values
        x = x[(top[:, 1] - top[:, 0]).topk(unsure).indices]
        if around := min(int(settings.missed_share * count), settings.around_missed * len(self._missed)):
            missed = self._missed[torch.randint(len(self._missed), (around,), generator=self.source)]
            x = torch.cat([x, self.space.clip(missed + settings.missed_noise * self._draw(around))])
        return x

    def _measure(self, x: Tensor, y: Tensor) -> None:
        """Move the sharpness halfway to the one under which the student best predicts these new labels."""
        logits = self.network(x)
        behind = logits.amax(dim=1) - logits.gather(1, y[:, None])[:, 0]
        self._missed = x[self.scale * behind > self._settings.missed_above]
        tried = [factor * self.scale for factor in TRIED_FACTORS]
        best = min(tried, key=lambda sharpness: sharpness * float(Labels(x, y, sharpness).error(logits)))
        self.scale = max(LEAST_SHARPNESS, (self.scale * best) ** 0.5)
        self.errors[self.asked] = 1 / self.scale
