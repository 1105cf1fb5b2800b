"""What a sweep file may say."""

from collections.abc import Hashable
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    model_validator,
)

from extractlab.cryptanalysis.settings import Settings

Value = TypeVar("Value", bound=Hashable)


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _distinct(values: list[Value]) -> list[Value]:
    if len(set(values)) < len(values):
        raise ValueError("a value is listed twice")
    return values


def _as_number(value: object) -> object:
    """YAML reads 1e6 as text, and yes as a truth value that would pass for 1."""
    if isinstance(value, bool):
        raise ValueError("a number is needed, not true or false")
    return float(value) if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(_as_number)]
Real = Annotated[float, BeforeValidator(_as_number), Field(allow_inf_nan=False)]
Count = Annotated[Whole, Field(ge=1)]
Seed = Annotated[Whole, Field(ge=0, lt=2**32)]
Axis = Annotated[list[Value], Field(min_length=1), BeforeValidator(_as_list), AfterValidator(_distinct)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class VictimSpec(Section):
    model: Path | None = None
    demo: Literal["digits"] | None = None
    balanced: Annotated[list[Count], Field(min_length=3)] | None = None  # widths, input first
    data: Path | None = None
    persistent: dict[Count, Count] = {}  # hidden layer, from 1 -> neurons that are always on
    bounds: tuple[Real, Real] | None = None
    seed: Seed = 0  # of the victim, the split of its data and the inputs that score every copy

    @model_validator(mode="after")
    def _is_one_victim(self) -> Self:
        if sum(source is not None for source in (self.model, self.demo, self.balanced)) != 1:
            raise ValueError("give exactly one of model, demo and balanced")
        if self.data and not self.model:
            raise ValueError("data goes only with model")
        if self.balanced and self.balanced[-1] < 2:
            raise ValueError("the last width of balanced is the number of classes, so it must be 2 or more")
        hidden = dict(enumerate((self.balanced or [])[1:-1], 1))
        for depth, count in self.persistent.items():
            if count > hidden.get(depth, 0):
                raise ValueError(
                    f"persistent needs balanced, with {count} or more neurons in hidden layer {depth}"
                )
        return self


class ExtractionGrid(Section):
    seeds: Axis[Seed]
    max_queries: Axis[Count]
    cross_layer: Axis[StrictBool] = [Settings.cross_layer]
    replicas: Axis[Count] = [Settings.replicas]
    marks_per_parameter: Axis[Annotated[Real, Field(gt=0)]] = [Settings.marks_per_parameter]
    growth_steps: Axis[Annotated[Whole, Field(ge=0)]] = [Settings.growth_steps]
    tail_steps: Axis[Count] = [Settings.tail_steps]

    @property
    def attack_axes(self) -> dict[str, list]:
        """The values of each field of the attack's `Settings`, apart from the seed."""
        return self.model_dump(exclude={"seeds", "max_queries"})


class ExtractionSweep(Section):
    format_version: Literal[1]
    kind: Literal["extraction"]
    victim: VictimSpec
    grid: ExtractionGrid
