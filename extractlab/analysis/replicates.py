"""One attack against one setting at one budget, over its seeds. Every table and figure is made of these."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import TypeVar

from extractlab.attacks.interface import Attack, Family
from extractlab.attacks.students.hard import Hard
from extractlab.attacks.students.soft import Soft
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.ads import Ads
from extractlab.evaluation.result import Result

SOFT, HARD = Soft.name, Hard.name  # the ADS-C paper's two attackers
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Estimate:
    """A number with its sample standard deviation over seeds, or the reason why there is no number."""

    value: float | None
    std: float | None = None  # None with one seed, or where some seed alone gives no number
    reason: str = ""


@dataclass(frozen=True)
class Replicates:
    """The results of trials that differ only in their seed. A `column` is a field of `Result`."""

    results: tuple[Result, ...]
    carried: bool = False  # the students were trained on another setting that serves the very same labels

    @property
    def first(self) -> Result:
        """Any one result, for what does not depend on the seed, such as what honest clients get."""
        return self.results[0]

    @property
    def attack(self) -> str:
        return self.first.attack

    @property
    def kind(self) -> type[Attack]:
        return self.first.attack_kind

    @property
    def is_student(self) -> bool:
        return is_student(self.first)

    @cached_property
    def defense(self) -> Defense:
        return effective_defense(self.first)

    def values(self, column: str) -> list[float]:
        """The column for each seed that has measured it."""
        return [value for result in self.results if (value := getattr(result, column)) is not None]

    def mean(self, column: str) -> float:
        return fmean(self.values(column))

    def lowest(self, column: str = "student_accuracy") -> float:
        return min(self.values(column))

    def highest(self, column: str = "student_accuracy") -> float:
        return max(self.values(column))

    def estimate(self, column: str = "student_accuracy") -> Estimate:
        values = self.values(column)
        return Estimate(fmean(values), stdev(values) if len(values) > 1 else None)

    @property
    def accuracy(self) -> float:
        return self.mean("student_accuracy")

    @property
    def cost(self) -> float:
        """The accuracy that honest clients lose. It is negative if they gain."""
        return fmean(each.number("victim_accuracy") - each.number("served_accuracy") for each in self.results)

    @property
    def exact(self) -> int:
        """How many seeds gave an exact copy."""
        return sum(result.status == "exact" for result in self.results)


def group(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, Replicates]:
    """The results that share each value of `key`, in the order in which the values first occur."""
    grouped = defaultdict(list)
    for result in results:
        grouped[key(result)].append(result)
    return {value: Replicates(tuple(members)) for value, members in grouped.items()}


def is_student(result: Result) -> bool:
    return result.attack_kind.family is Family.STUDENT


def effective_defense(result: Result) -> Defense:
    """The result's defense. ADS or ADS-C at strength 0 adds nothing, so it counts as its softening alone."""
    defense = result.served_with
    return (isinstance(defense, Ads) and not defense.strength and defense.without_penalty()) or defense
