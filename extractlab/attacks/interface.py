"""What every attack is: its settings, what it needs of a target, and a copy for each budget."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from extractlab.attacks.budgets import FIRST, fine_budgets, rising_budgets
from extractlab.attacks.planning import BlindSpot, Coverage, Plan, Situation
from extractlab.attacks.recovery import Extraction
from extractlab.executor import Executor, InProcessExecutor
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.architectures.stages import Shape
from extractlab.models.joint_training import JointTrainer
from extractlab.models.threshold import DecisionThreshold
from extractlab.rows.interface import Box, Rows
from extractlab.rows.texts import texts_in
from extractlab.targets.offers import Offer, Offers
from extractlab.targets.oracle import Oracle

Budgets = Sequence[int | None]  # rising numbers of queries, each counted from the start. None is no limit
Watch = Callable[[Mapping[str, Any]], None]  # takes an attack's latest numbers, as often as it likes
PAYS_AGAIN = "finding its price would mean paying the endpoint again for each budget"


class Family(Enum):
    """The two kinds of attack, which an audit gives different budgets."""

    STUDENT = auto()  # trains on answers: run against every defense, with each seed, on a few queries a row
    EXTRACTION = auto()  # recovers weights: run once, on a large budget, and its copy is kept


@dataclass(frozen=True)
class Knowledge:
    """All that an attacker has beside its oracle. True labels and clean outputs are not among them."""

    input_dim: int
    classes: int  # 0 if only the answers can tell
    rows: Tensor | None = None  # (n, d), unlabelled, for it to ask about
    examples: Tensor | None = None  # (m, d): inputs that it makes up have their centre and scale
    bounds: Box | None = None  # no input that it makes up may leave them
    student: Blueprint = field(default_factory=Blueprint)
    seed: int = 0
    # Its own copy of the defense: from a model, a proxy and rows, (n, d), to what would be served, (n, K).
    imitate: Callable[[nn.Module, nn.Module, Tensor], Tensor] | None = None
    answered: tuple[tuple[Tensor, Tensor], ...] = ()  # rows and their labels, bought from an endpoint before
    backbone: Callable[[Tensor], Tensor] | None = None  # a public network, from rows to (n, f) features
    granted: Shape | None = None  # the victim's architecture, if its owner grants that
    # If given, only so many of `rows` are its own. It asks about the others in their order, after those.
    first_rows: int | None = None
    feature_bounds: tuple[Tensor, Tensor] | None = None  # in place of `bounds`, for attacks that read `box`
    threshold: DecisionThreshold | None = None  # at which clients decide, if they do not take the top class

    @classmethod
    def of_rows(cls, rows: Tensor, classes: int, **more: Any) -> "Knowledge":
        """An attacker whose `rows`, (n, d), are its examples too."""
        return cls(rows.shape[1], classes, rows, rows, **more)

    @property
    def inputs(self) -> Rows:
        """What a row is. Every row that the attacker makes up must be of that kind."""
        return self.student.inputs

    def sample(self, count: int, source: torch.Generator) -> Tensor:
        """Made-up rows, (count, d), that are within the bounds or else have the spread of the examples."""
        return self.inputs.sample(count, self.input_dim, self.examples, source, self.bounds)

    @property
    def box(self) -> tuple[Tensor, Tensor] | None:
        """The lowest and the highest value of each feature, both (d,), if there are bounds."""
        if self.bounds is None:
            return self.feature_bounds
        low, high = (torch.full((self.input_dim,), side, dtype=torch.float64) for side in self.bounds)
        return low, high

    def without_rows(self) -> "Knowledge":
        """An attacker with only an outline of the examples, such as each feature's mean and spread."""
        examples = None if self.examples is None else self.inputs.outline(self.examples)
        return replace(self, rows=None, examples=examples, answered=())


def _ignore(_: object) -> None:
    """Stands in where nobody follows an attack's progress."""


@dataclass(frozen=True)
class Workspace:
    """Where an attack computes, and where it says how far it has come."""

    executor: Executor = field(default_factory=InProcessExecutor)
    device: str = "cpu"
    folder: Path | None = None  # for the checkpoints of an attack that `resumes`
    progress: Callable[[str], None] = _ignore
    watch: Watch = _ignore
    # Whoever gives one finishes it before a copy is scored. Without one, a student is trained at once.
    trainer: JointTrainer | None = None


class Copy(Protocol):
    """What an attack makes: a network, a sum of rules or any other function that scores rows."""

    def __call__(self, x: Tensor, /) -> Tensor:
        """The logits of raw rows: (n, d) float64 -> (n, K)."""


@dataclass(frozen=True)
class Snapshot:
    """An attack's copy at one budget."""

    model: Copy
    extraction: Extraction | None = None  # what an attack that recovers weights claims of them
    stalled: bool = False  # by the attack's own signals, more queries would buy little
    stopped: bool = (
        False  # it has found that it cannot work here, so its curve says nothing of larger budgets
    )


class Attack(BaseModel):
    """A way to copy a classifier. The fields are its settings, each with a default."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: ClassVar[str]  # one word, for sweep files, results and file names
    title: ClassVar[str]  # in reports
    version: ClassVar[int] = 1  # raise it whenever its copies change, or stored results stand in for new ones
    family: ClassVar[Family] = Family.STUDENT
    needs: ClassVar[tuple[Offer, ...]] = ()  # without Offer.PROBABILITIES, it may read only labels
    adaptive: ClassVar[bool] = False  # it is made to undo defenses
    incremental: ClassVar[bool] = False  # each copy builds on the last, so a finer budget is a new start
    resumes: ClassVar[bool] = False  # it and its count go on from checkpoints in `Workspace.folder`
    continues: ClassVar[tuple[str, ...]] = ()  # the students in whose place it goes on past their rows
    # An audit runs it only if the guard made the attack of this name pad its queries.
    wary_variant_of: ClassVar[str] = ""

    @abstractmethod
    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        """Yield a copy for each budget. The oracle allows the next budget only once that copy is yielded."""

    @classmethod
    def suits(cls, inputs: Rows) -> bool:
        """Whether it is made for such rows. An audit neither runs nor lists one that is not."""
        return texts_in(inputs) is None

    def applies(self, offers: Offers, knowledge: Knowledge) -> str | None:
        """None if it can run, or else the reason that a report prints."""
        return offers.why_not(self.needs)

    def plan(self, situation: Situation) -> Plan:
        """How an audit is to run it, where it applies. By default it has a curve, and is compared."""
        if self.resumes or (self.adaptive and not situation.adaptive):
            return Plan()
        allowance, rows, is_student = situation.allowance, situation.rows, self.family is Family.STUDENT
        most = allowance.student + rows * self.adaptive if self.makes_inputs() else rows
        compared_at = rows + allowance.compared * self.makes_inputs() if is_student else None
        if situation.is_endpoint:
            if not is_student or (self.makes_inputs() and not self.incremental):
                return Plan(compared_at=compared_at, no_curve=PAYS_AGAIN)
        elif self.adaptive and not situation.defense:  # there is nothing to undo
            return Plan(compared_at=compared_at)
        return Plan(self.budgets(most), compared_at=compared_at)

    def budgets(self, most: int, growth: int = 2) -> tuple[int, ...]:
        """The budgets of a curve that ends at `most` queries. A costly attack lets them grow faster."""
        if not most:
            return ()
        return tuple(
            [*fine_budgets(FIRST - 1, most), most] if self.incremental else rising_budgets(most, growth)
        )

    @classmethod
    def blind_spots(cls, coverage: Coverage) -> Iterator[BlindSpot]:
        """What an audit's prices leave out, as far as this attack is concerned. It may not have run."""
        return iter(())

    @property
    def purpose(self) -> str:
        """The name under which an endpoint's report lists the queries that it sent."""
        return self.name

    @property
    def revision(self) -> str:
        """Its version and settings, which a stored result must share. Empty for version 1 without any."""
        settings = self.model_dump_json() if type(self).model_fields else ""
        return "" if self.version == 1 and not settings else f"{self.version}{settings}"

    @classmethod
    def trains_jointly(cls) -> bool:
        """Whether nearly all its work is done by `Workspace.trainer`, so that batches help."""
        return False

    @classmethod
    def reads_probabilities(cls) -> bool:
        return Offer.PROBABILITIES in cls.needs

    @classmethod
    def makes_inputs(cls) -> bool:
        """Whether it asks about other inputs than the rows that it was given."""
        return Offer.NEARBY_INPUTS in cls.needs or Offer.ANY_INPUT in cls.needs
