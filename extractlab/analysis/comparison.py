"""Compares the ways to serve a model, each judged by the best distilling attacker against it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from extractlab.analysis.replicates import Replicates, effective_defense, group, is_student
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.ads import Ads
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.methods.none import UNDEFENDED, NoDefense
from extractlab.defenses.methods.top_k import TOP_ONE
from extractlab.evaluation.result import Result

# A setting that costs honest clients more accuracy than this is shown, but never recommended. Without a
# limit, ruining the model for everyone would count as the best defense.
MAX_ACCURACY_COST = 0.02
SLACK = 1e-9  # so that a difference of exactly a limit is within it, however it rounds


@dataclass(frozen=True)
class Option:
    """A way to serve the model, and how each attacker fared against it."""

    defense: Defense
    outcomes: Mapping[str, Replicates]  # by attack
    labels_only: bool = False

    @property
    def name(self) -> str:
        return "Labels only" if self.labels_only else self.defense.description

    @property
    def strength(self) -> float:
        return self.defense.strength

    @property
    def best(self) -> Replicates:
        return max(self.outcomes.values(), key=lambda outcome: outcome.accuracy)

    @property
    def served(self) -> Result:
        """A result that shows what is served, which depends on neither the attacker nor the seed."""
        return self.best.first

    @property
    def served_accuracy(self) -> float:
        return self.served.number("served_accuracy")

    @property
    def accuracy_cost(self) -> float:
        return max(0.0, self.served.number("victim_accuracy") - self.served_accuracy)

    @property
    def harm(self) -> tuple[float, float]:
        """The harm to honest clients, for ordering. Withholding probabilities is the greatest distortion."""
        return self.accuracy_cost, math.inf if self.labels_only else self.served.number("served_kl")


@dataclass(frozen=True)
class Comparison:
    """The ways to serve one model, whose students were scored on the same rows."""

    options: tuple[Option, ...]  # undefended first, labels only second
    evaluation_rows: int

    @property
    def undefended(self) -> Option:
        return self.options[0]

    @property
    def ads_settings(self) -> list[list[Option]]:
        """The options of plain ADS and those of ADS-C, weakest first, and without relaxations."""
        plain = [each for each in self.options if not each.defense.variant]
        return [[each for each in plain if type(each.defense) is kind] for kind in (Ads, AdsC)]

    def ranked(self) -> list[tuple[int, Option]]:
        """The options with their ranks, from the one that leaves its best attacker least.

        Those that tie with the first of a rank share it, and stand in order of their harm.
        """
        ranks: list[tuple[int, Option]] = []
        for place, option in enumerate(sorted(self.options, key=lambda option: option.best.accuracy), 1):
            leader = ranks[ranks[-1][0] - 1][1].best if ranks else None
            tied = leader and option.best.accuracy - leader.accuracy <= self.noise(leader, option.best)
            ranks.append((ranks[-1][0] if tied else place, option))
        return sorted(ranks, key=lambda ranked: (ranked[0], ranked[1].harm))

    def noise(self, first: Replicates, second: Replicates) -> float:
        """The largest difference that is still a tie: the wider spread over seeds, and at least one row."""
        return (
            max(
                first.highest() - first.lowest(), second.highest() - second.lowest(), 1 / self.evaluation_rows
            )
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


def compare(results: Iterable[Result], evaluation_rows: int) -> Comparison:
    """Group the students' results, which must include the hard attacker against no defense."""
    settings = by_setting(results)
    options = [Option(defense, outcomes) for defense, outcomes in settings.items() if defense != TOP_ONE]
    return Comparison((options[0], labels_only(settings), *options[1:]), evaluation_rows)


def by_setting(results: Iterable[Result]) -> dict[Defense, dict[str, Replicates]]:
    """The students' results by defense and attack: no defense first, and each defense from its weakest."""
    settings: dict[Defense, dict[str, Replicates]] = defaultdict(dict)
    grouped = group(filter(is_student, results), lambda each: (effective_defense(each), each.attack))
    for (defense, attack), replicates in grouped.items():
        settings[defense][attack] = replicates
    order = sorted(
        settings, key=lambda each: (each.name != NoDefense.name, each.name, each.variant, each.strength)
    )
    return {defense: settings[defense] for defense in order}


def labels_only(settings: Mapping[Defense, Mapping[str, Replicates]]) -> Option:
    """The option of serving labels alone, which leaves the attackers that read no more.

    Top-1 serves nothing but the label too. Where it was run, it shows what every attacker makes of that.
    """
    readers = {
        name: each for name, each in settings[UNDEFENDED].items() if not each.kind.reads_probabilities()
    }
    return Option(UNDEFENDED, {**readers, **settings.get(TOP_ONE, {})}, labels_only=True)
