"""Charts as plain numbers, so that what is drawn and the JSON beside it cannot differ."""

from dataclasses import dataclass
from typing import Literal

from extractlab.analysis.distillation.tables import ResultTable, Unit

Style = Literal["measured", "curve", "ring", "reference", "anchor", "bars"]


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
    table: ResultTable | None = None  # numbers derived from the curves


TableOrChart = ResultTable | Chart
