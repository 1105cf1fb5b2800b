"""Curves: an attack's copies at rising budgets, with every seed, and the files that keep them."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from pathlib import Path

from pydantic import TypeAdapter
from torch import Tensor

from extractlab.attacks.interface import Attack, AttackerHas, Family, Knowledge, Workspace
from extractlab.attacks.variations import with_more_rows
from extractlab.defenses.guard.watch import GuardTally
from extractlab.defenses.interface import Defense
from extractlab.evaluation.evaluate import Attempt, copies_in_step
from extractlab.evaluation.goals import Baseline, CopyScores, Goal, Scorer
from extractlab.evaluation.threshold import at_threshold
from extractlab.storage import read_record, write_record
from extractlab.targets.interface import Target
from extractlab.targets.offers import Offer

CURVES_FOLDER, CURVE_FORMAT = "curves", 1
_GUARD = "+guard"


class Serving(StrEnum):
    """The ways to serve a model that an audit prices, from the least harm to honest clients."""

    PROBABILITIES = "probabilities"
    ADS_C = "ads-c"
    LABELS = "labels"


def guarded(serving: str) -> str:
    """The name of a `Serving` with the guard on."""
    return f"{serving}{_GUARD}"


def unguarded(serving: str) -> str:
    return serving.removesuffix(_GUARD)


def has_guard(serving: str) -> bool:
    return serving.endswith(_GUARD)


@dataclass(frozen=True)
class Point:
    """One copy."""

    attack: str
    attacker_has: AttackerHas
    serving: str  # what the attack read: a `Serving` or, in a sweep, any defense
    seed: int
    queries: int
    scores: CopyScores
    guard: GuardTally | None = None  # what the guard saw of its queries, if one watched
    stopped: bool = False  # the attack ended here by its own signals, with queries to spare

    @property
    def curve(self) -> tuple[str, AttackerHas, str]:
        """What the points of one curve share."""
        return self.attack, self.attacker_has, self.serving


@dataclass(frozen=True)
class CurveTrial:
    """One attack against one serving. Its seeds advance together, so that small students train as a batch."""

    attack: Attack
    attacker_has: AttackerHas
    serving: Serving  # an attack on labels meets LABELS, or PROBABILITIES for the decisions at a threshold
    seeds: tuple[int, ...]
    budgets: tuple[int, ...]
    defense: Defense | None = None  # None: the target as it is
    goes_on: bool = False  # past its usual budget, and so past the attacker's own rows

    @property
    def curve(self) -> tuple[str, AttackerHas, str]:
        """As that of its points."""
        return self.attack.name, self.attacker_has, self.serving

    @property
    def name(self) -> str:
        return f"{self.attack.name}_{self.attacker_has}_{self.serving}_{self.budgets[0]}-{self.budgets[-1]}"


@dataclass(frozen=True)
class CurveResult:
    """What a `CurveTrial` gave."""

    points: tuple[Point, ...]


@dataclass(frozen=True)
class CurveExperiment:
    """What all the curves of a run share."""

    target: Target
    knowledge: Knowledge  # of the attacker with data
    baseline: Baseline
    made_up: Tensor | None = None  # (n, d): random inputs, for those without data that make none of their own
    backbone: str = ""  # the name of the one in `knowledge`

    def knowledge_for(self, attack: Attack, has: AttackerHas) -> Knowledge:
        if has is AttackerHas.DATA:
            return self.knowledge
        rows = None if attack.makes_inputs() else self.made_up
        return replace(self.knowledge.without_rows(), rows=rows)

    def knowledge_in(self, trial: CurveTrial) -> Knowledge:
        """What the `trial`'s attacker has, with any new rows that it needs."""
        knowledge = self.knowledge_for(trial.attack, trial.attacker_has)
        if trial.goes_on and knowledge.rows is not None and Offer.ANY_INPUT not in trial.attack.needs:
            return with_more_rows(knowledge, trial.attacker_has, trial.budgets[-1])
        return knowledge

    def run(self, trial: CurveTrial, workspace: Workspace) -> CurveResult:
        """The curve, which ends once every seed has reached every goal, or no seed asks or gains any more."""
        target = self.target if trial.defense is None else self.target.behind(trial.defense)
        attack, knowledge = trial.attack, self.knowledge_in(trial)
        if trial.serving is not Serving.LABELS and not attack.reads_probabilities():
            attack = at_threshold(attack, self.baseline.task)
        attempts = [Attempt(target, attack, replace(knowledge, seed=seed)) for seed in trial.seeds]
        score = Scorer(self.target.reference(None, attack.family is Family.EXTRACTION), self.baseline.task)
        points: dict[tuple[int, int], Point] = {}
        with copies_in_step(attempts, trial.budgets, workspace) as steps:
            for made in steps:
                new = {
                    (seed, each.oracle.queries): each
                    for seed, each in zip(trial.seeds, made, strict=True)
                    if (seed, each.oracle.queries) not in points
                }
                for key, copy in new.items():
                    seen = score(copy.snapshot.model), target.guard_tally(copy.oracle)
                    points[key] = Point(attack.name, trial.attacker_has, trial.serving, *key, *seen)
                if all(
                    self.baseline.reaches(goal, points[key].scores) for key in new for goal in Goal
                ) or all(each.snapshot.stalled for each in made):
                    break
        return CurveResult(tuple(points[key] for key in sorted(points)))


@dataclass(frozen=True)
class CurveStore:
    """The curves that a run folder holds. Those of another task, backbone or attack lie beside them."""

    experiment: CurveExperiment
    folder: Path

    def path(self, trial: CurveTrial) -> Path:
        experiment = self.experiment
        knowledge = experiment.knowledge_for(trial.attack, trial.attacker_has)
        identity: Sequence[object] = (
            *(trial.seeds, trial.budgets, trial.defense and trial.defense.description),
            *asdict(experiment.baseline.task).values(),
            experiment.target.reference_rows,
            None if knowledge.rows is None else len(knowledge.rows),
            experiment.backbone if trial.attack.uses_backbone else "",
            *([f"{unit:.3g}"] if (unit := experiment.target.guard_unit) else []),
            *filter(None, [trial.attack.revision, "goes on" * trial.goes_on]),
        )
        digest = hashlib.sha256(" ".join(map(str, identity)).encode(errors="replace")).hexdigest()[:8]
        return self.folder / CURVES_FOLDER / f"{trial.name}_{digest}.json"

    def finished(self, trial: CurveTrial) -> CurveResult | None:
        path = self.path(trial)
        return read_record(path, CURVE_FORMAT, _RESULT.validate_python) if path.exists() else None

    def stored_like(self, trial: CurveTrial) -> list[CurveTrial]:
        """The `trial` at every set of budgets at which the folder holds it."""
        found: list[CurveTrial] = []
        for path in sorted((self.folder / CURVES_FOLDER).glob(f"{'_'.join(trial.curve)}_*.json")):
            if budgets := read_record(path, CURVE_FORMAT, lambda fields: tuple(fields.get("budgets", ()))):
                both = (replace(trial, budgets=budgets, goes_on=each) for each in (False, True))
                found += (each for each in both if self.path(each) == path)
        return found

    def save(self, trial: CurveTrial, fields: dict) -> CurveResult:
        """Store the fields of a `CurveResult`, and return it as a resumed run will read it."""
        write_record(self.path(trial), CURVE_FORMAT, {"budgets": trial.budgets, **fields})
        return _RESULT.validate_python(fields)


_RESULT = TypeAdapter(CurveResult)
