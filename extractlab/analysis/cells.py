"""A distillation sweep's rows, grouped: a cell is one attacker against one setting, over all seeds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from statistics import fmean, stdev
from typing import cast

from extractlab.analysis.results import CRYPTANALYTIC, Row
from extractlab.analysis.wording import setting_name
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import make_defense

SOFT, HARD = "soft", "hard"
BEST = "best"  # stands for whichever attacker does best against each setting
ADS_FAMILY = ("ads", "ads-c")
KNOBS = tuple(field.name for field in fields(Defense) if field.name not in ("name", "strength"))
_OF_STUDENT = ("attack", "seed", "queries", "student_accuracy", "agreement", "random_agreement")


@dataclass(frozen=True)
class Estimate:
    """A number with its sample standard deviation over seeds, or the reason why there is no number."""

    value: float | None
    std: float | None = None  # None with one seed, or where some seed alone gives no number
    reason: str = ""

    @staticmethod
    def of(values: Iterable[float]) -> "Estimate":
        values = list(values)
        return Estimate(fmean(values), stdev(values) if len(values) > 1 else None)


class Unanswerable(Exception):
    """The trials that were run do not give this number or figure. The message says why."""


@dataclass(frozen=True)
class Cell:
    defense: Defense
    attack: str
    rows: tuple[Row, ...]  # one for each seed
    carried: bool = False  # the students were trained on another setting that serves the very same labels

    def mean(self, column: str) -> float:
        return fmean(getattr(row, column) for row in self.rows)

    def spread(self, column: str = "student_accuracy") -> Estimate:
        return Estimate.of(getattr(row, column) for row in self.rows)

    @property
    def accuracy(self) -> float:
        return self.mean("student_accuracy")

    @property
    def cost(self) -> float:
        """The accuracy that honest clients lose."""
        return fmean(row.victim_accuracy - row.served_accuracy for row in self.rows)


Reader = Callable[[Cell], float]  # a cell's student accuracy: its mean, or one seed's


def over_seeds(metric: Callable[[Reader], float], cells: Sequence[Cell]) -> Estimate:
    """`metric` of the mean accuracies, and its spread over the seeds that all `cells` share."""
    try:
        value = metric(lambda cell: cell.accuracy)
    except Unanswerable as error:
        return Estimate(None, reason=str(error))

    def alone(seed: int) -> float:
        return metric(lambda cell: next(row.student_accuracy for row in cell.rows if row.seed == seed))

    seeds = sorted(set.intersection(*({row.seed for row in cell.rows} for cell in cells)))
    try:
        return Estimate(value, stdev(map(alone, seeds)) if len(seeds) > 1 else None)
    except Unanswerable:
        return Estimate(value)


@dataclass(frozen=True)
class Grid:
    """The cells of one query budget. Those of different budgets are never compared."""

    max_queries: int | None
    settings: dict[Defense, dict[str, Cell]]  # weakest first within each defense; by attack

    @property
    def budget(self) -> str:
        return "no query limit" if self.max_queries is None else f"at most {self.max_queries:,} queries"

    @property
    def attacks(self) -> list[str]:
        found = {attack for cells in self.settings.values() for attack in cells}
        return sorted(found, key=lambda attack: (attack != SOFT, attack != HARD, attack))

    def served(self, defense: Defense) -> Cell:
        """Any cell of `defense`: what honest clients get does not depend on the attacker."""
        return next(iter(self.settings[defense].values()))

    def cell(self, defense: Defense, attack: str) -> Cell | None:
        cells = self.settings.get(defense, {})
        if attack != BEST:
            return cells.get(attack)
        # Without the hard attacker, the best of the others would flatter the defense.
        return max(cells.values(), key=lambda cell: cell.accuracy) if HARD in cells else None

    def require(self, defense: Defense, attack: str) -> Cell:
        if cell := self.cell(defense, attack):
            return cell
        missing = HARD if attack == BEST else attack
        raise Unanswerable(f"the {missing} attacker was not run with: {name_of(defense)}")

    def curve(self, attack: str, name: str, **knobs: float) -> list[Cell]:
        """The ADS or ADS-C cells with these knobs, by rising strength, from strength 0 if that was run."""
        wanted = {knob: getattr(UNDEFENDED, knob) for knob in KNOBS} | knobs
        found = [
            each
            for each in self.settings
            if each.name == name and all(getattr(each, knob) == wanted[knob] for knob in KNOBS)
        ]
        if found and found[0].strength and (start := _unpoisoned(found[0])):
            found.insert(0, start)
        return [cell for each in found if (cell := self.cell(each, attack))]

    def values(self, knob: str) -> list[float]:
        """The values other than the default that some setting gives `knob`, rising."""
        return sorted({getattr(each, knob) for each in self.settings} - {getattr(UNDEFENDED, knob)})


def grids(rows: Sequence[Row]) -> list[Grid]:
    """One grid for each budget, the largest first."""
    grouped: dict[int | None, dict[Defense, dict[str, dict[int, Row]]]]
    grouped = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for row in rows:
        if row.attack != CRYPTANALYTIC:
            # A seed counts once, however many sweeps or spellings of a setting repeated it.
            grouped[row.max_queries][defense_of(row)][row.attack].setdefault(row.seed, row)
    found = []
    for budget in sorted(grouped, key=lambda budget: (budget is not None, -(budget or 0))):
        settings = {
            each: {attack: Cell(each, attack, tuple(seeds.values())) for attack, seeds in attacks.items()}
            for each, attacks in sorted(grouped[budget].items(), key=lambda item: _order(item[0]))
        }
        _carry_hard_students(settings)
        found.append(Grid(budget, settings))
    return found


def defense_of(row: Row) -> Defense:
    """ADS or ADS-C at strength 0 adds nothing, so it is the same setting as the softening alone."""
    knobs = {knob: getattr(row, knob) for knob in KNOBS}
    defense = make_defense(cast(DefenseName, row.defense), row.strength, **knobs)
    return (None if defense.strength else _unpoisoned(defense)) or defense


def name_of(defense: Defense) -> str:
    return setting_name(defense.name, defense.strength, defense.variant)


def _unpoisoned(defense: Defense) -> Defense | None:
    """What an ADS or ADS-C setting serves at strength 0, unless a minimum strength still poisons it."""
    if defense.name not in ADS_FAMILY or defense.min_strength:
        return None
    return make_defense(temperature=defense.temperature, gate=defense.gate, input_step=defense.input_step)


def _order(defense: Defense) -> tuple[bool, str, str, float]:
    return defense.name != "none", defense.name, defense.variant, defense.strength


def _carry_hard_students(settings: dict[Defense, dict[str, Cell]]) -> None:
    """Settings that change no label give a hard attacker the same answers, so one run counts for all."""
    honest = {
        defense: cells
        for defense, cells in settings.items()
        if defense.keeps_label and not any(row.labels_changed for cell in cells.values() for row in cell.rows)
    }
    if source := next((cells[HARD] for cells in honest.values() if HARD in cells), None):
        for defense, cells in honest.items():
            own = next(iter(cells.values())).rows[0]
            rows = (replace(own, **{name: getattr(row, name) for name in _OF_STUDENT}) for row in source.rows)
            cells.setdefault(HARD, Cell(defense, HARD, tuple(rows), carried=True))
