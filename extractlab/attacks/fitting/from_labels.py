"""Fits a student to labels, which it asks for on its own decision boundary.

A label there says on which side the victim's boundary lies, which is a whole bit however good the student is.
So once the student has the victim's neurons, its error falls faster than its queries grow. Descent finds
those neurons, and Gauss–Newton steps then get from the labels what they hold.
"""

import math
from dataclasses import replace

import torch
from torch.nn.functional import pad

from extractlab.attacks.fitting.fit import Ask, Fit, logit_spread
from extractlab.attacks.fitting.label_questions import SEARCH_REACH, LabelQuestioner
from extractlab.attacks.fitting.settings import LabelSettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.fitting.student.aiming import aimed
from extractlab.attacks.fitting.student.answers import Labels
from extractlab.attacks.fitting.student.boundary import FEWEST_DRAWN
from extractlab.attacks.fitting.student.descent import Descent, balancing, descend
from extractlab.attacks.fitting.student.margins import UnitPrior, logistic_loss, margins, refined
from extractlab.attacks.fitting.student.network import FIRST_LENGTH, Network
from extractlab.attacks.fitting.student.pruning import pruned
from extractlab.attacks.fitting.student.signs import unflipped
from extractlab.models.architectures.stages import Shape

LEAST_SHARPNESS, MOST_SHARPNESS = 2.0, 1e6  # beyond that, float32 blurs the student's boundary
TRIED_FACTORS = [2 ** (step / 4) for step in range(-4, 7)]  # of the sharpness; without refining, up to 2
MEASURED_ROWS = 4000


class LabelFit(Fit):
    """Its student has two hidden layers of ReLU, or a `granted` shape. Its `scale` is the sharpness."""

    def __init__(
        self,
        ask: Ask,
        classes: int,
        space: InputSpace,
        seed: int,
        settings: LabelSettings,
        device: str,
        granted: Shape | None = None,
    ) -> None:
        """`classes` may be too few, or 0: the student gains an output for each label that it is given."""
        settings = settings.for_convolutions() if granted else settings
        super().__init__(space, seed, settings, device, granted)
        self._ask, self._settings, self.scale = ask, settings, LEAST_SHARPNESS
        self._questioner = LabelQuestioner(space, settings, self.source, device)
        self._is_refined, self._thinnings = False, 0
        self.network: Network = self.first_network(max(2, classes))

    def learn(self, count: int) -> None:
        settings, before = self._settings, len(self.x)
        self._is_refined = self._is_refined or self._can_be_refined(before + count)
        parts = min(count, self._parts(count))
        for part in range(parts):
            self._inquire(count * (part + 1) // parts - count * part // parts)
            self._rebuild(max(settings.fewest_doublings, math.log2(1 + count / max(count, before))))

    def _parts(self, count: int) -> int:
        """In how many parts a round of `count` labels is asked."""
        settings = self._settings
        if not self._is_refined or len(self._in_doubt(1.0, settings.refined_below)) > settings.most_in_doubt:
            return 1
        is_searching = self.error > settings.fine_error and len(self.x) < settings.latest_refined
        parts = min(settings.most_parts, count // settings.part_labels) if is_searching else 0
        return max(settings.refined_parts, parts)

    def _can_be_refined(self, labels: int) -> bool:
        """Whether Gauss–Newton steps are to follow each descent from now on."""
        settings, network = self._settings, self.network
        small = network.convolutions is None and network.parameters <= settings.most_refined
        enough = labels >= settings.refined_from * self.space.dim and len(self.answers.unique()) > 1
        fitting = self.error <= settings.refined_error and labels <= settings.latest_refined
        return settings.refining_steps > 0 and small and enough and fitting

    @property
    def _boldness(self) -> float:
        """A good student is shaken and pruned more for its error, or no new unit would turn far enough."""
        return max(1.0, self._settings.fine_error * self.scale) ** self._settings.fine_power

    def _inquire(self, count: int) -> None:
        """Ask for `count` labels, and measure the error on them."""
        questioner, probes = self._questioner, self.x[:0]
        if len(self.answers.unique()) < 2:
            x = questioner.draw(count, SEARCH_REACH if self.asked else 1.0)
        else:
            probes = questioner.probes(self.network, 1 / self.scale, count) if self._is_refined else probes
            x = torch.cat([questioner.ordinary(self.network, 1 / self.scale, count - len(probes)), probes])
        y, self.asked = self._ask(self.space.inputs(x)).to(x.device), self.asked + count
        if (more := int(y.max()) + 1 - self.network.classes) > 0:
            self.network = self.network.with_layers(
                [*self.network.layers[:-1], pad(self.network.layers[-1], (0, more))]
            )
        labels = Labels(x, y, self.scale)
        if len(self.x):
            questioner.note_misses(self.network, labels)
            self._measure(labels[: count - len(probes)][-MEASURED_ROWS:])
        if len(probes):  # pruning looks at the last rows, which must stand for all
            labels = labels[torch.randperm(count, generator=self.source).to(x.device)]
        self.keep(labels.x, labels.y)

    def _rebuild(self, doublings: float) -> None:
        """Train the student with new units, and drop the spare ones. If that fails, it keeps its old ones."""
        settings, before = self._settings, self.network
        self._descend(doublings)
        if not self._is_refined:
            return
        self._slim()
        labels = Labels(self.x, self.answers, settings.refining_sharper * self.scale)
        if not logistic_loss(margins(self.network, labels)) < logistic_loss(margins(before, labels)):
            self.network = before
            self._refine(before, settings.refining_steps)

    def _in_doubt(self, sharper: float, certain_above: float) -> Labels:
        """The labels that are less than so many errors ahead, and the latest ones."""
        labels = Labels(self.x, self.answers, self.scale)
        kept = margins(self.network, labels) < certain_above
        kept[-MEASURED_ROWS:] = True
        return replace(labels[kept.nonzero()[:, 0]], sharpness=sharper * self.scale)

    def _descend(self, doublings: float) -> None:
        """Give the student new units, and train it. The labels have grown by so many `doublings`."""
        settings, error = self._settings, 1 / self.scale
        sharper = settings.descent_sharper if self._is_refined or self.granted else 1.0
        labels = self._in_doubt(sharper, settings.certain_above)
        steps = settings.steps_per_doubling * (len(self.x) / settings.usual_labels) ** settings.steps_growth
        rate, lasso = settings.rate_per_error * error, settings.lasso
        if self._is_refined:
            rate, lasso = rate * self._boldness, settings.refined_lasso * self._boldness
            steps = max(settings.fewest_refined_steps, steps * settings.refined_steps_share)
        descent = Descent(
            max(settings.fewest_steps, round(min(steps, settings.most_steps_per_doubling) * doublings)),
            settings.batch,
            min(settings.rate, rate),
            self.lasso_share * lasso * (error / len(labels)) ** 0.5,
            least_off=settings.least_off,
        )
        self._adopt(descend(self._grown(labels), labels, descent, self.source))

    def _grown(self, labels: Labels) -> Network:
        """The student without its spare units, and with new ones."""
        settings, error = self._settings, 1 / self.scale
        tolerance, x = settings.pruning_per_error * error, self.x[-settings.pruning_rows :]
        if not self._is_refined:
            return self.reshaped(self.network, tolerance, len(self.x) // 4)
        stuck = self.network.widths[0] > self.space.dim and not self.gained(settings.usual_gain, growth=2)
        thinning = stuck and self._thinnings < settings.most_thinnings
        self._thinnings += thinning
        slim = pruned(self.network, x, tolerance, settings.mimic_per_error * error if thinning else None)
        network = self.reshaped(slim, tolerance, min(len(self.x), settings.most_refined))
        missed = labels.x[margins(self.network, labels) < -settings.missed_above * labels.sharpness * error]
        length = min(FIRST_LENGTH, settings.new_length * error**0.5)
        return aimed(network, self.network, x, missed[-MEASURED_ROWS:], length, self.source)

    def _slim(self) -> None:
        """After descent, only steps on all the labels show which units are spare, and which are mirrored."""
        settings, error, x = self._settings, 1 / self.scale, self.x[-self._settings.slimming_rows :]
        noise = error * self._boldness
        self._refine(pruned(self.network, x, settings.first_pruning * noise), settings.first_steps)
        tolerance = settings.pruning_per_error * noise
        network = unflipped(pruned(self.network, x, tolerance), x, settings.unflipping_per_error * error)
        network = pruned(network, x, tolerance)
        network = network.with_gains([(-each).exp() for each in balancing(network)])
        self._refine(network, settings.refining_steps)

    def _refine(self, network: Network, steps: int) -> None:
        settings, error = self._settings, 1 / self.scale
        labels = self._in_doubt(settings.refining_sharper, settings.refined_below)
        strength = self.lasso_share * settings.prior * (len(labels) / error) ** 0.5
        knee = max(settings.knee_per_error * error, settings.least_knee * error**0.5)
        self._adopt(refined(network, labels, UnitPrior(strength, knee), steps))

    def _adopt(self, network: Network) -> None:
        self.network = network.scaled(1 / logit_spread(network(self._questioner.draw(FEWEST_DRAWN))))

    def _measure(self, labels: Labels) -> None:
        """Move the sharpness halfway to the one under which the student best predicts these new labels."""
        logits = self.network(labels.x)
        tried = [factor * self.scale for factor in TRIED_FACTORS if factor <= 2 or self._is_refined]
        best = min(tried, key=lambda each: each * float(replace(labels, sharpness=each).error(logits)))
        self.scale = min(MOST_SHARPNESS, max(LEAST_SHARPNESS, (self.scale * best) ** 0.5))
        self.errors[self.asked] = 1 / self.scale
