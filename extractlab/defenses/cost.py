"""What a defense costs in served accuracy, as a fraction of all rows."""

import torch
from torch import Tensor

from extractlab.defenses.composition import flip_thresholds, margins
from extractlab.defenses.defense import Defense
from extractlab.defenses.signals import Signals
from extractlab.defenses.softening import soften


def predicted_cost(defense: Defense, signals: Signals, y: Tensor) -> float | None:
    """The expected share of rows that are right and get flipped, or None if there is no closed form.

    As in the paper, flips that land on the true class, (n,), are not credited, so it errs high.
    """
    if defense.keeps_label:
        return 0.0
    if defense.name not in ("ads", "ads-c") or defense.input_step:
        return None
    softened = soften(signals.logits, defense.temperature, defense.gate)
    thresholds = flip_thresholds(softened, signals.require("penalty"))
    unbudgeted = (thresholds < defense.strength).double()
    if defense.name == "ads-c":
        sacrificed = margins(signals.logits) < defense.sacrifice
        unbudgeted = torch.where(sacrificed, unbudgeted, (1 - defense.enforcement) * unbudgeted)
    chance = torch.where(thresholds < defense.min_strength, 1.0, unbudgeted)
    return float((chance * (signals.logits.argmax(dim=1) == y.to(chance.device))).mean())


def measured_cost(defense: Defense, signals: Signals, y: Tensor) -> float:
    """The accuracy of the logits in `signals`, less that of the answers that `defense` makes of them."""
    y = y.to(signals.logits.device)
    clean, served = (each.argmax(dim=1) == y for each in (signals.logits, defense(signals).probabilities))
    return (int(clean.sum()) - int(served.sum())) / len(y)
