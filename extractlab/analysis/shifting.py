"""What moving the decision boundary does to label-only extraction, and what it costs."""

from dataclasses import dataclass

from extractlab.analysis.results import Row
from extractlab.analysis.wording import percent, points, setting_name

SAME_AGREEMENT = 1e-3  # on 100,000 random inputs; extractions with other seeds differ by about as much


@dataclass(frozen=True)
class Shift:
    """One extraction against a setting that moves the boundary, beside the one against no defense."""

    row: Row
    undefended: Row
    noise: float  # the largest difference in accuracy that is still a tie

    @property
    def name(self) -> str:
        return setting_name(self.row.defense, self.row.strength, self.row.variant)

    @property
    def cost(self) -> float:
        return max(0.0, self.row.victim_accuracy - self.row.served_accuracy)

    @property
    def blurs(self) -> bool:
        """Whether the copy follows the model less closely on random inputs."""
        return self.undefended.random_agreement - self.row.random_agreement > SAME_AGREEMENT

    @property
    def helps(self) -> bool:
        """Whether the copy loses more accuracy than honest clients do."""
        return self.undefended.student_accuracy - self.row.student_accuracy - self.cost > self.noise

    @property
    def effect(self) -> str:
        if self.helps:
            return "It hinders this attack, which does not adapt to it"
        return "It blurs the copy, but leaves it as useful" if self.blurs else "It does not help"

    def describe(self) -> str:
        row, before = self.row, self.undefended
        return (
            f"{self.name} moves the boundary, and costs honest clients {points(self.cost)} of accuracy. "
            f"{self.effect}: with the same budget, the copy is {percent(row.student_accuracy)} "
            f"accurate ({percent(before.student_accuracy)} undefended), and agrees with the model on "
            f"{percent(row.random_agreement)} of random inputs ({percent(before.random_agreement)} "
            f"undefended; most common label: {percent(row.random_majority_share)})."
        )
