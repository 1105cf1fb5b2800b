"""The ADS-C paper's figures of ADS, ADS-C and softening. Each raises Unanswerable without its trials."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from extractlab.analysis.distillation.tables import ResultColumn, ResultTable
from extractlab.analysis.replicates import HARD, SOFT, Replicates
from extractlab.defenses.composition import DEFAULT_FLOOR
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import make_defense
from paper.charts import Chart, ChartAxis, Panel, Series
from paper.grid import PaperGrid, Unanswerable
from paper.tables import SOFT_ONLY, decomposition, poisoned
from paper.tradeoffs import advantage_at_matched_kl, decompose, matched_damage_cost

STUDENT = ChartAxis("Soft student's accuracy", "percent")
COST = ChartAxis("Served accuracy lost", "points")


def students(
    label: str, cells: Sequence[Replicates], x: Callable[[Replicates], float], **looks: Any
) -> Series:
    """Student accuracy against `x`."""
    spreads = tuple(cell.estimate().std for cell in cells)
    return Series(label, tuple(map(x, cells)), tuple(cell.accuracy for cell in cells), spreads, **looks)


def cost(cell: Replicates) -> float:
    return cell.cost


def strengths(cells: Sequence[Replicates]) -> tuple[str, ...]:
    return tuple(f"λ={cell.defense.strength:g}" if cell.defense.strength else "" for cell in cells)


def cost_plane(grid: PaperGrid, curves: Sequence[Series]) -> Panel:
    """A panel of `curves`, of student accuracy against cost, with the lines that help to read them."""
    anchor = grid.require(UNDEFENDED, SOFT)
    widest = min(max(x for curve in curves for x in curve.x), anchor.accuracy)
    guides = [students("No defense", [anchor], cost, style="anchor")]
    if widest > 0:
        even = anchor.accuracy, anchor.accuracy - widest
        guides.append(Series("Break-even", (0.0, widest), even, style="reference"))
    return Panel(COST, STUDENT, (*(curve for curve in curves if curve.x), *guides))


def main_result(grid: PaperGrid) -> Chart:
    """Figure 9, with the hard student, which the paper gives only in its text."""
    ads, budgeted = grid.curve(SOFT, "ads"), grid.curve(SOFT, "ads-c")
    poisoned([*ads, *budgeted], "ADS or ADS-C")
    named = {"ADS": ads, "ADS-C": budgeted}
    panel = cost_plane(grid, [students(name, c, cost, annotations=strengths(c)) for name, c in named.items()])
    extra = []
    if budgeted and (matched := matched_damage_cost(budgeted[-1], ads).value):
        label = f"ADS spends {100 * matched:.1f} points to match ADS-C"
        extra.append(Series(label, (0.0, matched), (budgeted[-1].accuracy,) * 2, style="reference"))
    if budgeted and (hard := grid.cell(budgeted[-1].defense, HARD)):
        extra.append(students("Hard student against ADS-C", [hard], cost, style="ring"))
    teacher = grid.require(UNDEFENDED, SOFT).mean("victim_accuracy")
    series = tuple(replace(each, x=tuple(teacher - x for x in each.x)) for each in (*panel.series, *extra))
    return Chart(
        "Student against served accuracy",
        f"Below the break-even line the student loses more than honest clients do. {SOFT_ONLY}",
        (Panel(ChartAxis("Served accuracy", "percent", inverted=True), STUDENT, series),),
    )


def temperatures(grid: PaperGrid) -> Chart:
    """Figure 7."""
    arms = {each: grid.curve(SOFT, "ads", temperature=each) for each in (1.0, *grid.values("temperature"))}
    if not any(cells for each, cells in arms.items() if each != 1):
        raise Unanswerable("ADS was not run at a temperature")
    curves = [students(f"ADS, T={each:g}", cells, cost) for each, cells in arms.items()]
    panel = cost_plane(grid, [*curves, students("ADS-C", grid.curve(SOFT, "ads-c"), cost)])
    alone = [cell for each in sorted(arms) if (cell := grid.cell(make_defense(temperature=each), SOFT))]
    softening = students("Temperature alone", alone, lambda cell: cell.defense.settings["temperature"])
    return Chart(
        "Constant temperature",
        f"Left: ADS at each temperature, through rising strengths. Right: no penalty. {SOFT_ONLY}",
        (panel, Panel(ChartAxis("Temperature"), STUDENT, (softening,))),
    )


def decomposition_bars(grid: PaperGrid) -> Chart:
    """Figure 10. The parts stand side by side, because either may be negative."""
    table, anchor = decomposition(grid), grid.require(UNDEFENDED, SOFT)
    pairs = {
        cell.defense.strength: decompose(cell, budgeted, anchor)
        for cell in poisoned(grid.curve(SOFT, "ads"), "ADS")
        if (budgeted := grid.cell(make_defense("ads-c", cell.defense.strength), SOFT))
    }
    series = []
    for label, part in (("Argmax-safe part", "safe"), ("Flip collateral", "collateral")):
        found = [getattr(each, part) for each in pairs.values()]
        values, spreads = tuple(each.value for each in found), tuple(each.std for each in found)
        series.append(Series(label, tuple(pairs), values, spreads, style="bars"))
    costs = tuple(grid.require(make_defense("ads", each), SOFT).cost for each in pairs)
    series.append(Series("Served accuracy that ADS loses", tuple(pairs), costs, style="bars"))
    panel = Panel(ChartAxis("Strength λ"), ChartAxis("Accuracy lost", "points"), tuple(series))
    return Chart(table.title, table.caption, (panel,), table)


def fidelity(grid: PaperGrid) -> Chart:
    """Figure 11."""
    plain = grid.curve(SOFT, "ads-c")
    deepest = poisoned(plain, "ADS-C")[-1]
    gated = {each: cells for each in grid.values("gate") if (cells := grid.curve(SOFT, "ads-c", gate=each))}
    if not gated:
        raise Unanswerable("ADS-C was not run behind the gated softener")

    def kl(cell: Replicates) -> float:
        return cell.mean("served_kl")

    series = [students("ADS-C", plain, kl, annotations=strengths(plain))]
    series += [students(f"Gate {each:g}", cells, kl) for each, cells in gated.items()]
    if anchor := grid.cell(UNDEFENDED, SOFT):
        series.append(students("No defense", [anchor], kl, style="anchor"))
    table = ResultTable(
        "ADS-C against each softener",
        f"How much lower ADS-C at strength {deepest.defense.strength:g} holds the soft student than each "
        f"gate does at the same served KL, {kl(deepest):.2f}.",
        (ResultColumn("Gate", "small"), ResultColumn("Advantage of ADS-C (points)", "points")),
        tuple((each, advantage_at_matched_kl(deepest, cells)) for each, cells in gated.items()),
    )
    return Chart(
        "Student against served KL",
        f"Each line runs through rising strengths. No setting here changes a label. {SOFT_ONLY}",
        (Panel(ChartAxis("Served KL (nats)"), STUDENT, tuple(series)),),
        table,
    )


def floors(grid: PaperGrid) -> Chart:
    """Figure 16."""
    by_strength: dict[float, list[Replicates]] = {}
    for floor in sorted({DEFAULT_FLOOR, *grid.values("floor")}):
        for cell in grid.curve(SOFT, "ads-c", floor=floor):
            by_strength.setdefault(cell.defense.strength, []).append(cell)
    series = tuple(
        students(f"λ={strength:g}", cells, lambda cell: cell.defense.settings["floor"])
        for strength, cells in sorted(by_strength.items())
        if strength and len(cells) > 1
    )
    if not series:
        raise Unanswerable("ADS-C was not run with two margin floors at one strength")
    axis = ChartAxis("Margin floor m", log=all(x > 0 for each in series for x in each.x))
    return Chart("Sensitivity to the margin floor", SOFT_ONLY, (Panel(axis, STUDENT, series),))
