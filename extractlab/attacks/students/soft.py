"""The ADS-C paper's attacker: a student of the served probabilities, at temperature 1."""

from collections.abc import Iterator

from extractlab.attacks.interface import Knowledge
from extractlab.attacks.students.student import QueryPool, Student, TrainingSet
from extractlab.targets.offers import Offer


class Soft(Student):
    name = "soft"
    title = "Student of probabilities"
    needs = (Offer.PROBABILITIES,)

    def training_sets(self, pool: QueryPool, knowledge: Knowledge, device: str) -> Iterator[TrainingSet]:
        while True:
            yield TrainingSet.of_served(*pool.ask())
