"""Compares the ways to serve a model, each judged by the best distilling attacker against it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from extractlab.analysis.results import CRYPTANALYTIC, Row

LABELS_ONLY = "labels"
# A setting that costs honest clients more accuracy than this is shown, but never recommended. Without a
# limit, ruining the model for everyone would count as the best defense.
MAX_ACCURACY_COST = 0.02
SLACK = 1e-9  # so that a difference of exactly a limit is within it, however it rounds


@dataclass(frozen=True)
class Outcome:
    """One attacker against one setting, over all seeds."""

    rows: tuple[Row, ...]

    @property
    def attack(self) -> str:
        return self.rows[0].attack

    @property
    def accuracy(self) -> float:
        return fmean(row.student_accuracy for row in self.rows)

    @property
    def agreement(self) -> float:
        return fmean(row.agreement for row in self.rows)

    @property
    def random_agreement(self) -> float:
        return fmean(row.random_agreement for row in self.rows)

    @property
    def lowest(self) -> float:
        return min(row.student_accuracy for row in self.rows)

    @property
    def highest(self) -> float:
        return max(row.student_accuracy for row in self.rows)


@dataclass(frozen=True)
class Option:
    """A way to serve the model, and how each attacker fared against it."""

    defense: str
    strength: float
    outcomes: dict[str, Outcome]
    variant: str = ""

    @property
    def best(self) -> Outcome:
        return max(self.outcomes.values(), key=lambda outcome: outcome.accuracy)

    @property
    def served(self) -> Row:
        """Any of its rows: what is served depends on neither the attacker nor the student's seed."""
        return self.best.rows[0]

    @property
    def accuracy_cost(self) -> float:
        return max(0.0, self.served.victim_accuracy - self.served.served_accuracy)

    @property
    def harm(self) -> tuple[float, float]:
        """To honest clients, for ordering. Withholding probabilities counts as the greatest distortion."""
        return self.accuracy_cost, math.inf if self.defense == LABELS_ONLY else self.served.served_kl


@dataclass(frozen=True)
class Comparison:
    options: tuple[Option, ...]  # undefended first, labels only second
    evaluation_rows: int

    @property
    def undefended(self) -> Option:
        return self.options[0]

    @property
    def labels_only(self) -> Option:
        return self.options[1]

    def settings_of(self, defense: str) -> list[Option]:
        """Weakest first, and without relaxations."""
        return [option for option in self.options if option.defense == defense and not option.variant]

    def ranked(self) -> list[tuple[int, Option]]:
        """From the option that leaves its best attacker least. Those that tie with the first of a rank share
        it, and stand in order of their harm."""
        ranks: list[tuple[int, Option]] = []
        for place, option in enumerate(sorted(self.options, key=lambda option: option.best.accuracy), 1):
            leader = ranks[ranks[-1][0] - 1][1].best if ranks else None
            tied = leader and option.best.accuracy - leader.accuracy <= self.noise(leader, option.best)
            ranks.append((ranks[-1][0] if tied else place, option))
        return sorted(ranks, key=lambda ranked: (ranked[0], ranked[1].harm))

    def noise(self, first: Outcome, second: Outcome) -> float:
        """The largest difference that is still a tie: the wider spread over seeds, and at least one row."""
        return (
            max(first.highest - first.lowest, second.highest - second.lowest, 1 / self.evaluation_rows)
            + SLACK
        )

    def gain(self, option: Option) -> float:
        """The accuracy that `option` takes from the best attacker, less what it takes from honest clients."""
        return self.undefended.best.accuracy - option.best.accuracy - option.accuracy_cost

    def helps(self, option: Option) -> bool:
        affordable = option.accuracy_cost <= MAX_ACCURACY_COST + SLACK
        return affordable and self.gain(option) > self.noise(self.undefended.best, option.best)

    def recommended(self) -> Option | None:
        """The least harmful of the options that tie for the most help, or None if nothing helps."""
        helpful = [option for option in self.options if self.helps(option)]
        if not helpful:
            return None
        top = max(helpful, key=self.gain)
        tied = [
            each for each in helpful if self.gain(top) - self.gain(each) <= self.noise(top.best, each.best)
        ]
        return min(tied, key=lambda option: option.harm)


def compare(rows: Sequence[Row], evaluation_rows: int) -> Comparison:
    """Group the students' rows, which must include the hard attacker against no defense."""
    grouped: dict[tuple[str, str, float], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.attack != CRYPTANALYTIC:
            grouped[row.defense, row.variant, row.strength][row.attack].append(row)
    undefended, *defended = (
        Option(defense, strength, {attack: Outcome(tuple(own)) for attack, own in trials.items()}, variant)
        for (defense, variant, strength), trials in sorted(
            grouped.items(), key=lambda group: (group[0][0] != "none", group[0])
        )
    )
    # Top-1 serves nothing but the label. Where it was run, it shows what every attacker makes of that.
    top_one = next((o for o in defended if (o.defense, o.strength, o.variant) == ("top-k", 1, "")), None)
    outcomes = {"hard": undefended.outcomes["hard"]} | (top_one.outcomes if top_one else {})
    labels_only, defended = Option(LABELS_ONLY, 0.0, outcomes), [o for o in defended if o is not top_one]
    return Comparison((undefended, labels_only, *defended), evaluation_rows)
