"""A sweep of `kind: extraction`: label-only attacks on one victim, over seeds, budgets and settings."""

import json

from extractlab.analysis.curves import ExtractionFindings
from extractlab.analysis.findings import Model
from extractlab.analysis.reporting import Report
from extractlab.analysis.results import SweepRow
from extractlab.progress import Progress
from extractlab.runtime import ray_session
from extractlab.tune import smoke
from extractlab.tune.extraction_spec import ExtractionSweep
from extractlab.workflows.folder import Identity
from extractlab.workflows.subject import load_subject
from extractlab.workflows.sweep import run_trials
from extractlab.workflows.sweep_folder import sweep_folder
from extractlab.workflows.sweep_plan import SweepOptions
from extractlab.workflows.sweep_trials import run_sweep_trial, sweep_trials


def sweep_extraction(spec: ExtractionSweep, name: str, options: SweepOptions, progress: Progress) -> Report:
    subject, grid = load_subject(spec.victim), spec.grid
    victim, trials = subject.victim, sweep_trials(grid)
    identity: Identity = {
        **subject.identity,
        **{f"grid.{key}": json.dumps(sorted(values)) for key, values in grid if key != "max_queries"},
    }
    with sweep_folder(spec, name, identity, trials, options) as (folder, run):
        progress.step(f"Sweeping {victim.name} in {folder}: {victim.summary}")
        for note in victim.notes:
            progress.step(note)
        with ray_session():
            ended = run_trials(run_sweep_trial, subject, trials, SweepRow, folder, run, progress)
        progress.step("Writing the report")
        caveat, settings = smoke.WARNING if options.smoke else "", tuple(grid.attack_axes)
        findings = ExtractionFindings(
            Model.of(victim), ended.rows, settings, subject.bounds, caveat, ended.failures
        )
        return ended.report(findings, name, folder, run)
