"""Lowers a victim's confidence before any penalty: by a temperature, or by the gate of appendix D."""

import math

import torch
from torch import Tensor

from extractlab.defenses.composition import keep_top_class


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
