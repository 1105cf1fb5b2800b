"""Which settings each defense takes, and the values that they may have."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from extractlab.errors import InputError

DefenseName = Literal[
    "none", "ads", "ads-c", "rounding", "top-k", "noise", "reverse-sigmoid", "mad", "modelguard-w"
]


@dataclass(frozen=True)
class _Range:
    words: str
    holds: Callable[[float], bool]

    def admits(self, value: float) -> bool:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return is_number and math.isfinite(value) and self.holds(value)


_FROM_ZERO = _Range("a finite number, 0 or more", lambda value: value >= 0)
_POSITIVE = _Range("a finite number above 0", lambda value: value > 0)
_DISTANCE = _Range("an ℓ1 distance, from 0 to 2", lambda value: 0 <= value <= 2)

_STRENGTHS: dict[DefenseName, _Range] = {
    "none": _Range("0, since there is nothing to strengthen", lambda value: value == 0),
    "ads": _FROM_ZERO,
    "ads-c": _FROM_ZERO,
    "rounding": _Range("a whole number of decimals, from 0 to 15", lambda value: value in range(16)),
    "top-k": _Range("a whole number of classes, 1 or more", lambda value: value >= 1 and value % 1 == 0),
    "noise": _FROM_ZERO,
    "reverse-sigmoid": _FROM_ZERO,
    "mad": _DISTANCE,
    "modelguard-w": _DISTANCE,
}
_SETTINGS: dict[str, tuple[_Range, tuple[DefenseName, ...]]] = {
    "floor": (_FROM_ZERO, ("ads-c",)),
    "temperature": (_POSITIVE, ("none", "ads", "ads-c")),
    # Below a half, the gate could put the top class behind its runner-up.
    "gate": (_Range("from 0.5 to 1", lambda value: 0.5 <= value <= 1), ("none", "ads", "ads-c")),
    "enforcement": (_Range("from 0 to 1", lambda value: 0 <= value <= 1), ("ads-c",)),
    "min_strength": (_FROM_ZERO, ("ads-c",)),
    "sacrifice": (_FROM_ZERO, ("ads-c",)),
    "gamma": (_POSITIVE, ("reverse-sigmoid",)),
    "input_step": (_FROM_ZERO, tuple(_STRENGTHS)),
}


def check_settings(name: DefenseName, strength: float, changed: Mapping[str, float]) -> None:
    """Name all that is wrong with a defense, given those of its settings that are not at their defaults."""
    if name not in _STRENGTHS:
        raise InputError(f"There is no defense {name!r}. Choose from {', '.join(_STRENGTHS)}.")
    problems = []
    if not _STRENGTHS[name].admits(strength):
        problems.append(f"The strength of {name} must be {_STRENGTHS[name].words}, not {strength!r}.")
    for setting, value in changed.items():
        allowed, takers = _SETTINGS[setting]
        if name not in takers:
            problems.append(f"{setting} does not apply to {name}, only to {', '.join(takers)}. Leave it out.")
        elif not allowed.admits(value):
            problems.append(f"{setting} must be {allowed.words}, not {value!r}.")
    if problems:
        raise InputError(" ".join(problems))
