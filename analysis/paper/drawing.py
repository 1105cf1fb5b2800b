"""Draws a chart. Every label is plain text: a dollar sign in a user's name must not start mathematics."""

from itertools import cycle

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis as Scale
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, NullFormatter

from extractlab.analysis.figures import COLOURS, GRID, INK, MUTED, style_axes
from paper.charts import Chart, ChartAxis, Panel, Series

_FIXED = {"ADS": COLOURS["ads"], "ADS-C": COLOURS["ads-c"]}
_OTHERS = ("#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c613c", "#7f7f00")
_MARKERS = "osD^vPX<>"
_TEXT_DISTANCE = 0.06  # of the panel's size: annotations any closer would overprint
_PANELS_PER_ROW = 3


def draw(chart: Chart, heading: str = "") -> Figure:
    """Draw the chart. A series has the same look in every panel, so one legend serves them all."""
    labels = list(dict.fromkeys(each.label for panel in chart.panels for each in panel.series))
    looks = _looks(chart)
    columns = min(len(chart.panels), _PANELS_PER_ROW)
    lines = -(-len(chart.panels) // columns)
    figure = Figure(
        figsize=(9.6, 0.7 + 3.5 * lines + 0.07 * len(labels) + 0.2 * len(heading.splitlines())),
        layout="constrained",
    )
    handles: dict[str, Artist] = {}
    for index, panel in enumerate(chart.panels, 1):
        axes = figure.add_subplot(lines, columns, index)
        _draw_panel(axes, panel, looks)
        handles |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    names = [label for label in labels if label in handles]
    figure.legend(
        [handles[each] for each in names], names, frameon=False, loc="outside lower center", ncols=3
    )
    if heading:
        figure.suptitle(heading, x=0.01, ha="left", fontsize=9, color=INK)
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    return figure


def _looks(chart: Chart) -> dict[str, tuple[str, str]]:
    colours, markers = cycle(_OTHERS), cycle(_MARKERS)
    looks: dict[str, tuple[str, str]] = {}
    for series in (each for panel in chart.panels for each in panel.series):
        if series.label not in looks and series.style not in ("reference", "anchor", "ring"):
            looks[series.label] = _FIXED.get(series.label) or next(colours), next(markers)
    return looks


def _draw_panel(axes: Axes, panel: Panel, looks: dict[str, tuple[str, str]]) -> None:
    axes.set(xscale="log" if panel.x.log else "linear", yscale="log" if panel.y.log else "linear")
    bars = [series for series in panel.series if series.style == "bars"]
    dashes = cycle(("--", ":", "-."))
    for series in panel.series:
        if series.style == "reference":
            axes.plot(series.x, series.y, next(dashes), color=MUTED, linewidth=1, label=series.label)
        elif series.style == "anchor":
            axes.plot(series.x, series.y, "*", color=INK, markersize=12, label=series.label, zorder=4)
        elif series.style == "ring":  # stays visible on top of another point
            axes.plot(series.x, series.y, "o", color=INK, fillstyle="none", markersize=16, label=series.label)
        elif series.style == "bars":
            width = 0.8 / len(bars)
            places = np.arange(len(series.x)) + width * (bars.index(series) + 0.5) - 0.4
            colour = looks[series.label][0]
            axes.bar(places, series.y, width, yerr=_errors(series), color=colour, label=series.label)
        else:
            _draw_line(axes, series, *looks[series.label])
    for band in panel.bands:
        axes.axvspan(band.start, band.end, color=GRID, alpha=0.7, zorder=0)
        place = axes.get_xaxis_transform()
        axes.text(np.sqrt(band.start * band.end), 0.98, band.label, transform=place, ha="center", va="top")
    _label(axes.xaxis, panel.x)
    _label(axes.yaxis, panel.y)
    if bars:
        axes.set_xticks(range(len(bars[0].x)), [f"{each:g}" for each in bars[0].x])
    axes.set_title(panel.title, loc="left", fontweight="bold", fontsize=10, color=INK)
    style_axes(axes)
    _annotate(axes, panel)


def _draw_line(axes: Axes, series: Series, colour: str, marker: str) -> None:
    shape = "-" if series.style == "curve" else f"{marker}-"
    axes.errorbar(
        series.x, series.y, _errors(series), fmt=shape, color=colour, markersize=4.5, label=series.label
    )
    if series.low:
        axes.fill_between(series.x, series.low, series.high, color=colour, alpha=0.2, linewidth=0)


def _errors(series: Series) -> list[float] | None:
    return [each or 0.0 for each in series.std] if any(series.std) else None


def _label(scale: Scale, axis: ChartAxis) -> None:
    factor = 100 if axis.unit in ("percent", "points") else 1
    suffix = "%" if axis.unit == "percent" else ""
    scale.set_label_text(f"{axis.label} (points)" if axis.unit == "points" else axis.label)
    scale.set_major_formatter(FuncFormatter(lambda value, _: f"{round(factor * value, 12):zg}{suffix}"))
    low, high = sorted(scale.get_view_interval())
    # Within one decade, a logarithmic axis may have no major tick at all.
    scale.set_minor_formatter(
        scale.get_major_formatter() if axis.log and high < 10 * low else NullFormatter()
    )
    scale.set_inverted(axis.inverted)


def _annotate(axes: Axes, panel: Panel) -> None:
    axes.autoscale_view()
    to_panel = axes.transScale + axes.transLimits
    taken: list[np.ndarray] = []
    for series in panel.series:
        # The strongest setting first: it is the one worth naming where points crowd.
        for x, y, text in reversed(list(zip(series.x, series.y, series.annotations, strict=False))):
            place = to_panel.transform((x, y))
            if text and all(np.abs(place - other).max() > _TEXT_DISTANCE for other in taken):
                taken.append(place)
                axes.annotate(text, (x, y), (5, 3), textcoords="offset points", fontsize=8, color=MUTED)
