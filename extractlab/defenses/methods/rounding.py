"""Rounding: the probabilities are served to a few decimals."""

from pydantic import Field

from extractlab.defenses.interface import Defense
from extractlab.defenses.signals import Served, Signals


class Rounding(Defense):
    name = "rounding"
    title = "Rounding"
    priced = "never"
    strength_phrase = "to {:g} dp"
    usual_strengths = (1.0, 3.0)

    strength: float = Field(
        default=0.0, ge=0, le=15, multiple_of=1, description="a whole number of decimals, from 0 to 15"
    )

    def serve(self, signals: Signals) -> Served:
        clean = signals.logits.double().softmax(dim=1)
        return Served.from_weights(clean.round(decimals=round(self.strength)))
