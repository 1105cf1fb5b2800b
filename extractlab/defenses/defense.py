"""A defense with its settings: a function from the signals of some rows to what is served for them."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from extractlab.defenses import baselines
from extractlab.defenses.composition import (
    DEFAULT_FLOOR,
    ads_c_log_probabilities,
    ads_log_probabilities,
    budgets,
    keep_top_class,
    margins,
)
from extractlab.defenses.hashing import uniforms
from extractlab.defenses.mad import mad
from extractlab.defenses.modelguard import modelguard_w
from extractlab.defenses.settings import DefenseName, check_settings
from extractlab.defenses.signals import Extra, Served, Signals
from extractlab.defenses.softening import soften
from extractlab.errors import InputError

__all__ = ["USUAL", "Defense", "DefenseName", "Served"]


@dataclass(frozen=True)
class Defense:
    """docs/defenses.md says what each setting does. All are off by default."""

    name: DefenseName = "none"
    strength: float = 0.0  # λ, decimals, k, σ, β or ε
    floor: float = DEFAULT_FLOOR
    temperature: float = 1.0
    gate: float = 1.0  # the highest confidence that the gated softener lets through
    enforcement: float = 1.0  # q: the share of inputs on which the margin budget holds
    min_strength: float = 0.0  # λ_min
    sacrifice: float = 0.0  # rows with a smaller clean margin, in log-units, get the full strength
    gamma: float = 0.2
    input_step: float = 0.0  # inputs are rounded to multiples of this before the victim sees them

    def __post_init__(self) -> None:
        check_settings(self.name, self.strength, self._changed())

    @property
    def keeps_label(self) -> bool:
        """Whether the served top class is promised to be the undefended victim's."""
        relaxed = self._relaxed or self.input_step > 0
        return self.name in ("none", "ads-c", "top-k", "mad", "modelguard-w") and not relaxed

    @property
    def variant(self) -> str:
        """The settings after `strength` that are not at their defaults, such as "temperature=4"."""
        return " ".join(f"{setting}={value:.15g}" for setting, value in self._changed().items())

    @property
    def needs(self) -> frozenset[Extra]:
        """The signals that it reads, beside the logits."""
        used: dict[Extra, bool] = {
            "penalty": self.name in ("ads", "ads-c"),
            "surrogate": self.name == "mad",
            "keys": self.name == "noise" or self.enforcement < 1,
        }
        return frozenset(name for name, is_used in used.items() if is_used)

    def __call__(self, signals: Signals) -> Served:
        """`signals` must be those of the inputs as rounded by `input_step`, which `Defender` sees to."""
        _check_logits(signals.logits)
        logits, top = soften(signals.logits, self.temperature, self.gate), signals.logits.argmax(dim=1)
        match self.name:
            case "none":
                return _from_logs(logits.log_softmax(dim=1), top)
            case "top-k":
                return _from_logs(baselines.top_k_log_probabilities(logits, int(self.strength)), top)
            case "ads":
                return _from_logs(ads_log_probabilities(logits, signals.require("penalty"), self.strength))
            case "ads-c":
                return self._ads_c(logits, signals, top)
        served = self._perturbed(logits.softmax(dim=1), signals, top)
        return Served(served, served.log())

    def enforced(self, keys: Tensor) -> Tensor:
        """The mask of section 9-A, true where the margin budget holds: (n,) -> (n,) bool."""
        return uniforms(keys, "enforcement", 1)[:, 0] < self.enforcement

    def _ads_c(self, logits: Tensor, signals: Signals, top: Tensor) -> Served:
        penalty = signals.require("penalty")
        within = ads_c_log_probabilities(logits, penalty, self.strength, self.floor)
        if not self._relaxed:
            return _from_logs(within, top)
        budget = budgets(logits, penalty, self.strength, self.floor)
        exempt = margins(signals.logits) < self.sacrifice
        if self.enforcement < 1:
            exempt |= ~self.enforced(signals.require("keys"))
        strength = torch.where(exempt, self.strength, budget).clamp(min=self.min_strength)
        beyond, over = ads_log_probabilities(logits, penalty, strength[:, None]), strength > budget
        label = torch.where(over, beyond.argmax(dim=1), top)
        return _from_logs(torch.where(over[:, None], beyond, within), label)

    def _perturbed(self, clean: Tensor, signals: Signals, top: Tensor) -> Tensor:
        match self.name:
            case "rounding":
                return baselines.rounding(clean, int(self.strength))
            case "noise":
                return baselines.noise(clean, signals.require("keys"), self.strength)
            case "reverse-sigmoid":
                return baselines.reverse_sigmoid(clean, self.strength, self.gamma)
            case "mad":
                return keep_top_class(mad(clean, signals.require("surrogate"), top, self.strength), top)
        return keep_top_class(modelguard_w(clean, top, self.strength), top)

    @property
    def _relaxed(self) -> bool:
        return self.enforcement < 1 or self.min_strength > 0 or self.sacrifice > 0

    def _changed(self) -> dict[str, float]:
        values = ((field, getattr(self, field.name)) for field in fields(self)[2:])
        return {field.name: value for field, value in values if value != field.default}


def _from_logs(log_probabilities: Tensor, top: Tensor | None = None) -> Served:
    label = log_probabilities.argmax(dim=1) if top is None else top
    return Served(keep_top_class(log_probabilities.exp(), label), log_probabilities)


def _check_logits(logits: Tensor) -> None:
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(f"A defense needs logits (n, K) of two or more classes, not {tuple(logits.shape)}.")
    if not logits.amax(dim=1).isfinite().all():
        raise InputError("The victim's logits hold NaN or infinity. Scale the inputs as in its training.")


# The rivals of ADS-C, at the settings that comparisons of these defenses usually take.
USUAL = (
    Defense("rounding", 1),
    Defense("rounding", 3),
    Defense("top-k", 1),
    Defense("top-k", 3),
    Defense("noise", 0.2),
    Defense("reverse-sigmoid", 0.21),
    Defense("mad", 1),
    Defense("modelguard-w", 1),
)
