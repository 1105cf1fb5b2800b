"""Tables of the ADS-C paper's derived metrics. Each raises Unanswerable if the trials for it are missing."""

from extractlab.analysis.distillation.grid import BEST
from extractlab.analysis.distillation.tables import COST, ResultColumn, ResultTable, TableCell
from extractlab.analysis.replicates import SOFT, Estimate, Replicates
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import make_defense
from paper.grid import PaperGrid, Unanswerable
from paper.tradeoffs import (
    advantage_at_matched_kl,
    damage,
    decompose,
    exchange_rate,
    matched_damage_cost,
)

SETTING = ResultColumn("Setting")
SOFT_ONLY = "This is the soft student: an attacker who reads only the label is untouched by ADS-C."
NOT_BEST = "This is the soft student, which need not be the attacker's best."
_NO_HARD = Estimate(None, reason="the hard attacker was not run")


def operating_points(grid: PaperGrid) -> ResultTable:
    """Table 2, for every strength that was run."""
    anchor, ads = grid.require(UNDEFENDED, SOFT), grid.curve(SOFT, "ads")
    cells = poisoned([*ads, *grid.curve(SOFT, "ads-c")], "ADS or ADS-C")
    rows = [
        (
            cell.defense.description,
            cell.cost,
            cell.estimate(),
            None if cell is anchor else damage(cell, anchor),
            None if cell is anchor else exchange_rate(cell, anchor),
            matched_damage_cost(cell, ads) if cell.defense.name == "ads-c" else None,
            best.estimate() if (best := grid.cell(cell.defense, BEST)) else _NO_HARD,
        )
        for cell in (anchor, *cells)
    ]
    return ResultTable(
        "Operating points",
        "The trade-off rate is damage over cost, and 1 is break-even. Matched-damage cost is the accuracy "
        f"that plain ADS must spend to do the same damage. {SOFT_ONLY}",
        (
            SETTING,
            COST,
            ResultColumn("Soft student", "percent"),
            ResultColumn("Damage (points)", "points"),
            ResultColumn("Trade-off rate", "number"),
            ResultColumn("Matched-damage cost (points)", "points"),
            ResultColumn("Best attacker", "percent"),
        ),
        tuple(rows),
    )


def decomposition(grid: PaperGrid) -> ResultTable:
    """Section 8-C."""
    anchor = grid.require(UNDEFENDED, SOFT)
    rows = []
    for cell in poisoned(grid.curve(SOFT, "ads"), "ADS"):
        if budgeted := grid.cell(make_defense("ads-c", cell.defense.strength), SOFT):
            parts = decompose(cell, budgeted, anchor)
            rows.append((cell.defense.strength, parts.total, parts.safe, parts.collateral, cell.cost))
    if not rows:
        raise Unanswerable("ADS and ADS-C were not run at the same strength")
    names = ("Damage by ADS", "Argmax-safe part", "Flip collateral", "Accuracy cost of ADS")
    return ResultTable(
        "Damage decomposition",
        "The argmax-safe part of the damage is what ADS-C does at the same strength. The rest is bought with "
        f"changed labels. {SOFT_ONLY}",
        (ResultColumn("Strength", "small"), *(ResultColumn(f"{name} (points)", "points") for name in names)),
        tuple(rows),
    )


def matched_kl(grid: PaperGrid) -> ResultTable:
    """Section 8-D, for softeners and for the rival defenses alike."""
    curve = grid.curve(SOFT, "ads-c")
    poisoned(curve, "ADS-C")
    rivals = [
        cell
        for each in grid.settings
        if (each.name not in ("none", "ads", "ads-c") or (each.name != "ads" and _softens(each)))
        and (cell := grid.cell(each, SOFT))
    ]
    if not rivals:
        raise Unanswerable("neither a softener nor a rival defense was run")
    return ResultTable(
        "Against ADS-C at matched served KL",
        "A positive advantage means that the setting holds the student lower than plain ADS-C does for the "
        f"same distortion of the probabilities. {SOFT_ONLY}",
        (
            SETTING,
            COST,
            ResultColumn("Served KL", "number"),
            ResultColumn("Soft student", "percent"),
            ResultColumn("Advantage over ADS-C (points)", "points"),
        ),
        tuple(
            (
                c.defense.description,
                c.cost,
                c.mean("served_kl"),
                c.estimate(),
                advantage_at_matched_kl(c, curve),
            )
            for c in rivals
        ),
    )


def exchange_rates(grid: PaperGrid) -> ResultTable:
    """Section 9: each relaxation against unrelaxed ADS-C at the same strength."""
    rows: list[tuple[TableCell, ...]] = []
    for defense in grid.settings:
        strict = AdsC(strength=defense.strength)
        soft, floor = grid.cell(defense, SOFT), grid.cell(strict, SOFT)
        if _only_relaxes(defense) and soft and floor:
            best, best_floor = grid.cell(defense, BEST), grid.cell(strict, BEST)
            against_best = (
                (best.attack, best.estimate(), exchange_rate(best, best_floor))
                if best and best_floor
                else (None, _NO_HARD, _NO_HARD)
            )
            matched = matched_damage_cost(soft, grid.curve(SOFT, "ads"))
            against_soft = (soft.estimate(), exchange_rate(soft, floor), matched)
            rows.append((defense.description, soft.cost, *against_soft, *against_best))
    if not rows:
        raise Unanswerable("no relaxation was run beside ADS-C at the same strength")
    return ResultTable(
        "Exchange rates of the relaxations",
        "Student accuracy removed beyond unrelaxed ADS-C, for each point of served accuracy. 1 is "
        "break-even. Only the rate against the best attacker counts as protection.",
        (
            SETTING,
            COST,
            ResultColumn("Soft student", "percent"),
            ResultColumn("Rate against it", "number"),
            ResultColumn("Matched-damage cost (points)", "points"),
            ResultColumn("Best attacker"),
            ResultColumn("Its student", "percent"),
            ResultColumn("Rate against the best", "number"),
        ),
        tuple(rows),
    )


def predicted_costs(grid: PaperGrid) -> ResultTable:
    """Section 5-D, for the settings that may change labels."""
    rows = []
    for defense in grid.settings:
        cell = grid.served(defense)
        if not defense.keeps_label and (predicted := cell.first.predicted_cost) is not None:
            rows.append((defense.description, predicted, cell.cost, predicted - cell.cost))
    if not rows:
        raise Unanswerable("no setting was run that changes labels at a predictable cost")
    return ResultTable(
        "Predicted against measured cost",
        "Served accuracy lost. The prediction needs no student. It ignores changed labels that land on the "
        "true class, so it tends to run high.",
        (
            SETTING,
            *(ResultColumn(f"{name} (points)", "points") for name in ("Predicted", "Measured", "Error")),
        ),
        tuple(rows),
    )


def poisoned(cells: list[Replicates], what: str) -> list[Replicates]:
    """The cells whose strength is above 0. There must be some."""
    if found := [cell for cell in cells if cell.defense.strength]:
        return found
    raise Unanswerable(f"the soft attacker was not run against {what}")


def _softens(defense: Defense) -> bool:
    return bool(defense.changed_settings.keys() & {"temperature", "gate"})


def _only_relaxes(defense: Defense) -> bool:
    changed = defense.changed_settings.keys()
    return (
        isinstance(defense, AdsC)
        and bool(changed)
        and changed <= {"enforcement", "min_strength", "sacrifice"}
    )
