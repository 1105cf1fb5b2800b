"""Tables and charts as plain numbers, so that what is drawn and the JSON beside it cannot differ."""

from dataclasses import dataclass
from typing import Literal

from extractlab.analysis.replicates import Estimate

TableCell = Estimate | float | str | None
Style = Literal["measured", "curve", "ring", "reference", "anchor", "bars"]
Unit = Literal["text", "percent", "points", "number", "small"]  # percent and points are stored as fractions


@dataclass(frozen=True)
class PaperColumn:
    """A table's heading, and the unit of the numbers under it."""

    title: str
    unit: Unit = "text"


@dataclass(frozen=True)
class PaperTable:
    """Rows of numbers and text under their columns."""

    title: str
    caption: str
    columns: tuple[PaperColumn, ...]
    rows: tuple[tuple[TableCell, ...], ...]

    @property
    def reasons(self) -> list[str]:
        """Why numbers are missing. A missing number points to its reason by its place in this list."""
        entries = (entry for row in self.rows for entry in row if isinstance(entry, Estimate))
        return list(dict.fromkeys(entry.reason for entry in entries if entry.value is None))

    @property
    def texts(self) -> list[list[str]]:
        reasons = self.reasons
        return [
            [_text(entry, column.unit, reasons) for entry, column in zip(row, self.columns, strict=True)]
            for row in self.rows
        ]


@dataclass(frozen=True)
class ChartAxis:
    """The label, unit and scale of one axis."""

    label: str
    unit: Unit = "number"
    log: bool = False
    inverted: bool = False


@dataclass(frozen=True)
class Series:
    """One line, or one set of bars, of a panel."""

    label: str
    x: tuple[float, ...]
    y: tuple[float, ...]
    std: tuple[float | None, ...] = ()  # of y, over seeds
    annotations: tuple[str, ...] = ()  # written beside the points
    low: tuple[float, ...] = ()  # with `high`, a band around y
    high: tuple[float, ...] = ()
    style: Style = "measured"


@dataclass(frozen=True)
class Band:
    """A shaded range of x."""

    label: str
    start: float
    end: float


@dataclass(frozen=True)
class Panel:
    """One pair of axes, and what is drawn on them."""

    x: ChartAxis
    y: ChartAxis
    series: tuple[Series, ...]
    title: str = ""
    bands: tuple[Band, ...] = ()


@dataclass(frozen=True)
class Chart:
    """A figure of one or more panels."""

    title: str
    caption: str
    panels: tuple[Panel, ...]
    table: PaperTable | None = None  # numbers derived from the curves


TableOrChart = PaperTable | Chart


def _text(entry: TableCell, unit: Unit, reasons: list[str]) -> str:
    if entry is None or isinstance(entry, str):
        return "–" if entry is None else entry
    if not isinstance(entry, Estimate):
        entry = Estimate(entry)
    if entry.value is None:
        return f"– [{reasons.index(entry.reason) + 1}]"
    scale, pattern = {"percent": (100, "z.1f"), "points": (100, "z.1f"), "small": (1, ".3g")}.get(
        unit, (1, "z.2f")
    )
    numbers = (format(scale * each, pattern) for each in (entry.value, entry.std) if each is not None)
    return " ± ".join(numbers) + ("%" if unit == "percent" else "")
