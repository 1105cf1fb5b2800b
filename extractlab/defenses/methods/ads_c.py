"""ADS-C (arXiv 2607.15467): ADS within each row's margin, and the relaxations of the paper's section 9."""

import torch
from pydantic import Field
from torch import Tensor

from extractlab.defenses.composition import (
    DEFAULT_FLOOR,
    ads_c_log_probabilities,
    ads_log_probabilities,
    budgets,
    margins,
)
from extractlab.defenses.hashing import uniforms
from extractlab.defenses.interface import from_zero
from extractlab.defenses.methods.ads import Ads
from extractlab.defenses.signals import Served, Signal, Signals


class AdsC(Ads):
    name = "ads-c"
    title = "ADS-C"
    saturates = True
    hides_margins = True
    priced = "always"

    floor: float = Field(
        default=DEFAULT_FLOOR, ge=0, description="a finite number, 0 or more"
    )  # in log-units
    # The three relaxations, each of which gives up the promise of the label.
    enforcement: float = Field(
        default=1.0, ge=0, le=1, description="from 0 to 1"
    )  # q: where the budget holds
    min_strength: float = from_zero()  # λ_min: no row gets less
    sacrifice: float = from_zero()  # rows with a smaller clean margin, in log-units, get the full strength

    @property
    def needs(self) -> frozenset[Signal]:  # type: ignore[override]
        return frozenset({"penalty", "keys"} if self.enforcement < 1 else {"penalty"})

    @property
    def keeps_top_class(self) -> bool:  # type: ignore[override]
        return self.enforcement == 1 and not self.min_strength and not self.sacrifice

    def serve(self, signals: Signals) -> Served:
        logits, penalty = self.softened(signals.logits), signals.require("penalty")
        within = ads_c_log_probabilities(logits, penalty, self.strength, self.floor)
        top = signals.logits.argmax(dim=1)
        if self.keeps_top_class:
            return Served.from_logs(within, top)
        budget = budgets(logits, penalty, self.strength, self.floor)
        exempt = margins(signals.logits) < self.sacrifice
        if self.enforcement < 1:
            exempt |= ~self.enforced(signals.require("keys"))
        strength = torch.where(exempt, self.strength, budget).clamp(min=self.min_strength)
        beyond, over = ads_log_probabilities(logits, penalty, strength[:, None]), strength > budget
        label = torch.where(over, beyond.argmax(dim=1), top)
        return Served.from_logs(torch.where(over[:, None], beyond, within), label)

    def enforced(self, keys: Tensor) -> Tensor:
        """The mask of section 9-A, true where the margin budget holds: (n,) -> (n,) bool."""
        return uniforms(keys, "enforcement", 1)[:, 0] < self.enforcement

    def _flip_chance(self, thresholds: Tensor, logits: Tensor) -> Tensor:
        plain = super()._flip_chance(thresholds, logits)
        relaxed = torch.where(margins(logits) < self.sacrifice, plain, (1 - self.enforcement) * plain)
        return torch.where(thresholds < self.min_strength, 1.0, relaxed)
