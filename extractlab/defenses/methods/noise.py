"""Gaussian noise on the probabilities, drawn from each row's key so that asking again cannot average it."""

import torch

from extractlab.defenses.hashing import uniforms
from extractlab.defenses.interface import Defense
from extractlab.defenses.signals import Served, Signals


class Noise(Defense):
    name = "noise"
    title = "Noise"
    priced = "never"
    needs = frozenset({"keys"})
    strength_phrase = "with σ = {:g}"
    usual_strengths = (0.2,)

    def serve(self, signals: Signals) -> Served:
        clean = signals.logits.double().softmax(dim=1)
        draws = torch.special.ndtri(uniforms(signals.require("keys"), "noise", clean.shape[1]))
        return Served.from_weights((clean + self.strength * draws).clamp(min=0))
