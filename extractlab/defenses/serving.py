"""A way to serve a model: what its clients get."""

from dataclasses import dataclass
from enum import StrEnum

from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import DEFENSES

_GUARD = "+guard"


class Reveals(StrEnum):
    PROBABILITIES = "probabilities"
    DECISION = "decision"  # only the class that the owner's threshold gives
    LABELS = "labels"  # only the top class


@dataclass(frozen=True)
class Serving:
    """A defense, and how much of its answers clients see. The default is the model as it is."""

    defense: Defense = UNDEFENDED
    reveals: Reveals = Reveals.PROBABILITIES

    @property
    def name(self) -> str:
        """Its name in a price list."""
        return self.reveals.value if self.defense == UNDEFENDED else self.defense.name

    def gives_away(self, other: "Serving") -> bool:
        """Whether its answers hold those of `other`, so that an attack on that works against it too.

        A defense that keeps the top class gives away the decision at a threshold as well, however it alters
        the probabilities: a bundle serves the model's own decision as its label.
        """
        is_full = self.reveals is Reveals.PROBABILITIES and self.defense.keeps_label
        return is_full and other.reveals is not Reveals.PROBABILITIES


AS_IT_IS, DECISION, LABELS = (Serving(reveals=each) for each in Reveals)


def guarded(serving: str) -> str:
    """The name of a serving with the guard set to suspend."""
    return f"{serving}{_GUARD}"


def unguarded(serving: str) -> str:
    return serving.removesuffix(_GUARD)


def has_guard(serving: str) -> bool:
    return serving.endswith(_GUARD)


def forces_padding(serving: str) -> bool:
    """Whether it has the guard, and shows a thief only the boundary that the guard meters."""
    name = unguarded(serving)
    hides_margins = DEFENSES[name].hides_margins if name in DEFENSES else name in (DECISION.name, LABELS.name)
    return has_guard(serving) and hides_margins
