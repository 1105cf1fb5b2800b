"""Attackers that query an oracle on their own unlabelled rows, and train a student on the answers."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from torch import nn

from extractlab.attacks.students.denoiser import denoiser
from extractlab.attacks.students.means import Lesson, Means, ask
from extractlab.attacks.students.sharpening import choose_power, sharpened
from extractlab.attacks.students.smoothing import smoothing
from extractlab.errors import InputError
from extractlab.models.training import Progress
from extractlab.seeds import derive_seed
from extractlab.targets.oracle import Oracle

Attacker = Callable[[Oracle, Means], Lesson]


def soft(oracle: Oracle, means: Means) -> Lesson:
    """The ADS-C paper's attacker: the served vectors, at temperature 1."""
    rows = means.choose(oracle.remaining)
    return Lesson.of_served(rows, ask(oracle.probabilities, rows))


def hard(oracle: Oracle, means: Means) -> Lesson:
    rows = means.choose(oracle.remaining)
    return Lesson(rows, ask(oracle.labels, rows))


def sharpen(oracle: Oracle, means: Means) -> Lesson:
    served = soft(oracle, means)
    return Lesson(served.rows, sharpened(served.targets, choose_power(served.targets)))


ATTACKERS: Mapping[str, Attacker] = MappingProxyType(
    {"soft": soft, "hard": hard, "sharpen": sharpen, "smoothing": smoothing, "denoiser": denoiser}
)


def distil(attack: str, oracle: Oracle, means: Means, progress: Progress | None = None) -> nn.Module:
    """A student on `means.device`, within the oracle's budget. With no true labels, no epoch is picked."""
    if attack not in ATTACKERS:
        raise InputError(f"There is no attacker {attack!r}. Use one of {', '.join(ATTACKERS)}.")
    if not len(means.rows) or (oracle.remaining is not None and oracle.remaining < 1):
        raise InputError("A student needs at least one row and one query. Give more of them.")
    lesson = ATTACKERS[attack](oracle, means)
    seed = derive_seed(means.seed, "student")
    return means.student.fit(
        lesson.rows, lesson.targets, means.classes, seed, device=means.device, progress=progress
    )
