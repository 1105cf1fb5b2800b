"""Clipped ADS, which is ours and not the ADS-C paper's: the whole penalty, with each rival held at the floor.

ADS-C scales a row's penalty down, to nothing on one side of every boundary, where it then serves the clean
vector. This never scales it, so a rival's served gap is the floor, or the clean one plus its whole penalty.
"""

from pydantic import Field

from extractlab.defenses.composition import DEFAULT_FLOOR, ads_clipped_log_probabilities
from extractlab.defenses.interface import Defense
from extractlab.defenses.signals import Served, Signals


class AdsClipped(Defense):
    name = "ads-clipped"
    title = "Clipped ADS"
    needs = frozenset({"penalty"})
    keeps_top_class = True
    hides_margins = True
    saturates = True

    floor: float = Field(default=DEFAULT_FLOOR, ge=1e-6, description="a finite number, 1e-6 or more")

    def serve(self, signals: Signals) -> Served:
        logs = ads_clipped_log_probabilities(
            signals.logits, signals.require("penalty"), self.strength, self.floor
        )
        return Served.from_logs(logs, signals.logits.argmax(dim=1))
