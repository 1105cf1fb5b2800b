"""What moving the decision boundary does to label-only extraction, and what it costs."""

from dataclasses import dataclass

from extractlab.analysis.wording import percent, points
from extractlab.attacks.cryptanalysis.attack import Cryptanalysis
from extractlab.evaluation.result import Result

SAME_AGREEMENT = 1e-3  # on 100,000 random inputs; extractions with other seeds differ by about as much


@dataclass(frozen=True)
class BoundaryShift:
    """One extraction against a setting that moves the boundary, beside the one against no defense."""

    result: Result
    undefended: Result
    noise: float  # the largest difference in accuracy that is still a tie

    @property
    def cost(self) -> float:
        return max(0.0, self.result.number("victim_accuracy") - self.result.number("served_accuracy"))

    @property
    def blurs(self) -> bool:
        """Whether the copy follows the model less closely on random inputs."""
        return self._loss("random_agreement") > SAME_AGREEMENT

    @property
    def helps(self) -> bool:
        """Whether the copy loses more accuracy than honest clients do."""
        return self._loss("student_accuracy") - self.cost > self.noise

    @property
    def effect(self) -> str:
        if self.helps:
            return "It hinders this attack, which does not adapt to it"
        return "It blurs the copy, but leaves it as useful" if self.blurs else "It does not help"

    def describe(self) -> str:
        now, before = self.result.number, self.undefended.number
        kind = self.result.attack_kind
        against = "" if kind is Cryptanalysis else f"{kind.title}: "  # the section is about that one
        return (
            f"{against}{self.result.served_with.description} moves the boundary, and costs honest clients "
            f"{points(self.cost)} of accuracy. {self.effect}: with the same budget, the copy is "
            f"{percent(now('student_accuracy'))} accurate ({percent(before('student_accuracy'))} "
            f"undefended), and agrees with the model on {percent(now('random_agreement'))} of random inputs "
            f"({percent(before('random_agreement'))} undefended; most common label: "
            f"{percent(now('random_majority_share'))})."
        )

    def _loss(self, column: str) -> float:
        return self.undefended.number(column) - self.result.number(column)
