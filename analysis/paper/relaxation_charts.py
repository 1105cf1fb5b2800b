"""The figures of the ADS-C paper's section 9. Each raises Unanswerable without its trials."""

from extractlab.analysis.replicates import HARD, SOFT, Replicates
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import make_defense
from paper.charts import Chart, ChartAxis, Panel, Series
from paper.grid import PaperGrid, Unanswerable
from paper.student_charts import COST, STUDENT, cost, cost_plane, students
from paper.tables import NOT_BEST
from paper.tradeoffs import lower_envelope

# Figure 14 is about low costs. Stochastic enforcement is drawn a little past the others, for comparison.
_COST_RANGE = 2.0


def enforcement(grid: PaperGrid) -> Chart:
    """Figure 12."""
    curves = [
        students(f"q={each:g}", cells, cost)
        for each in reversed(grid.values("enforcement"))
        if (cells := grid.curve(SOFT, "ads-c", enforcement=each))
    ]
    if not curves:
        raise Unanswerable("ADS-C was not run with an enforcement below 1")
    strict, plain = (students(name.upper(), grid.curve(SOFT, name), cost) for name in ("ads-c", "ads"))
    return Chart(
        "Stochastic enforcement",
        "The margin budget holds for a share q of the inputs, and each line runs through rising "
        f"strengths. {NOT_BEST}",
        (cost_plane(grid, [strict, *curves, plain]),),
    )


def channels(grid: PaperGrid) -> Chart:
    """Figure 13, at the greatest strength at which both attackers met a relaxed budget."""
    relaxed = [
        cell.defense
        for each in grid.values("enforcement")
        for cell in grid.curve(HARD, "ads-c", enforcement=each)
        if cell.defense.strength and grid.cell(cell.defense, SOFT)
    ]
    if not relaxed:
        raise Unanswerable("the soft and the hard attacker were not both run with an enforcement below 1")
    strength = max(each.strength for each in relaxed)
    settings = [make_defense("ads-c", strength, enforcement=q) for q in (*grid.values("enforcement"), 1.0)]
    series = []
    for attack in (SOFT, HARD):
        cells = [cell for each in settings if (cell := grid.cell(each, attack))]
        series.append(
            students(f"{attack.capitalize()} student", cells, lambda c: c.defense.settings["enforcement"])
        )
    if floor := grid.cell(UNDEFENDED, HARD):
        ends = settings[0].settings["enforcement"], 1.0
        series.append(Series("Hard student, no defense", ends, (floor.accuracy,) * 2, style="reference"))
    return Chart(
        "The two attackers under stochastic enforcement",
        f"At strength {strength:g}. The attacker picks the higher line.",
        (Panel(ChartAxis("Enforcement q"), ChartAxis("Student's accuracy", "percent"), tuple(series)),),
    )


def sacrifices(grid: PaperGrid) -> Chart:
    """Figure 14, at the greatest strength at which a minimum strength or a sacrifice was run."""

    def varying(setting: str) -> list[Replicates]:
        curves = (grid.curve(SOFT, "ads-c", **{setting: each}) for each in grid.values(setting))
        return [cell for curve in curves for cell in curve if cell.defense.variant]

    families = {"Minimum strength": varying("min_strength"), "Margin-ranked sacrifice": varying("sacrifice")}
    if not any(families.values()):
        raise Unanswerable("ADS-C was run with neither a minimum strength nor a sacrifice")
    strength = max(cell.defense.strength for cells in families.values() for cell in cells)
    strict = grid.require(make_defense("ads-c", strength), SOFT)
    series = [
        students(label, shown, cost)
        for label, cells in families.items()
        if (shown := [cell for cell in cells if cell.defense.strength == strength])
    ]
    if relaxed := varying("enforcement"):
        envelope = lower_envelope([strict, *relaxed])
        widest = _COST_RANGE * max(x for each in series for x in each.x)
        near = [cell for cell in envelope if cell.cost <= widest]
        series.append(students("Stochastic enforcement, best settings", envelope[: len(near) + 1], cost))
    costs = [0.0, *(x for each in series for x in each.x)]
    series.append(students(f"ADS-C at λ={strength:g}", [strict], cost, style="anchor"))
    series.append(
        Series("Level of ADS-C", (min(costs), max(costs)), (strict.accuracy,) * 2, style="reference")
    )
    return Chart(
        "Ways to give up the guarantee",
        f"A relaxation pays only below the level of ADS-C, which costs no accuracy. {NOT_BEST}",
        (Panel(COST, STUDENT, tuple(series)),),
    )
