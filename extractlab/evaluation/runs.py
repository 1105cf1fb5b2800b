"""The one experiment: a run is an attack against a serving, and each copy that it makes is a point."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from extractlab.attacks.interface import Attack
from extractlab.attacks.planning import AttackerHas
from extractlab.defenses.guard.watch import GuardTally
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.serving import AS_IT_IS, Reveals, Serving
from extractlab.evaluation.goals import CopyScores
from extractlab.evaluation.result import Result

CurveName = tuple[str, AttackerHas, str]  # the attack, what it starts from, and the serving that it reads


@dataclass(frozen=True)
class Point:
    """One copy, as a price list needs it."""

    attack: str
    attacker_has: AttackerHas
    serving: str  # what the attack read: the name of a `Serving` or, in a sweep, a defense's description
    seed: int
    queries: int
    scores: CopyScores
    guard: GuardTally | None = None  # what the guard saw of its queries, if one watched
    stopped: bool = False  # the attack ended here by its own signals, with queries to spare
    also_against: tuple[str, ...] = ()  # the other servings that give away what it read

    @property
    def curve(self) -> CurveName:
        return self.attack, self.attacker_has, self.serving


@dataclass(frozen=True)
class Trial:
    """A copy that is reported in full: as a row of results.csv, a file in trials/ and a run in MLflow."""

    name: str
    seed: int
    max_queries: int | None
    defense: Defense = UNDEFENDED  # the run's, or another that serves the same labels to an attack on labels


def trial_name(attack: Attack, defense: Defense, seed: int, max_queries: int | None = None) -> str:
    """The name of a trial against a defense. It holds the defense's settings, and any given budget."""
    strength = repr(float(defense.strength)).removesuffix(".0")
    settings = defense.variant.replace("=", "").split()
    budget = [] if max_queries is None else [f"queries{max_queries}"]
    return "_".join(
        [attack.name, defense.name, strength, *settings, *defense.revision, *budget, f"seed{seed}"]
    )


@dataclass(frozen=True)
class Run:
    """One attack against one serving. Its seeds advance together, so that small students train as a batch."""

    attack: Attack
    serving: Serving = AS_IT_IS
    seeds: tuple[int, ...] = ()
    budgets: tuple[int, ...] = ()  # of its curve. Without any, it makes only the copies of its trials
    attacker_has: AttackerHas = AttackerHas.DATA
    trials: tuple[Trial, ...] = ()
    goes_on: bool = False  # past its planned budget, and so past the attacker's own rows
    folder: Path | None = None  # keeps an extraction's checkpoints and its copy

    @classmethod
    def of_trial(cls, attack: Attack, trial: Trial, folder: Path | None = None) -> "Run":
        return cls(attack, Serving(trial.defense), (trial.seed,), trials=(trial,), folder=folder)

    @property
    def curve(self) -> CurveName:
        return self.attack.name, self.attacker_has, self.serving.name

    @property
    def name(self) -> str:
        if self.budgets:
            return f"{'_'.join(self.curve)}_{self.budgets[0]}-{self.budgets[-1]}"
        return self.trials[0].name

    @property
    def steps(self) -> list[int | None]:
        """Every budget at which it makes a copy, in rising order."""
        budgets = {*self.budgets, *(trial.max_queries for trial in self.trials)}
        return sorted(budgets, key=lambda budget: (budget is None, budget))

    @property
    def reads_probabilities(self) -> bool:
        """Decisions at a threshold are worked out from them too."""
        return self.attack.reads_probabilities() or self.serving.reveals is Reveals.DECISION


@dataclass(frozen=True)
class Outcome:
    """What a run gave."""

    points: tuple[Point, ...] = ()
    results: Mapping[str, Result] = field(default_factory=dict)  # by the names of its trials
