"""The curves of a price list: how close a copy comes to each goal, against its queries."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from extractlab.analysis.figures import INK, MUTED, style_axes
from extractlab.analysis.price_list import PriceList
from extractlab.analysis.price_wording import COPIES, attack_title, serving_name
from extractlab.attacks.planning import AttackerHas
from extractlab.defenses.serving import has_guard
from extractlab.evaluation.goals import Goal
from extractlab.evaluation.prices import AttackCurve, attack_curves, readable

SERVING_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#e69f00")  # Okabe and Ito's
# Lines often coincide, since every serving gives the labels. Each is thinner than the one below it.
SERVING_WIDTHS = (4.0, 2.6, 1.3, 0.5)
_AGREEMENT_TICKS = (0, 0.5, 0.9, 0.99, 0.999, 1)
_LAST_ERROR = 3e-4  # the agreement scale is logarithmic in the errors down to this, and linear from there


def price_figure(prices: PriceList) -> Figure:
    """For each serving, the best copy that any attack has made by each number of queries."""
    figure, panels = _panels(3.3)
    for axes, goal in zip(panels, Goal, strict=True):
        looks = zip(
            prices.shown if prices.settings else prices.listed,
            cycle(SERVING_COLOURS),
            cycle(SERVING_WIDTHS),
            strict=False,
        )
        for serving, colour, width in looks:
            style = (
                {"linewidth": 1.6, "linestyle": (0, (3, 1))} if has_guard(serving) else {"linewidth": width}
            )
            curves = attack_curves(readable(prices.points, serving))
            best = dict(sorted(each for curve in curves for each in curve.medians(goal, prices.baseline)))
            figures = np.maximum.accumulate(list(best.values())) if best else np.zeros(0)
            line: dict[str, Any] = {
                "color": colour,
                **style,
                "label": _text(serving_name(serving)),
            }
            axes.plot(list(best), _height(goal, figures), drawstyle="steps-post", **line)
            price, needed = prices.price(serving, goal), prices.baseline.needed(goal)
            if price.queries is not None and needed is not None:
                axes.plot(price.queries, _height(goal, needed), "o", color=colour, markersize=4 + 2 * width)
    return _finished(figure, panels, prices, columns=6)


def attack_figure(prices: PriceList, serving: str) -> Figure:
    """Every attack's median over seeds against one serving. Those without data are dotted."""
    curves = attack_curves(readable(prices.points, serving))
    names = list(dict.fromkeys(curve.first.attack for curve in curves))
    figure, panels = _panels(3.4 + 0.05 * len(names))
    for axes, goal in zip(panels, Goal, strict=True):
        for curve in curves:
            _plot_attack(axes, curve, goal, prices, names)
    return _finished(figure, panels, prices, columns=4)


def _plot_attack(axes: Axes, curve: AttackCurve, goal: Goal, prices: PriceList, names: Sequence[str]) -> None:
    if medians := curve.medians(goal, prices.baseline):
        queries, figures = zip(*medians, strict=True)
        place, has_data = names.index(curve.first.attack), curve.first.attacker_has is AttackerHas.DATA
        axes.plot(
            queries,
            _height(goal, np.array(figures)),
            "o" * (len(queries) == 1) + ("-" if has_data else ":"),
            color=colormaps["tab20"]((2 * place + place // 10) % 20),
            linewidth=1.4,
            label=_text(attack_title(curve.first.attack)),
        )


def _panels(height: float) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(10.5, height), layout="constrained")
    return figure, list(figure.subplots(1, len(Goal)))


def _height(goal: Goal, figures: np.ndarray | float) -> np.ndarray:
    """Where figures stand on the panel's axis: a score as it is, and an agreement by its errors."""
    return np.asarray(figures) if goal is Goal.USEFUL else 1 - np.asarray(figures)


def _finished(figure: Figure, panels: Sequence[Axes], prices: PriceList, columns: int) -> Figure:
    baseline, metric = prices.baseline, prices.baseline.task.metric
    queries = [max(1, point.queries) for point in prices.points]
    queries += (price.queries for price in prices.prices.values() if price.queries)
    measures = (metric.label, "same decisions on real rows", "same on made-up inputs")
    for axes, goal, measure in zip(panels, Goal, measures, strict=True):
        if (needed := baseline.needed(goal)) is not None:
            axes.axhline(float(_height(goal, needed)), color=INK, linestyle="--", linewidth=1, label="Goal")
        axes.set_title(f"{COPIES[goal].capitalize()}: {measure}", loc="left", fontsize=10, color=INK)
        axes.set(xlim=(min(queries) / 1.5, max(queries) * 1.5), xscale="log", xlabel="Queries")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _count(value)))
        if goal is Goal.USEFUL:
            if baseline.model_score is not None:
                axes.axhline(baseline.model_score, color=MUTED, linestyle=":", linewidth=1, label="The model")
            if not metric.ranks:
                axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        else:
            axes.set_yscale("symlog", linthresh=_LAST_ERROR, linscale=0.3)
            axes.set_yticks(
                [1 - each for each in _AGREEMENT_TICKS[1:]],
                [f"{100 * each:g}%" for each in _AGREEMENT_TICKS[1:]],
            )
            axes.set_ylim(1.1, -_LAST_ERROR / 2)
        axes.xaxis.set_major_locator(LogLocator(numticks=5))
        axes.xaxis.set_minor_locator(NullLocator())
        style_axes(axes)
    handles: dict[str, Artist] = {}
    for axes in panels:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles.setdefault(label, handle)
    figure.legend(handles.values(), handles, frameon=False, loc="outside lower center", ncols=columns)
    return figure


def _count(value: float) -> str:
    return f"{value / 1e6:g} million" if value >= 1e6 else f"{value:,.0f}"


def _text(label: str) -> str:
    return label.replace("$", r"\$")  # Matplotlib would read it as mathematics
