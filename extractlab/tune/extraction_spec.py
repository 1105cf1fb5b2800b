"""What a sweep file of `kind: extraction` may say."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from extractlab.attacks.registry import ATTACKS
from extractlab.tune.attack_grid import AttackGrid
from extractlab.tune.fields import Axis, Count, Real, Section, Seed, Whole, one_of


class VictimSpec(Section):
    """The key `victim`."""

    model: Path | None = None
    demo: Literal["digits"] | None = None
    balanced: Annotated[list[Count], Field(min_length=3)] | None = None  # widths, input first
    data: Path | None = None
    target: str | None = None  # the column of labels, if the data is a table
    persistent: dict[Count, Count] = Field(default={})  # hidden layer, from 1 -> neurons that are always on
    bounds: tuple[Real, Real] | None = None
    seed: Seed = 0  # of the victim, the split of its data and the inputs that score every copy

    @model_validator(mode="after")
    def _is_one_victim(self) -> Self:
        if sum(source is not None for source in (self.model, self.demo, self.balanced)) != 1:
            raise ValueError("give exactly one of model, demo and balanced")
        if self.data and not self.model:
            raise ValueError("data goes only with model")
        if self.target and not self.data:
            raise ValueError("target goes only with data")
        if self.balanced and self.balanced[-1] < 2:
            raise ValueError("the last width of balanced is the number of classes, so it must be 2 or more")
        hidden = dict(enumerate((self.balanced or [])[1:-1], 1))
        for depth, count in self.persistent.items():
            if count > hidden.get(depth, 0):
                raise ValueError(
                    f"persistent needs balanced, with {count} or more neurons in hidden layer {depth}"
                )
        return self


_DEFAULT_ATTACKS = ["cryptanalytic", "hard"]
_DEFAULT = ATTACKS[_DEFAULT_ATTACKS[0]]().model_dump()


class ExtractionGrid(AttackGrid):
    """The `grid`: every combination of its values is a trial. An attack takes those settings that it has."""

    attack: Axis[Annotated[str, one_of(ATTACKS)]] = Field(default=_DEFAULT_ATTACKS)
    seeds: Axis[Seed]
    max_queries: Axis[Count]
    cross_layer: Axis[StrictBool] = Field(default=[_DEFAULT["cross_layer"]])
    replicas: Axis[Count] = Field(default=[_DEFAULT["replicas"]])
    marks_per_parameter: Axis[Annotated[Real, Field(gt=0)]] = Field(default=[_DEFAULT["marks_per_parameter"]])
    growth_steps: Axis[Annotated[Whole, Field(ge=0)]] = Field(default=[_DEFAULT["growth_steps"]])
    tail_steps: Axis[Count] = Field(default=[_DEFAULT["tail_steps"]])


class ExtractionSweep(Section):
    """A whole sweep file of `kind: extraction`."""

    format_version: Literal[1]
    kind: Literal["extraction"]
    victim: VictimSpec
    grid: ExtractionGrid
