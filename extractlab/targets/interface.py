"""What every target is: it answers an attack through an oracle, and gives the scorer a reference."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from extractlab.data.dataset import Dataset
from extractlab.defenses.guard.watch import GuardTally
from extractlab.defenses.interface import Defense
from extractlab.defenses.signals import Served
from extractlab.models.victim import Victim
from extractlab.targets.offers import Client, Offers
from extractlab.targets.oracle import Oracle

Labelled = tuple[Tensor, Tensor]  # rows, (n, d), and the target's labels for them, (n,)


@dataclass(frozen=True)
class HeldOut:
    """The user's rows that score copies, and that no attack sees."""

    x: Tensor  # (n, d); there may be none
    y: Tensor | None = None  # (n,), the true labels
    class_names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, rows: Dataset) -> "HeldOut":
        return cls(rows.x, rows.y, rows.class_names)


@dataclass(frozen=True, kw_only=True)
class Reference:
    """What copies are scored against. What cannot be known of an endpoint is None."""

    held_out: HeldOut
    labels: Tensor  # (n,), which a copy should repeat: the undefended model's, or else the endpoint's
    random: Callable[[], Iterable[Labelled]]  # gives the random inputs, in batches
    served_labels: Tensor  # (n,), what honest clients get for the held-out rows
    served: Served | None  # ... and their probabilities, if any are served
    random_probabilities: Tensor | None = None  # (m, K), an endpoint's for its random inputs
    victim: Victim | None = None
    clean_logits: Tensor | None = None  # (n, K)
    predicted_cost: float | None = None  # of the defense, in served accuracy
    labels_changed: int | None = None  # by the defense, over the held-out rows and the oracle's queries
    other_queries: Mapping[str, int] = field(default_factory=dict)  # an extraction's overheads, by purpose
    refusal: str | None = None  # why an endpoint has stopped answering, if it has


class Target(Protocol):
    """A local model behind a defense, or an endpoint."""

    @property
    def offers(self) -> Offers: ...

    @property
    def defense(self) -> Defense | None:
        """What it serves with. None if that cannot be seen, as from outside an endpoint."""

    @property
    def reference_rows(self) -> tuple[int, int] | None:
        """How many held-out rows and random inputs score a copy, where a larger budget buys more of them."""

    @property
    def guard_unit(self) -> float | None:
        """The calibration of a guard that watches each oracle and hinders none, if the owner has set one."""

    def guard_tally(self, oracle: Oracle) -> GuardTally | None:
        """What that guard has seen of `oracle` so far."""

    def behind(self, defense: Defense) -> "Target":
        """The same model behind another defense."""

    def oracle(self, client: Client) -> AbstractContextManager[Oracle]:
        """One client's view, with a query count of its own."""

    def reference(self, oracle: Oracle | None, precise: bool) -> Reference:
        """The reference for a copy made through `oracle`. A `precise` one can tell an exact copy apart."""
