"""Top-k: only the k likeliest classes keep their probabilities."""

import math

from pydantic import Field

from extractlab.defenses.interface import Defense
from extractlab.defenses.signals import Served, Signals


class TopK(Defense):
    name = "top-k"
    title = "Top-k"
    priced = "never"
    keeps_top_class = True
    strength_phrase = "with k = {:g}"
    usual_strengths = (1.0, 3.0)

    strength: float = Field(
        default=1.0, ge=1, multiple_of=1, description="a whole number of classes, 1 or more"
    )

    def serve(self, signals: Signals) -> Served:
        """The k largest probabilities, renormalised. Among tied classes the first are kept, as by argmax."""
        logits = signals.logits.double()
        dropped = logits.argsort(dim=1, descending=True, stable=True)[:, round(self.strength) :]
        return Served.from_logs(
            logits.scatter(1, dropped, -math.inf).log_softmax(dim=1), logits.argmax(dim=1)
        )


TOP_ONE = TopK(strength=1)  # serves nothing but the label
