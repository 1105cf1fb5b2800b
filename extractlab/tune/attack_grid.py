"""The part of a grid that chooses attacks and their settings. Both kinds of sweep have it."""

import re
from itertools import product
from typing import Any, Self

from pydantic import ValidationError, create_model, model_validator

from extractlab.attacks.interface import Attack
from extractlab.attacks.registry import ATTACKS
from extractlab.evaluation.result import attack_column
from extractlab.tune.fields import Axis, Section, as_number


def _prefixed(kind: type[Attack]) -> dict[str, str]:
    """The attack's settings whose column in results.csv starts with `attack_`, by that column."""
    return {attack_column(name): name for name in kind.model_fields if attack_column(name) != name}


# A setting's key is its column in results.csv. The attack itself checks the values.
_KEYS: dict[str, Any] = {
    key: (Axis[Any] | None, None) for kind in ATTACKS.values() for key in _prefixed(kind)
}
_AttackKeys = create_model("_AttackKeys", __base__=Section, **_KEYS)


class AttackGrid(_AttackKeys):  # type: ignore[valid-type,misc]
    """A grid with a list of attacks. Each attack runs with every combination of the settings that it has."""

    attack: list[str]

    @property
    def attacks(self) -> list[Attack]:
        return [attack for name in self.attack for attack in self._variants(ATTACKS[name])]

    @property
    def attack_settings(self) -> dict[str, list[Any]]:
        """The values of each attack's setting that the grid has, by key."""
        keys = {attack_column(name) for kind in ATTACKS.values() for name in kind.model_fields}
        return {key: values for key, values in self if key in keys and values is not None}

    def _variants(self, kind: type[Attack]) -> list[Attack]:
        given, axes = self.attack_settings, {}
        for name, field in kind.model_fields.items():
            if values := given.get(attack_column(name)):
                axes[name] = list(map(as_number, values)) if field.annotation in (int, float) else values
        try:
            return [kind(**dict(zip(axes, values, strict=True))) for values in product(*axes.values())]
        except ValidationError as error:
            first = error.errors()[0]
            key = attack_column(str(first["loc"][0])) if first["loc"] else "a setting"
            raise ValueError(f"{key} is wrong for {kind.name}: {first['msg']}") from error

    @model_validator(mode="after")
    def _suits_its_attacks(self) -> Self:
        taken = {key for attack in self.attacks for key in _prefixed(type(attack))}
        if stray := sorted(self.attack_settings.keys() & _KEYS.keys() - taken):
            raise ValueError(f"{stray[0]} is a setting of none of these attacks: {', '.join(self.attack)}")
        return self


def changed_settings(attack: Attack) -> list[str]:
    """Words for a trial's name, such as "steps50": one for each `attack_` setting that is not its default."""
    default, names = type(attack)(), _prefixed(type(attack)).values()
    words = (f"{name}{value}" for name in names if (value := getattr(attack, name)) != getattr(default, name))
    return [re.sub(r"[^\w.+-]+", "-", word) for word in words]
