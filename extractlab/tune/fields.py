"""The kinds of value that sweep files hold."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

Value = TypeVar("Value")


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _distinct(values: list[Value]) -> list[Value]:
    if any(values.count(value) > 1 for value in values):
        raise ValueError("a value is listed twice")
    return values


def as_number(value: object) -> object:
    """The value as a number. YAML reads 1e6 as text, and yes as a truth value that would pass for 1."""
    if isinstance(value, bool):
        raise ValueError("a number is needed, not true or false")
    if not isinstance(value, str):
        return value
    try:
        return float(re.sub(r"^0,", "0.", value))  # 0,5 can mean neither a list nor thousands
    except ValueError:
        raise ValueError(f"{value} is not a number. Write 0.5 or 10000, and a list as [1, 3]") from None


Whole = Annotated[int, BeforeValidator(as_number)]
Real = Annotated[float, BeforeValidator(as_number), Field(allow_inf_nan=False)]
Count = Annotated[Whole, Field(ge=1)]
Seed = Annotated[Whole, Field(ge=0, lt=2**32)]
Axis = Annotated[list[Value], Field(min_length=1), BeforeValidator(_as_list), AfterValidator(_distinct)]


class Section(BaseModel):
    """A part of a sweep file, which takes no unknown key."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def nearest(word: object, valid: Collection[str]) -> str:
    return get_close_matches(str(word), valid, n=1, cutoff=0)[0]


def one_of(names: Collection[str]) -> BeforeValidator:
    """A check for a name in any letter case, whose error suggests the nearest."""

    def check(name: object) -> object:
        name = next(
            (known for known in names if isinstance(name, str) and known.lower() == name.lower()), name
        )
        if not isinstance(name, str) or name not in names:
            raise ValueError(
                f"{name} is not one of {', '.join(names)}; the nearest is {nearest(name, names)}"
            )
        return name

    return BeforeValidator(check)
