"""The columns of a table. A row stays a vector of numbers: a category is its index, and a gap is NaN."""

import builtins
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    import pandas as pd

Category = str | bool | int | float
GAP_SHARE = 0.1  # of the random values of a column that has gaps


class ColumnType(StrEnum):
    NUMBER = "number"
    INTEGER = "integer"
    BOOLEAN = "boolean"
    CATEGORY = "category"


_CASTS: dict[ColumnType, type] = {ColumnType.INTEGER: int, ColumnType.BOOLEAN: bool}
KindName = Literal["str", "bool", "int", "float"]
_KINDS: dict[KindName, type] = {"str": str, "bool": bool, "int": int, "float": float}


@dataclass(frozen=True)
class Column:
    """What one column holds."""

    name: str
    type: ColumnType = ColumnType.NUMBER
    categories: tuple[Category, ...] = ()  # those that the model lists, and then the data's others
    gaps: bool = False  # the data has missing values here
    # These two are no part of the repr, which enters the fingerprints of models and data.
    listed: int = field(default=0, repr=False, compare=False)  # how many of the categories the model lists
    other_kinds: tuple[KindName, ...] = field(default=(), repr=False)  # of categories that were left out

    @property
    def is_category(self) -> bool:
        return self.type is ColumnType.CATEGORY

    @property
    def is_text(self) -> bool:
        return str in self.kinds

    @property
    def kinds(self) -> set[builtins.type]:
        """The types of its categories, including those that were left out."""
        return {*map(type, self.categories), *(_KINDS[name] for name in self.other_kinds)}

    def with_categories(self, categories: Iterable[Category]) -> "Column":
        """The column with other categories. It still knows the types of those that it had."""
        kept, kinds = tuple(categories), self.kinds
        lost = tuple(name for name, kind in _KINDS.items() if kind in kinds - set(map(type, kept)))
        return replace(self, categories=kept, other_kinds=lost)

    @property
    def datatype(self) -> str:
        """Its type in the Open Inference Protocol. Only FP64 has NaN for a gap in the binary form."""
        kinds = self.kinds if self.is_category else {_CASTS.get(self.type, float)}
        if str in kinds or not kinds:
            return "BYTES"
        return "BOOL" if kinds == {bool} else "FP64" if float in kinds or self.gaps else "INT64"

    def codes(self, categories: Iterable[Category]) -> Tensor:
        """Where each of `categories` is among its own, as float64. One that it lacks is at infinity."""
        places = {each: place for place, each in enumerate(self.categories)}
        return torch.tensor([places.get(each, torch.inf) for each in categories], dtype=torch.float64)

    def cells(self, values: Iterable[float]) -> list[Category | None]:
        """A row's numbers as a client writes them. None is a gap."""
        cast = _whole if self.type is ColumnType.INTEGER else _CASTS.get(self.type, float)
        return [
            None if each != each else self.categories[int(each)] if self.is_category else cast(each)
            for each in values
        ]


@dataclass(frozen=True)
class Schema:
    """The columns of a row, in order."""

    columns: tuple[Column, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def is_plain(self) -> bool:
        """Whether a row is only numbers. Whole ones are then taken for any, as pixels and counts are."""
        return not any(column.is_category or column.gaps for column in self.columns)

    @property
    def has_categories(self) -> bool:
        return any(column.is_category for column in self.columns)

    @property
    def summary(self) -> str:
        """Such as "2 numbers and 1 category, 1 with missing values"."""
        counts = {kind: sum(column.type is kind for column in self.columns) for kind in ColumnType}
        *others, last = (
            f"{count:,} {kind if count == 1 else f'{kind}s'.replace('ys', 'ies')}"
            for kind, count in counts.items()
            if count
        )
        gaps = sum(column.gaps for column in self.columns)
        text = f"{', '.join(others)} and {last}" if others else last
        return f"{text}, {gaps:,} with missing values" if gaps else text

    def take(self, places: Sequence[int]) -> "Schema":
        return Schema(tuple(self.columns[place] for place in places))

    def joined(self, other: "Schema") -> "Schema":
        """These columns, with the further categories of the same columns in `other`."""
        return Schema(
            tuple(
                own.with_categories(dict.fromkeys((*own.categories, *more.categories)))
                for own, more in zip(self.columns, other.columns, strict=True)
            )
        )

    def recoded(self, x: Tensor, source: "Schema") -> Tensor:
        """The rows `x`, (n, d), of the `source` schema, as rows of this one, which has their categories."""
        x = x.to(torch.float64, copy=True)
        for values, old, new in zip(x.T, source.columns, self.columns, strict=True):
            if old.categories:
                present = ~values.isnan()
                values[present] = new.codes(old.categories).to(x)[values[present].long()]
        return x

    def frame(self, x: Tensor) -> "pd.DataFrame":
        """The rows, (n, d), with the types that pandas would give them, and categories as categories."""
        import pandas as pd

        series: list[object] = []
        for column, values in zip(self.columns, x.double().cpu().numpy().T, strict=True):
            if column.is_category:
                codes = np.nan_to_num(values, nan=-1).astype(np.int64)
                series.append(pd.Categorical.from_codes(codes, list(column.categories)))
            elif column.type is ColumnType.NUMBER or column.gaps:
                series.append(values)
            else:
                with np.errstate(invalid="ignore"):
                    typed = values.astype(bool if column.type is ColumnType.BOOLEAN else np.int64)
                series.append(typed if (typed == values).all() else values)
        return pd.DataFrame(dict(enumerate(series))).set_axis(self.names, axis=1)

    def usual(self, x: Tensor | None = None) -> Tensor:
        """One row without gaps, (1, d): of the medians of `x`, (n, d), or of ones and first categories."""
        first = torch.tensor([[float(not column.is_category) for column in self.columns]]).double()
        medians = first if x is None else x.double().nanmedian(dim=0, keepdim=True).values
        return medians.where(~medians.isnan(), first)

    def nearest(self, x: Tensor, rows: Tensor) -> Tensor:
        """The noisy copies `x` of the `rows`, both (n, d), with the rows' categories and whole numbers."""
        x = x.where(self.are(ColumnType.NUMBER).to(x.device), x.round())
        return rows.where(self.are(ColumnType.CATEGORY, ColumnType.BOOLEAN).to(x.device), x)

    def randomised(self, x: Tensor, source: torch.Generator) -> Tensor:
        """Allowed rows from random numbers, (n, d): each category is as likely, and some values are gaps."""
        choices = [len(column.categories) if column.is_category else 2 for column in self.columns]
        # One draw, so that fewer rows are the first of more.
        picks, holes = torch.rand((*x.shape, 2), generator=source, dtype=torch.float64).unbind(dim=2)
        x = self.nearest(x, (picks * torch.tensor(choices)).floor())
        gaps = torch.tensor([column.gaps for column in self.columns])
        return x.masked_fill((gaps & (holes < GAP_SHARE)) | (torch.tensor(choices) == 0), torch.nan)

    def are(self, *types: ColumnType) -> Tensor:
        """Which columns are of these types: (d,) bool."""
        return torch.tensor([column.type in types for column in self.columns])


def table_of(schema: Schema | None) -> Schema | None:
    """The schema, unless rows are only numbers and can be handled without one."""
    return None if schema is None or schema.is_plain else schema


def _whole(value: float) -> int | float:
    return int(value) if value.is_integer() else value
