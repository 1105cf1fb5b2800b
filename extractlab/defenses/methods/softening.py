"""Lowers a victim's confidence before any penalty: by a temperature, or by the ADS-C paper's gate."""

import math

import torch
from pydantic import Field
from torch import Tensor

from extractlab.defenses.composition import keep_top_class
from extractlab.defenses.interface import Defense


class Softening(Defense):
    """The two settings that no defense, ADS and ADS-C have in common."""

    temperature: float = Field(default=1.0, gt=0, description="a finite number above 0")
    # The highest confidence that is let through. Below a half, the top class could fall behind its runner-up.
    gate: float = Field(default=1.0, ge=0.5, le=1, description="from 0.5 to 1")

    def softened(self, logits: Tensor) -> Tensor:
        return soften(logits, self.temperature, self.gate)


def soften(logits: Tensor, temperature: float, gate: float) -> Tensor:
    """Logits with the same top class, divided by `temperature` and then gated: (n, K) -> (n, K) float64.

    A row more confident than `gate` is brought down to it. The odds between its rivals stay as they are.
    """
    logits = logits.double()
    if temperature == 1 and gate == 1:
        return logits
    top = logits.argmax(dim=1, keepdim=True)
    scores = (logits - logits.gather(1, top)) / temperature
    if gate < 1:
        log_odds = math.log(gate / (1 - gate))
        rivals = scores.scatter(1, top, -math.inf)
        confidence = -rivals.logsumexp(dim=1, keepdim=True)
        # Raising all the rivals is lowering the top logit, without the cancellation between huge numbers.
        gated = (rivals.log_softmax(dim=1) - log_odds).scatter(1, top, 0.0)
        # Where every rival has probability zero, there is nobody to give the mass to.
        scores = torch.where((confidence > log_odds) & confidence.isfinite(), gated, scores)
    return keep_top_class(scores, top[:, 0])
