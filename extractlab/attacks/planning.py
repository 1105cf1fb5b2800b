"""What an audit tells an attack before it runs, and what the attack says of itself before and after."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum


class AttackerHas(StrEnum):
    """What an attacker on the price list starts from."""

    DATA = "data"  # unlabelled rows like the owner's
    NOTHING = "nothing"  # the input's shape, and each feature's mean and spread. For text, public sentences


@dataclass(frozen=True)
class Allowance:
    """The most inputs that an audit lets one seed of an attack make up."""

    student: int
    fitting: int  # for an attack that solves for the weights
    varied: int = 0  # with its own rows, for the best student that has used those up
    compared: int = 0  # beside its own rows, for a student that is compared across defenses
    solving: int = 0  # for an attack that solves for the rules of trees
    chosen: int = 0  # for a student that goes on in another's place, with variations that it chooses
    probing: int = 0  # for one that solves for the weights within a wide model's subspace


@dataclass(frozen=True)
class Situation:
    """One way in which an audit could run an attack."""

    allowance: Allowance
    has: AttackerHas = AttackerHas.DATA
    rows: int = 0  # that the attacker can ask about. Without data, they are random or public ones
    classes: int = 0  # of the model, if they are known
    features: int = 0
    has_public_rows: bool = False  # it has no data, but real texts about other things
    defense: str = ""  # the name of the one that the audit applies, if any
    is_endpoint: bool = False  # then every query is paid for, and there may be a defense that cannot be seen
    is_metered: bool = False  # the guard counts its queries
    adaptive: bool = False  # the audit has time for attackers that are made to undo defenses


@dataclass(frozen=True)
class Plan:
    """How an attack wants to be run in a `Situation`. The default is not at all."""

    budgets: tuple[int, ...] = ()  # of its curve. The audit adds finer ones near a price
    one_seed: bool = False  # more would take too long
    compared_at: int | None = None  # the budget at which its copy is also a row of results.csv
    no_curve: str = ""  # why it has no curve, if the report is to say that it set no price


@dataclass(frozen=True)
class Coverage:
    """What an audit's attacks did, from which each can tell what the prices leave out."""

    queries: Mapping[str, int]  # the most that each attack sent, by name
    cloned: frozenset[str]  # the attacks that made a clone
    servings: tuple[str, ...]


@dataclass(frozen=True)
class BlindSpot:
    """A way to copy the model that may be cheaper than any that was tried."""

    text: str
    is_likely: bool = False  # so the report warns of it
    voids_clone_limit: bool = False  # no limit against a clone can be trusted
