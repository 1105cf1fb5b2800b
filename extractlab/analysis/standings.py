"""Ranks the settings of a distillation sweep by the best attacker against each, and says what that shows."""

from dataclasses import dataclass

from extractlab.analysis.cells import BEST, HARD, Cell, Grid
from extractlab.analysis.comparison import LABELS_ONLY, Comparison, Option, Outcome
from extractlab.analysis.wording import option_name, percent, points
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import make_defense

TOP_ONE = make_defense("top-k", 1)


@dataclass(frozen=True)
class Standing:
    option: Option
    cells: dict[str, Cell]  # by attack
    rank: int | None  # None without a hard-label attacker
    helps: bool | None  # None where the trials cannot tell


@dataclass(frozen=True)
class Standings:
    lines: tuple[Standing, ...]  # the hardest to copy first
    headline: str
    warnings: tuple[str, ...]


def rank_settings(grid: Grid, evaluation_rows: int, complete: bool = True) -> Standings:
    """A grid may have any holes. What they leave open is said, and never counted in a defense's favour."""
    entries = [(_option(each, cells), cells) for each, cells in grid.settings.items()]
    unranked = [Standing(option, cells, None, None) for option, cells in entries if HARD not in cells]
    ranked = [(option, cells) for option, cells in entries if HARD in cells]
    judged = None
    if grid.cell(UNDEFENDED, BEST):
        # Top-1 serves nothing but the label, so it shows what every attacker makes of that.
        top_one = grid.settings.get(TOP_ONE, {})
        on_labels = {HARD: grid.settings[UNDEFENDED][HARD]} | top_one
        ranked, unranked = (
            [each for each in ranked if each[1] is not top_one],
            [each for each in unranked if each.cells is not top_one],
        )
        ranked.insert(1, (Option(LABELS_ONLY, 0.0, _outcomes(on_labels)), on_labels))
        undefended, *others = (option for option, _ in ranked)
        judged = Comparison((undefended, *(o for o in others if _fair(o, undefended))), evaluation_rows)
    cells_of = {id(option): cells for option, cells in ranked}
    lines = [
        Standing(
            option,
            cells_of[id(option)],
            rank,
            judged.helps(option) if judged and complete and option in judged.options[1:] else None,
        )
        for rank, option in Comparison(tuple(option for option, _ in ranked), evaluation_rows).ranked()
    ]
    headline = _headline(lines, unranked, judged)
    if not complete:
        headline = (
            "No setting is judged, because some trials did not finish and a missing attacker would "
            "flatter a defense. The ranking holds only for the trials that finished."
        )
    return Standings((*lines, *unranked), headline, _warnings(grid, unranked, judged))


def _outcomes(cells: dict[str, Cell]) -> dict[str, Outcome]:
    return {attack: Outcome(cell.rows) for attack, cell in cells.items()}


def _option(defense: Defense, cells: dict[str, Cell]) -> Option:
    return Option(defense.name, defense.strength, _outcomes(cells), defense.variant)


def _fair(option: Option, undefended: Option) -> bool:
    """Whether a difference could be the defense's doing, rather than one of attackers or of luck."""
    same_attackers = option.defense == LABELS_ONLY or set(option.outcomes) >= set(undefended.outcomes)
    return same_attackers and min(len(option.best.rows), len(undefended.best.rows)) > 1


def _headline(lines: list[Standing], unranked: list[Standing], judged: Comparison | None) -> str:
    if not lines:
        return (
            "No hard-label attacker was run, so this sweep does not show that any setting protects the "
            f"model. The best student reached {percent(max(each.option.best.accuracy for each in unranked))}."
        )
    lowest = percent(min(each.option.best.accuracy for each in lines))
    kept = f"the best student keeps at least {lowest} accuracy against every ranked setting"
    if judged is None:
        return f"There is no undefended hard-label baseline to compare with: {kept}."
    start = percent(judged.undefended.best.accuracy)
    if choice := judged.recommended():
        has_probabilities = choice.defense != LABELS_ONLY
        harm = f"a served KL of {choice.served.served_kl:.2f}" if has_probabilities else "the probabilities"
        return (
            f"{option_name(choice)} lowers the best student from {start} to {percent(choice.best.accuracy)}. "
            f"It costs honest clients {points(choice.accuracy_cost)} of accuracy, and {harm}."
        )
    if len(judged.options) == 1:
        return f"One seed cannot show that a setting helps. From {start} undefended, {kept}."
    scope = "tested here" if len(judged.options) == len(lines) + len(unranked) else "that can be judged here"
    defended = (each for each in judged.options[1:] if each.defense != LABELS_ONLY)
    if not (free := [each.best.accuracy for each in defended if not each.accuracy_cost]):
        return f"Nothing {scope} helps. Undefended, the best student reaches {start}."
    return (
        f"Nothing {scope} helps: the best student reaches {start} undefended, and at least "
        f"{percent(min(free))} against defenses that cost no accuracy."
    )


def _warnings(grid: Grid, unranked: list[Standing], judged: Comparison | None) -> tuple[str, ...]:
    warnings = []
    if unranked:
        warnings.append(
            f"No hard-label attacker was run against {len(unranked)} of {len(grid.settings)} settings, so "
            "they are not ranked. An attacker can always train on the served label alone: a drop in another "
            "student's accuracy is no evidence of protection. Add the attack hard to the sweep."
        )
    if UNDEFENDED not in grid.settings:
        warnings.append(
            "No trial was undefended, so no damage can be given. Add the defense none to the sweep."
        )
    elif judged and any(
        HARD in cells and judged.undefended.outcomes.keys() - cells for cells in grid.settings.values()
    ):
        warnings.append("Settings that did not meet every attacker of the undefended model are not judged.")
    if (
        judged
        and "smoothing" in judged.undefended.outcomes
        and "smoothing" not in grid.settings.get(TOP_ONE, {})
    ):
        warnings.append(
            "Labels only did not meet smoothing, which may do better. Run it against top-k with 1."
        )
    if any(len(cell.rows) == 1 for cells in grid.settings.values() for cell in cells.values()):
        warnings.append("A number without ± comes from one seed, so a difference may be chance.")
    return tuple(warnings)
