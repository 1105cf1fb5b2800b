"""`extractlab sweep`: from a sweep file to a tracked folder with results.csv and report.html."""

from pathlib import Path

from extractlab.analysis.report import Report
from extractlab.progress import Progress
from extractlab.tune.distillation_spec import DistillationSweep
from extractlab.workflows.sweep.distillation import sweep_distillation
from extractlab.workflows.sweep.extraction import sweep_extraction
from extractlab.workflows.sweep.plan import SweepOptions, plan


def sweep_file(path: Path, options: SweepOptions, progress: Progress) -> Report:
    spec = plan(path, options)
    if isinstance(spec, DistillationSweep):
        return sweep_distillation(spec, options, progress)
    return sweep_extraction(spec, path.name, options, progress)
