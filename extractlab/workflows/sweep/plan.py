"""What a sweep will run, worked out from its file alone: no data, no Ray, and nothing written."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from extractlab.attacks.interface import Attack
from extractlab.defenses.interface import Defense
from extractlab.errors import InputError
from extractlab.evaluation.runs import Run, Trial, trial_name
from extractlab.tune.attack_grid import changed_settings
from extractlab.tune.distillation_spec import DistillationSweep
from extractlab.tune.extraction_spec import ExtractionGrid
from extractlab.tune.reading import SweepSpec, read_spec
from extractlab.tune.smoke import shrink


@dataclass(frozen=True)
class SweepOptions:
    """The flags of `extractlab sweep`."""

    out: Path | None = None
    smoke: bool = False
    data_root: Path | None = None  # in place of the file's data.root
    cache: Path | None = None  # of trained teachers and proxies, shared between sweeps
    trials_per_gpu: int = 1


def plan(path: Path, options: SweepOptions) -> SweepSpec:
    """The sweep in a file, as the options change it."""
    spec = read_spec(path)
    if options.data_root:
        if not isinstance(spec, DistillationSweep) or not spec.data.name:
            raise InputError(f"--data-root is for a sweep with data.name, and {path} has none. Leave it out.")
        data = spec.data.model_copy(update={"root": options.data_root})
        spec = spec.model_copy(update={"data": data})
    return shrink(spec) if options.smoke else spec


def trial_names(spec: SweepSpec) -> list[str]:
    trials = (
        distillation_trials(spec) if isinstance(spec, DistillationSweep) else extraction_trials(spec.grid)
    )
    return [trial.name for trial in trials]


def distillation_trials(spec: DistillationSweep, rows: int | None = None) -> list[Run]:
    """Each trial once, however many grids hold it. The default budget is the attacker's `rows`."""

    def name(attack: Attack, defense: Defense, seed: int, budget: int | None) -> str:
        return "_".join(
            [trial_name(attack, defense, seed, None if budget == rows else budget), *changed_settings(attack)]
        )

    default: Sequence[int | None] = [rows]
    trials = (
        Run.of_trial(attack, Trial(name(attack, defense, seed, budget), seed, budget, defense))
        for grid in spec.grids
        for defense, attack, budget, seed in product(
            grid.defenses, grid.attacks, grid.max_queries or default, grid.seeds or spec.seeds
        )
    )
    return list({trial.name: trial for trial in trials}.values())


def extraction_trials(grid: ExtractionGrid) -> list[Run]:
    """Each attack at each of its settings, for every budget and seed."""
    trials = []
    for budget, attack, seed in product(grid.max_queries, grid.attacks, grid.seeds):
        settings = attack.model_dump(include=set(grid.attack_settings)).values()
        name = "_".join(map(str, [attack.name, budget, *settings, f"seed{seed}", *changed_settings(attack)]))
        trials.append(Run.of_trial(attack, Trial(name, seed, budget)))
    return trials
