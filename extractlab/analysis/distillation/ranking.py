"""Ranks the settings of a distillation sweep by the best attacker against each, and says what that shows."""

from dataclasses import dataclass

from extractlab.analysis.comparison import Comparison, Option, labels_only
from extractlab.analysis.distillation.grid import BEST, Grid
from extractlab.analysis.replicates import HARD
from extractlab.analysis.wording import percent, points
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import make_defense


@dataclass(frozen=True)
class RankedSetting:
    """A way to serve the model, and its place among the others."""

    option: Option
    rank: int | None  # None without a hard-label attacker
    helps: bool | None  # None where the trials cannot tell


@dataclass(frozen=True)
class Ranking:
    """The settings of one grid, and what they show."""

    lines: tuple[RankedSetting, ...]  # the hardest to copy first
    headline: str
    warnings: tuple[str, ...]


def rank_settings(grid: Grid, evaluation_rows: int, complete: bool = True) -> Ranking:
    """Rank a grid's settings by the best attacker against each.

    A grid may have any holes. What they leave open is said, and never counted in a defense's favour.
    """
    options, judged = [Option(defense, cells) for defense, cells in grid.settings.items()], None
    if has_baseline := grid.cell(UNDEFENDED, BEST) is not None:
        top_one = make_defense("top-k", 1)  # it serves only the label, so it counts as labels only
        options = [option for option in options if option.defense != top_one]
        options.insert(1, labels_only(grid.settings))
    ranked = [option for option in options if HARD in option.outcomes]
    unranked = [RankedSetting(option, None, None) for option in options if HARD not in option.outcomes]
    if has_baseline:
        undefended, *others = ranked
        judged = Comparison((undefended, *(o for o in others if _fair(o, undefended))), evaluation_rows)
    lines = [
        RankedSetting(
            option,
            rank,
            judged.helps(option) if judged and complete and option in judged.options[1:] else None,
        )
        for rank, option in Comparison(tuple(ranked), evaluation_rows).ranked()
    ]
    headline = _headline(lines, unranked, judged)
    if not complete:
        headline = (
            "No setting is judged, because some trials did not finish and a missing attacker would "
            "flatter a defense. The ranking holds only for the trials that finished."
        )
    return Ranking((*lines, *unranked), headline, _warnings(grid, unranked, judged))


def _fair(option: Option, undefended: Option) -> bool:
    """Whether a difference could be the defense's doing, rather than one of attackers or of luck."""
    same_attackers = option.labels_only or set(option.outcomes) >= set(undefended.outcomes)
    return same_attackers and min(len(option.best.results), len(undefended.best.results)) > 1


def _headline(lines: list[RankedSetting], unranked: list[RankedSetting], judged: Comparison | None) -> str:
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
        harm = "the probabilities" if choice.labels_only else f"a served KL of {choice.served.served_kl:.2f}"
        return (
            f"{choice.name} lowers the best student from {start} to {percent(choice.best.accuracy)}. "
            f"It costs honest clients {points(choice.accuracy_cost)} of accuracy, and {harm}."
        )
    if len(judged.options) == 1:
        return f"One seed cannot show that a setting helps. From {start} undefended, {kept}."
    scope = "tested here" if len(judged.options) == len(lines) + len(unranked) else "that can be judged here"
    defended = (each for each in judged.options[1:] if not each.labels_only)
    if not (free := [each.best.accuracy for each in defended if not each.accuracy_cost]):
        return f"Nothing {scope} helps. Undefended, the best student reaches {start}."
    return (
        f"Nothing {scope} helps: the best student reaches {start} undefended, and at least "
        f"{percent(min(free))} against defenses that cost no accuracy."
    )


def _warnings(grid: Grid, unranked: list[RankedSetting], judged: Comparison | None) -> tuple[str, ...]:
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
    for attack, cell in judged.undefended.outcomes.items() if judged else ():
        # New inputs tell more about the labels too, even to an attacker that is made for probabilities.
        if cell.kind.makes_inputs() and attack not in labels_only(grid.settings).outcomes:
            warnings.append(
                f"Labels only did not meet {attack}, which may do better. Run it against top-k with 1."
            )
    if any(len(cell.results) == 1 for cells in grid.settings.values() for cell in cells.values()):
        warnings.append("A number without ± comes from one seed, so a difference may be chance.")
    return tuple(warnings)
