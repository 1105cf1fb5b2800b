"""An experiment's trials, and how a run folder keeps them so that the same command resumes."""

import math
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from extractlab.attacks.budgets import is_fine_budget
from extractlab.attacks.interface import Attack, Knowledge, Workspace
from extractlab.attacks.students.student import Student
from extractlab.defenses.interface import Defense
from extractlab.evaluation.copy_record import (
    MODEL_FILE,
    RECORD_FILE,
    SavedCopy,
    revise_record,
    save_copy,
    saved_copy,
)
from extractlab.evaluation.evaluate import Attempt, ScoredCopy, evaluate, evaluate_together, rescore
from extractlab.evaluation.result import Columns, Result, attack_column, read_result, write_result
from extractlab.evaluation.task import Task
from extractlab.models.joint_training import is_small
from extractlab.storage import read_record, write_record
from extractlab.targets.interface import Target
from extractlab.targets.meter import COUNT_FILE

TRIALS_FOLDER, ROUNDS_FOLDER = "trials", "rounds"
SUPERSEDED_FOLDER, ATTACK_FILE, ATTACK_FORMAT = "superseded", "attack.json", 1
# Fewer small students take only seconds, and keep a line each on Tune's table. Larger batches gain no more.
FEWEST_BATCHED, LARGEST_BATCH = 16, 18


@dataclass(frozen=True)
class Trial:
    """One attack, with one seed and one budget, against one way to serve the model."""

    name: str  # of its file and of its MLflow run
    attack: Attack
    seed: int
    max_queries: int | None
    defense: Defense | None = None  # None: the target as it is
    folder: Path | None = None  # keeps an extraction's checkpoints and its copy. Else only the result is kept


def trial_name(attack: Attack, defense: Defense, seed: int, max_queries: int | None = None) -> str:
    """The name of a trial against a defense. It holds every setting, and any budget that is given."""
    strength = repr(float(defense.strength)).removesuffix(".0")
    settings = defense.variant.replace("=", "").split()
    budget = [] if max_queries is None else [f"queries{max_queries}"]
    return "_".join([attack.name, defense.name, strength, *settings, *budget, f"seed{seed}"])


@dataclass(frozen=True)
class Experiment:
    """What all the trials of a run share."""

    target: Target
    knowledge: Knowledge
    task: Task | None = None  # of a sweep, whose trials are the points of its curves

    def of(self, trial: Trial) -> tuple[Target, Attack, Knowledge]:
        target = self.target if trial.defense is None else self.target.behind(trial.defense)
        return target, trial.attack, replace(self.knowledge, seed=trial.seed)

    def run(self, trial: Trial, workspace: Workspace, earlier: SavedCopy | None = None) -> ScoredCopy:
        # An attack that starts again must not be charged for the queries of earlier runs.
        if trial.folder and trial.attack.resumes:
            workspace = replace(workspace, folder=trial.folder / ROUNDS_FOLDER)
        (copy,) = evaluate(*self.of(trial), [trial.max_queries], workspace, earlier, self.task)
        return copy

    def batches(self, trials: Sequence[Trial], wanted: int) -> list[list[Trial]]:
        """The `trials`, each alone or, if their students are small, in about `wanted` batches.

        An attack that works in rounds passes each smaller budget that ends one, so those are one batch.
        """
        knowledge, alone, by_budget, by_run = self.knowledge, [], defaultdict(list), defaultdict(list)
        small = knowledge.rows is not None and is_small(knowledge.student, knowledge.rows.numel())
        for trial in trials:
            if small and isinstance(trial.attack, Student) and not trial.attack.adaptive:
                by_budget[trial.max_queries].append(trial)
            elif trial.attack.incremental and is_fine_budget(trial.max_queries):
                by_run[trial.attack, trial.defense, trial.seed].append(trial)
            else:
                alone.append([trial])
        runs = [sorted(each, key=lambda trial: trial.max_queries or 0) for each in by_run.values()]
        together = sum(map(len, by_budget.values()))
        size = min(LARGEST_BATCH, math.ceil(together / wanted)) if together >= FEWEST_BATCHED else 1
        batches = [
            each[start : start + size] for each in by_budget.values() for start in range(0, len(each), size)
        ]
        places = {trial.name: place for place, trial in enumerate(trials)}
        return sorted([*alone, *runs, *batches], key=lambda batch: places[batch[0].name])

    def run_together(self, batch: Sequence[Trial], workspace: Workspace) -> list[Result]:
        """The results of one of the `batches`. Each is what its trial gives alone."""
        if batch[0].attack.incremental:
            budgets = [trial.max_queries for trial in batch]
            return [copy.result for copy in evaluate(*self.of(batch[0]), budgets, workspace, task=self.task)]
        attempts = [Attempt(*self.of(trial), self.task) for trial in batch]
        return [copy.result for copy in evaluate_together(attempts, batch[0].max_queries, workspace)]


@dataclass(frozen=True)
class TrialStore:
    """The trials that a run folder holds. These files are the record, and neither Tune's state nor MLflow."""

    experiment: Experiment
    folder: Path
    columns: Columns

    def path(self, trial: Trial) -> Path:
        return self.folder / TRIALS_FOLDER / f"{trial.name}.json"

    def earlier(self, trial: Trial) -> ScoredCopy | None:
        """What an earlier run made of `trial`, even with a smaller budget, unless the attack has changed."""
        if saved := trial.folder and saved_copy(trial.folder):
            return rescore(saved, *self.experiment.of(trial)) if self._has_same_attack(trial) else None
        if not self.path(trial).exists():
            return None
        result, attack = (copy := self._read(trial)).result, trial.attack
        settings = {attack_column(name): value for name, value in attack.model_dump(mode="json").items()}
        same = all(result.settings.get(name) == value for name, value in settings.items())
        return copy if same and result.attack_version == attack.version else None

    def finished(self, trial: Trial) -> ScoredCopy | None:
        """The stored copy, if running `trial` again could give nothing new."""
        if (copy := self.earlier(trial)) is None:
            return None
        result, record = copy.result, copy.record
        same_budget = result.max_queries == trial.max_queries
        if record is None:
            rows = self.experiment.target.reference_rows
            return (
                copy if same_budget and rows in (None, (result.held_out_rows, result.random_rows)) else None
            )
        if record.status != "exact" and (record.cut_short or not same_budget):
            return None
        assert trial.folder is not None
        record = replace(record, max_queries=trial.max_queries)  # no budget buys more than an exact copy
        revise_record(record, trial.folder)
        return replace(copy, result=replace(result, max_queries=trial.max_queries), record=record)

    def run(self, trial: Trial, workspace: Workspace) -> ScoredCopy:
        """Run `trial` in this process, from its checkpoints if it has any, and store it."""
        if trial.folder:
            self._claim(trial, trial.folder)
        copy = self.experiment.run(trial, workspace, saved_copy(trial.folder) if trial.folder else None)
        if not (trial.folder and copy.record):
            return self.save(trial, copy.result)
        assert isinstance(copy.model, nn.Sequential)
        save_copy(copy.model, copy.record, trial.folder)
        return copy

    def save(self, trial: Trial, result: Result) -> ScoredCopy:
        """Store a result, and return it as a resumed run will read it."""
        write_result(result, self.columns, self.path(trial))
        return self._read(trial)

    def _has_same_attack(self, trial: Trial) -> bool:
        """Whether the `trial`'s folder was filled by its attack. One that does not say was by version 1."""
        assert trial.folder is not None
        if not (path := trial.folder / ROUNDS_FOLDER / ATTACK_FILE).exists():
            return trial.attack.version == 1
        return read_record(path, ATTACK_FORMAT, lambda fields: fields["revision"] == trial.attack.revision)

    def _claim(self, trial: Trial, folder: Path) -> None:
        """Note the attack in its `folder`, and first put aside what another version of it left there."""
        if not self._has_same_attack(trial):
            aside = folder / SUPERSEDED_FOLDER / uuid.uuid4().hex[:8]
            is_paid = self.experiment.target.reference_rows is not None  # an endpoint's rows count for good
            for path in (folder / RECORD_FILE, folder / MODEL_FILE, *(folder / ROUNDS_FOLDER).glob("*.*")):
                if path.exists() and path.name != ATTACK_FILE and not (is_paid and path.name == COUNT_FILE):
                    aside.mkdir(parents=True, exist_ok=True)
                    path.rename(aside / path.name)
        write_record(folder / ROUNDS_FOLDER / ATTACK_FILE, ATTACK_FORMAT, {"revision": trial.attack.revision})

    def _read(self, trial: Trial) -> ScoredCopy:
        return ScoredCopy(read_result(self.path(trial), self.columns))
