"""A distillation sweep's results at one budget, by setting and attack. Each cell is `Replicates`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import stdev

from extractlab.analysis.comparison import by_setting
from extractlab.analysis.replicates import HARD, SOFT, Estimate, Replicates, effective_defense, is_student
from extractlab.defenses.interface import STORED_SETTINGS, Defense
from extractlab.defenses.methods.ads import Ads
from extractlab.evaluation.result import Result

BEST = "best"  # stands for whichever attacker does best against each setting
_OF_STUDENT = ("attack", "seed", "queries", "student_accuracy", "agreement", "random_agreement")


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


@dataclass(frozen=True)
class Grid:
    """The cells of one query budget. Those of different budgets are never compared."""

    max_queries: int | None
    settings: dict[Defense, dict[str, Replicates]]  # weakest first within each defense; by attack

    @property
    def budget(self) -> str:
        return "no query limit" if self.max_queries is None else f"at most {self.max_queries:,} queries"

    @property
    def attacks(self) -> list[str]:
        found = {attack for cells in self.settings.values() for attack in cells}
        return sorted(found, key=lambda attack: (attack != SOFT, attack != HARD, attack))

    def served(self, defense: Defense) -> Replicates:
        """Any cell of `defense`: what honest clients get does not depend on the attacker."""
        return next(iter(self.settings[defense].values()))

    def cell(self, defense: Defense, attack: str) -> Replicates | None:
        cells = self.settings.get(defense, {})
        if attack != BEST:
            return cells.get(attack)
        # Without the hard attacker, the best of the others would flatter the defense.
        return max(cells.values(), key=lambda cell: cell.accuracy) if HARD in cells else None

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


def grids(results: Sequence[Result]) -> list[Grid]:
    """One grid for each budget, the largest first."""
    budgets: dict[int | None, dict[tuple[Defense, str, int], Result]] = defaultdict(dict)
    for each in filter(is_student, results):
        # A seed counts once, however many sweeps or spellings of a setting repeated it.
        budgets[each.max_queries].setdefault((effective_defense(each), each.attack, each.seed), each)
    found = []
    for budget in sorted(budgets, key=lambda budget: (budget is not None, -(budget or 0))):
        settings = by_setting(budgets[budget].values())
        _carry_label_readers(settings)
        found.append(Grid(budget, settings))
    return found


def _carry_label_readers(settings: dict[Defense, dict[str, Replicates]]) -> None:
    """Share each attacker of labels among the settings that change no label: its answers are the same."""
    honest = [
        cells
        for defense, cells in settings.items()
        if defense.keeps_label and not any(any(cell.values("labels_changed")) for cell in cells.values())
    ]
    readers = [cell for cells in honest for cell in cells.values() if not cell.kind.reads_probabilities()]
    for source, cells in product(readers, honest):
        own = next(iter(cells.values())).first
        results = (
            replace(own, **{name: getattr(each, name) for name in _OF_STUDENT}) for each in source.results
        )
        cells.setdefault(source.attack, Replicates(tuple(results), carried=True))
