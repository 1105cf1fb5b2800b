"""A distillation sweep's results at one budget, by setting and attack. Each cell is `Replicates`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from extractlab.analysis.comparison import by_setting
from extractlab.analysis.replicates import HARD, SOFT, Replicates, effective_defense, is_student
from extractlab.defenses.interface import Defense
from extractlab.evaluation.result import Result

BEST = "best"  # stands for whichever attacker does best against each setting
_OF_STUDENT = ("attack", "seed", "queries", "student_accuracy", "agreement", "random_agreement")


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


def grids(results: Sequence[Result]) -> list[Grid]:
    """Return one grid for each budget, the largest first."""
    budgets: dict[int | None, list[Result]] = defaultdict(list)
    for each in filter(is_student, results):
        budgets[each.max_queries].append(each)
    found = []
    for budget in sorted(budgets, key=lambda budget: (budget is not None, -(budget or 0))):
        settings = by_setting(_strongest(budgets[budget]))
        _carry_label_readers(settings)
        found.append(Grid(budget, settings))
    return found


def _strongest(results: Sequence[Result]) -> list[Result]:
    """Keep, of each attack against each defense, the results of the attack's settings that did best."""
    variants: dict[tuple[Defense, str], dict[str, dict[int, Result]]] = defaultdict(lambda: defaultdict(dict))
    for each in results:
        own = sorted((name, value) for name, value in each.settings.items() if name.startswith("attack_"))
        # A seed counts once, however many sweeps or spellings of a setting repeated it.
        variants[effective_defense(each), each.attack][repr(own)].setdefault(each.seed, each)
    cells = ([Replicates(tuple(seeds.values())) for seeds in each.values()] for each in variants.values())
    return [result for each in cells for result in max(each, key=lambda cell: cell.accuracy).results]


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
