"""Antidistillation sampling (ADS): the penalty is added at full strength, even where that changes a label."""

from typing import ClassVar

from torch import Tensor

from extractlab.defenses.composition import ads_log_probabilities, flip_thresholds
from extractlab.defenses.interface import Priced
from extractlab.defenses.methods.none import NoDefense
from extractlab.defenses.methods.softening import Softening
from extractlab.defenses.signals import Served, Signals


class Ads(Softening):
    name = "ads"
    title = "ADS"
    priced: ClassVar[Priced] = "never"
    needs = frozenset({"penalty"})

    def serve(self, signals: Signals) -> Served:
        logits, penalty = self.softened(signals.logits), signals.require("penalty")
        return Served.from_logs(ads_log_probabilities(logits, penalty, self.strength))

    def without_penalty(self) -> NoDefense | None:
        """What it serves at strength 0, or None if a minimum strength still adds the penalty."""
        if self.settings["min_strength"]:
            return None
        return NoDefense(temperature=self.temperature, gate=self.gate, input_step=self.input_step)

    def predicted_cost(self, signals: Signals, y: Tensor) -> float | None:
        """The share of rows that are right and get flipped.

        As in the paper, flips that land on the true class are not credited, so it errs high.
        """
        if self.keeps_label or self.input_step:
            return super().predicted_cost(signals, y)
        thresholds = flip_thresholds(self.softened(signals.logits), signals.require("penalty"))
        chance = self._flip_chance(thresholds, signals.logits)
        return float((chance * (signals.logits.argmax(dim=1) == y.to(chance.device))).mean())

    def _flip_chance(self, thresholds: Tensor, logits: Tensor) -> Tensor:
        """The chance that each row's label changes, from its flip threshold: (n,), (n, K) -> (n,)."""
        return (thresholds < self.strength).double()
