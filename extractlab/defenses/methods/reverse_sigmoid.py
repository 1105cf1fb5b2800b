"""Reverse Sigmoid (Lee et al. 2019): a shift after which several probabilities look the same."""

from pydantic import Field

from extractlab.defenses.interface import Defense
from extractlab.defenses.signals import Served, Signals

# Keeps the logit of 0 and 1 finite. The Adversarial Robustness Toolbox clips at the same value.
CLIP = 1e-9


class ReverseSigmoid(Defense):
    name = "reverse-sigmoid"
    title = "Reverse Sigmoid"
    priced = "never"
    strength_phrase = "with β = {:g}"
    usual_strengths = (0.21,)

    gamma: float = Field(default=0.2, gt=0, description="a finite number above 0")

    def serve(self, signals: Signals) -> Served:
        clean = signals.logits.double().softmax(dim=1)
        shift = self.strength * ((self.gamma * clean.logit(eps=CLIP)).sigmoid() - 0.5)
        return Served.from_weights((clean - shift).clamp(0, 1))
