"""Coarse scores. Rounding the log-odds keeps the ranking of a rare class, unlike rounding probabilities."""

from pydantic import Field

from extractlab.defenses.interface import Defense
from extractlab.defenses.signals import Served, Signals


class Coarse(Defense):
    name = "coarse"
    title = "Coarse scores"
    strength_phrase = "with log-odds in steps of {:g}"
    keeps_top_class = True
    usual_strengths = (1.0, 0.5, 0.25)

    strength: float = Field(default=1.0, ge=1e-6, description="a finite number, 1e-6 or more")

    def serve(self, signals: Signals) -> Served:
        """Each rival is served in the middle of the step in which its distance from the top class lies."""
        highest, top = signals.logits.max(dim=1, keepdim=True)
        gaps = (((highest - signals.logits) / self.strength).floor() + 0.5) * self.strength
        return Served.from_logs(gaps.scatter(1, top, 0.0).neg().log_softmax(dim=1), top[:, 0])
