"""A sweep's grid as the paper's figures read it: curves over the strength, and spreads over the seeds."""

from collections.abc import Callable, Sequence
from statistics import stdev

from extractlab.analysis.distillation.grid import BEST, Grid, grids
from extractlab.analysis.replicates import HARD, Estimate, Replicates
from extractlab.defenses.interface import STORED_SETTINGS, Defense
from extractlab.defenses.methods.ads import Ads
from extractlab.evaluation.result import Result


class Unanswerable(Exception):
    """The trials that were run do not give this number or figure. The message says why."""


AccuracyReader = Callable[[Replicates], float]  # a cell's student accuracy: its mean, or one seed's


def over_seeds(metric: Callable[[AccuracyReader], float], cells: Sequence[Replicates]) -> Estimate:
    """`metric` of the mean accuracies, and its spread over the seeds that all `cells` share."""
    try:
        value = metric(lambda cell: cell.accuracy)
    except Unanswerable as error:
        return Estimate(None, reason=str(error))

    def alone(seed: int) -> float:
        return metric(
            lambda cell: next(each.number("student_accuracy") for each in cell.results if each.seed == seed)
        )

    seeds = sorted(set.intersection(*({each.seed for each in cell.results} for cell in cells)))
    try:
        return Estimate(value, stdev(map(alone, seeds)) if len(seeds) > 1 else None)
    except Unanswerable:
        return Estimate(value)


class PaperGrid(Grid):
    """A grid that can give the cells of one curve, or say why a cell is missing."""

    def require(self, defense: Defense, attack: str) -> Replicates:
        if cell := self.cell(defense, attack):
            return cell
        missing = HARD if attack == BEST else attack
        raise Unanswerable(f"the {missing} attacker was not run with: {defense.description}")

    def curve(self, attack: str, name: str, **settings: float) -> list[Replicates]:
        """The ADS or ADS-C cells with these settings, by rising strength, from strength 0 if that was run."""
        wanted = STORED_SETTINGS | settings
        found = [each for each in self.settings if each.name == name and each.settings == wanted]
        if (
            found
            and found[0].strength
            and isinstance(found[0], Ads)
            and (start := found[0].without_penalty())
        ):
            found.insert(0, start)
        return [cell for each in found if (cell := self.cell(each, attack))]

    def values(self, setting: str) -> list[float]:
        """The values other than the default that some defense gives `setting`, rising."""
        return sorted({each.settings[setting] for each in self.settings} - {STORED_SETTINGS[setting]})


def paper_grids(results: Sequence[Result]) -> list[PaperGrid]:
    return [PaperGrid(grid.max_queries, grid.settings) for grid in grids(results)]
