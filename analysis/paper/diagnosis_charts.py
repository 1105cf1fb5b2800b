"""The ADS-C paper's Table 1 and its figures of the teacher and the penalty, from a sweep's diagnosis.json.

A number there is null where it is infinite or undefined. Such points are left out.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from extractlab.analysis.distillation.tables import ResultColumn, ResultTable
from extractlab.analysis.replicates import SOFT
from extractlab.analysis.wording import percent
from extractlab.defenses.methods.none import UNDEFENDED
from paper.charts import Band, Chart, ChartAxis, Panel, Series, Style
from paper.grid import PaperGrid, Unanswerable
from paper.tables import NOT_BEST, poisoned
from paper.tradeoffs import damage

DiagnosisRecord = Mapping[str, Any]
STRENGTH, MARGIN = ChartAxis("Strength λ", log=True), ChartAxis("Margin (log-units)", log=True)
FLIPPED = ChartAxis("Labels changed by ADS", "percent")


def confidence(record: DiagnosisRecord) -> ResultTable:
    """Table 1, with the other numbers that section 5 gives of each teacher."""
    found, step = record["diagnosis"], record["calibration"]
    medians, regimes, spread = found["confidence"], found["regimes"], found["margins"]["percentiles"]
    rows = (
        ("Accuracy", percent(found["accuracy"])),
        ("Median top probability", f"{medians['top_probability']:.6f}"),
        ("Median non-target mass", medians["non_target_mass"]),
        ("Median entropy (nats)", medians["entropy"]),
        *((f"Margin, {each}th percentile", spread[each]) for each in ("10", "50", "90")),
        ("Margins below 1", percent(found["margins"]["share_below_one"])),
        ("Median contrast", found["contrast"]["percentiles"]["50"]),
        ("Rank correlation of contrast and margin", found["contrast"]["spearman"]),
        ("Greatest strength that changes at most 1% of labels", regimes["critical"]),
        ("Inert below strength (5% changed)", regimes["inert_below"]),
        ("Median flip threshold", regimes["transition"]),
        ("Saturated above strength (80% changed)", regimes["saturated_above"]),
        ("Step ε", step["epsilon"]),
        ("Its relative error", step["relative_error"]),
    )
    return ResultTable(
        "The teacher and the penalty",
        f"On {found['rows']:,} held-out rows of {found['classes']} classes, with no student trained. Margins "
        "are in log-units. A dash is a number that is infinite or undefined.",
        (ResultColumn("Quantity"), ResultColumn("Value", "small")),
        rows,
    )


def margins(record: DiagnosisRecord) -> Chart:
    """Figure 2."""
    found = record["diagnosis"]["margins"]
    centres = [math.sqrt(low * high) for low, high in pairwise(found["edges"])]
    density = _series("Rows in each bin", centres, found["shares"], "curve")
    named = {f"p{each}": found["percentiles"][each] for each in ("5", "25", "50", "75", "95")}
    named = {name: value for name, value in named.items() if value}
    box = Series("Percentiles", tuple(named.values()), (0.0,) * len(named), annotations=tuple(named))
    return Chart(
        "Margins",
        "How far the top logit leads the runner-up, in bins of equal width on the logarithmic axis.",
        (Panel(MARGIN, ChartAxis("Share of rows", "percent"), (density, box)),),
    )


def penalty_by_rank(record: DiagnosisRecord) -> Chart:
    """Figure 3."""
    found = record["diagnosis"]["ranks"]
    means = tuple(found["mean_penalty"])
    return Chart(
        "The penalty by class rank",
        f"Rank 0 is the teacher's answer. On {percent(found['share_boosted_deep'])} of the rows, the class "
        "that is pushed hardest has rank 5 or beyond.",
        (
            Panel(
                ChartAxis("Class rank"),
                ChartAxis("Mean penalty"),
                (Series("Penalty", tuple(range(len(means))), means),),
            ),
        ),
    )


def margin_blindness(record: DiagnosisRecord) -> Chart:
    """Figure 4. A contrast may be negative, and its axis is logarithmic only if none is."""
    found = record["diagnosis"]
    bins = [each for each in found["contrast"]["bins"] if None not in each.values() and each["margin"] > 0]
    if not bins:
        raise Unanswerable("the teacher has no finite margin above 0")
    x, low, median, high = (tuple(each[key] for each in bins) for key in ("margin", "low", "median", "high"))
    contrast = Series("Median contrast, and the middle half", x, median, low=low, high=high)
    boundary = Series("Contrast equals margin", x, x, style="reference")
    cascade = _series("ADS", found["curve"]["strengths"], found["curve"]["flipped"], "curve")
    return Chart(
        "Margin blindness",
        "Left: the contrast is the rate at which the penalty lets a rival class gain on the top one. Right: "
        "the share of labels that plain ADS changes. ADS-C stops each row short of that.",
        (
            Panel(MARGIN, ChartAxis("Contrast", log=min(low) > 0), (contrast, boundary)),
            Panel(STRENGTH, FLIPPED, (cascade,)),
        ),
    )


def regimes(record: DiagnosisRecord, grid: PaperGrid) -> Chart:
    """Figure 5, with the cost that the diagnosis predicts."""
    anchor, cells = grid.require(UNDEFENDED, SOFT), poisoned(grid.curve(SOFT, "ads"), "ADS")
    found, strengths = record["diagnosis"], tuple(cell.defense.strength for cell in cells)
    inert, saturated = found["regimes"]["inert_below"], found["regimes"]["saturated_above"]
    ends = [each for each in (*strengths, inert, saturated) if each]
    first, last = min(ends) / 3, max(ends) * 3
    bands = [Band("Inert", first, inert)] if inert else []
    bands += [Band("Saturated", saturated, last)] if saturated else []
    curve = zip(found["curve"]["strengths"], found["curve"]["predicted_cost"], strict=True)
    predicted = [cost if first <= strength <= last else None for strength, cost in curve]
    lost = tuple(anchor.accuracy - cell.accuracy for cell in cells)
    series = (
        Series("Served answers", strengths, tuple(cell.cost for cell in cells)),
        Series("Soft student", strengths, lost, tuple(damage(cell, anchor).std for cell in cells)),
        _series("Predicted for served answers", found["curve"]["strengths"], predicted, "reference"),
    )
    return Chart(
        "The three regimes of plain ADS",
        f"Inert while it changes at most 5% of the labels, and saturated from 80%. {NOT_BEST}",
        (Panel(STRENGTH, ChartAxis("Accuracy lost", "points"), series, bands=tuple(bands)),),
    )


def temperature_shift(record: DiagnosisRecord) -> Chart:
    """Figure 6."""
    curve = record["diagnosis"]["curve"]
    shares = {"1": curve["flipped"], **curve["flipped_at_temperature"]}
    series = tuple(_series(f"T={name}", curve["strengths"], each, "curve") for name, each in shares.items())
    return Chart(
        "Temperature moves the transition",
        "Serving at temperature T divides every flip threshold by T. This is computed, with no student.",
        (Panel(STRENGTH, FLIPPED, series),),
    )


def calibration(record: DiagnosisRecord) -> Chart:
    """Figure 15, beside the relative error, by which a step is chosen."""
    found, panels = record["calibration"], []
    steps = [each["epsilon"] for each in found["curve"]]
    for key, title in (("magnitude_ratio", "Magnitude ratio"), ("relative_error", "Relative error")):
        values = [each[key] for each in found["curve"]]
        chosen = Series("The step in use", (found["epsilon"],), (found[key],), style="anchor")
        series = (_series("Finite difference", steps, values, "measured"), chosen)
        log = key == "relative_error" and min(values) > 0
        panels.append(Panel(ChartAxis("Step ε", log=True), ChartAxis(title, log=log), series))
    return Chart(
        "Calibration of the step", "The finite difference against the exact derivative.", tuple(panels)
    )


def floor_effects(record: DiagnosisRecord) -> ResultTable:
    """Appendix C, as far as it needs no student."""
    keys = ("strength", "floor", "effective_strength", "served_kl", "measured_cost")
    titles = ("Strength", "Floor", "Mean effective strength", "Served KL")
    return ResultTable(
        "What the margin floor lets through",
        "ADS-C on the held-out rows, with no student trained.",
        (
            *(ResultColumn(title, "small") for title in titles),
            ResultColumn("Accuracy cost (points)", "points"),
        ),
        tuple(tuple(each[key] for key in keys) for each in record["diagnosis"]["floors"]),
    )


def _series(label: str, xs: Sequence[float], ys: Sequence[float | None], style: Style) -> Series:
    kept = [(x, y) for x, y in zip(xs, ys, strict=True) if y is not None]
    return Series(label, tuple(x for x, _ in kept), tuple(y for _, y in kept), style=style)
