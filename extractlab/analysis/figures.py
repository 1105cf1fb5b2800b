"""The report's figures. Each is a Matplotlib Figure of its own, so no global state or screen is needed."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, NullFormatter, PercentFormatter

from extractlab.analysis.comparison import Comparison, Option
from extractlab.analysis.curves import Curves, ScoringSet
from extractlab.analysis.replicates import HARD, SOFT
from extractlab.analysis.switching import Switching
from extractlab.analysis.wording import percent
from extractlab.attacks.recovery import StageCost

# From the Okabe-Ito palette, which stays distinct for colour-blind readers.
COLOURS = {"ads": "#d55e00", "ads-c": "#0072b2"}
SETTING_COLOURS = ("#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#e69f00")
SETTING_MARKERS, ATTACK_MARKERS = "o^Dv", "os^DvPX<>"
INK, MUTED, GRID = "#1c2430", "#66707e", "#e6e9ee"


def tradeoff_figure(comparison: Comparison) -> Figure:
    """Student against served accuracy, for the paper's two attackers."""
    undefended = comparison.undefended
    figure = Figure(figsize=(9.6, 4.3), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    served = undefended.served_accuracy
    left = min(option.served_accuracy for option in comparison.options) - 0.05
    for axes, attack in zip(panels, (SOFT, HARD), strict=True):
        start, even = undefended.outcomes[attack], np.array([left, served])
        axes.plot(even, even + start.accuracy - served, "--", color=MUTED, linewidth=1, label="Break-even")
        for options in comparison.ads_settings:
            _plot_settings(axes, [undefended, *options], attack)
        axes.plot(served, start.accuracy, "o", color=INK, fillstyle="none", markersize=11, label="No defense")
        axes.set_title(
            f"{attack.capitalize()} student", loc="left", fontweight="bold", fontsize=11, color=INK
        )
        axes.set_xlabel("Accuracy served to honest clients")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        style_axes(axes)
    panels[0].set_ylabel("Accuracy of the attacker's student")
    figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=4)
    return figure


def ranking_figure(comparison: Comparison) -> Figure:
    """Every attacker's student against each way to serve the model, beside what honest clients get."""
    options = [option for _, option in comparison.ranked()]
    figure = Figure(figsize=(9.6, 1.2 + 0.27 * len(options)), layout="constrained")
    axes, places = figure.subplots(), range(len(options))
    looks = zip(cycle(SETTING_COLOURS), cycle(ATTACK_MARKERS))
    for attack, (colour, marker) in zip(comparison.undefended.outcomes, looks, strict=False):
        scores = [each.outcomes[attack].accuracy if attack in each.outcomes else np.nan for each in options]
        axes.plot(scores, places, marker, color=colour, markersize=5, alpha=0.8, label=attack.capitalize())
    served = [option.served_accuracy for option in options]
    axes.plot(served, places, "|", color=INK, markersize=13, markeredgewidth=2, label="Honest clients")
    axes.set_yticks(places, [option.name for option in options], fontsize=9)
    axes.set(xlabel="Accuracy", ylim=(len(options) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(frameon=False, loc="outside lower center", ncols=6)
    style_axes(axes)
    return figure


def flip_figure(thresholds: Sequence[float], strengths: Sequence[float]) -> Figure:
    """The share of rows whose label plain ADS changes, against strength, with the tested strengths marked."""
    ordered = np.sort(thresholds)
    onset = ordered[len(ordered) // 100] or np.inf
    grid = np.geomspace(min(min(strengths) / 30, onset), max(strengths) * 3, 400)

    def flipped(at: Sequence[float] | np.ndarray) -> np.ndarray:
        return np.searchsorted(ordered, at, side="right") / len(ordered)

    figure = Figure(figsize=(9.6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(grid, flipped(grid), color=COLOURS["ads"], linewidth=2, label="ADS")
    axes.plot(strengths, flipped(strengths), "o", color=INK, markersize=5, label="Tested strengths")
    for strength, share in zip(strengths, flipped(strengths), strict=True):
        axes.annotate(f"{strength:g}", (strength, share), (-5, 6), textcoords="offset points", ha="right")
    axes.set(xlabel="Strength", ylabel="Labels changed", ylim=(-0.03, 1.05))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    style_axes(axes)
    return figure


def stage_figure(stages: Sequence[StageCost]) -> Figure:
    """The queries and the time of each stage of the extraction."""
    figure = Figure(figsize=(9.6, 1.1 + 0.36 * len(stages)), layout="constrained")
    by_queries, by_time = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    names = [stage.name for stage in stages]
    for axes, title, values, pattern, colour in (
        (by_queries, "Queries", [stage.queries for stage in stages], "{:,.0f}", COLOURS["ads-c"]),
        (by_time, "Seconds", [stage.seconds for stage in stages], "{:.1f}", MUTED),
    ):
        axes.bar_label(axes.barh(names, values, height=0.6, color=colour), fmt=pattern, padding=4)
        axes.set(xlabel=title, xlim=(0, 1.2 * max([*values, 1])))
        style_axes(axes)
        axes.grid(visible=False, axis="y")
    by_queries.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_queries.invert_yaxis()
    return figure


def switching_figure(switching: Switching) -> Figure:
    """Each neuron's switching probability by layer. Those that never switched lie in a band underneath."""
    figure = Figure(figsize=(9.6, 3.6), layout="constrained")
    axes = figure.subplots()
    least = 1 / switching.points
    on = np.concatenate([sorted(layer.on, key=layer.rarer) for layer in switching.layers])
    x = np.concatenate(
        [
            depth + np.linspace(-0.4, 0.4, len(layer.on) + 2)[1:-1]
            for depth, layer in enumerate(switching.layers, 1)
        ]
    )
    rarer = np.minimum(on, switching.points - on) * least
    y = np.where(rarer > 0, rarer, least / 4)
    for chosen, name, marker, colour in (
        (rarer > 0, "Switches", "o", COLOURS["ads-c"]),
        (on == switching.points, "Persistent: always on", "^", COLOURS["ads"]),
        (on == 0, "Dead: always off", "x", INK),
    ):
        axes.semilogy(
            x[chosen], y[chosen], marker, color=colour, markersize=5, label=f"{name} ({chosen.sum()})"
        )
    axes.axhspan(least / 8, least / 2, color=GRID, zorder=0)
    decades = [10.0**-power for power in range(1, int(np.log10(switching.points)) + 1)]
    axes.set_yticks([0.5, *decades, least / 4], ["0.5", *(f"{each:g}" for each in decades), "never"])
    axes.minorticks_off()
    depths = range(1, len(switching.layers) + 1)
    axes.set(xlabel="Hidden layer", ylabel="Switching probability", xticks=depths, ylim=(least / 8, 0.8))
    axes.set_xlim(0.5, len(depths) + 0.5)
    axes.vlines([depth - 0.5 for depth in depths[1:]], least / 8, 0.8, MUTED, linewidth=0.5)
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    style_axes(axes)
    axes.grid(visible=False, axis="x")
    return figure


def curves_figure(curves: Curves) -> Figure:
    """Agreement against queries, one panel for each set of inputs."""
    figure = Figure(figsize=(9.6, 4.2 + 0.12 * len(curves.lines)), layout="constrained")
    panels = figure.subplots(1, len(curves.measures), squeeze=False)[0]
    for axes, measure in zip(panels, curves.measures, strict=True):
        _plot_curves(axes, curves, measure)
    panels[0].set_ylabel("Agreement with the model")
    figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=2)
    return figure


def _plot_curves(axes: Axes, curves: Curves, measure: ScoringSet) -> None:
    """Draw the curves on one set of inputs.

    The scale is logarithmic in the errors, and linear from one error to none, so that 100% has a place.
    """
    student_markers, column = cycle("sPX<>"), measure.column
    for index, curve in enumerate(curves.lines):
        colour = COLOURS["ads"] if curve.is_student else SETTING_COLOURS[index % len(SETTING_COLOURS)]
        marker = next(student_markers) if curve.is_student else SETTING_MARKERS[index % len(SETTING_MARKERS)]
        style, points = marker + ("--" if curve.is_student else "-"), curve.points
        x, y = [each.mean("queries") for each in points], [1 - each.mean(column) for each in points]
        axes.plot(x, y, style, color=colour, markersize=5, label=curve.name)
        worst, best = (
            [1 - each.lowest(column) for each in points],
            [1 - each.highest(column) for each in points],
        )
        axes.vlines(x, worst, best, colour)
        axes.hlines(
            y,
            [each.lowest("queries") for each in points],
            [each.highest("queries") for each in points],
            colour,
        )
    axes.axhline(1 - measure.majority_share, color=MUTED, linestyle=":", label="Most common label")
    axes.set_xscale("log")
    axes.set_yscale("symlog", linthresh=1 / measure.rows, linscale=0.5)
    errors = [*(10.0**-power for power in range(int(np.log10(measure.rows)) + 1)), 0]
    axes.set_yticks(errors, [percent(1 - each) for each in errors])
    axes.set(xlabel="Queries", ylim=(1.2, -0.4 / measure.rows))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_title(f"{measure.rows:,} {measure.inputs}", loc="left", fontsize=10, color=INK)
    style_axes(axes)


def _plot_settings(axes: Axes, options: Sequence[Option], attack: str) -> None:
    """A line from no defense through rising strengths, with each point's range over seeds."""
    defense = options[-1].defense
    colour = COLOURS[defense.name]
    outcomes = [option.outcomes[attack] for option in options]
    x = [option.served_accuracy for option in options]
    y = [outcome.accuracy for outcome in outcomes]
    axes.plot(x, y, "o-", color=colour, markersize=5, label=defense.title)
    axes.vlines(x, [each.lowest() for each in outcomes], [each.highest() for each in outcomes], colour)


def style_axes(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)
    axes.tick_params(which="both", color=MUTED, labelcolor=INK)
    axes.grid(color=GRID)
    axes.set_axisbelow(True)
