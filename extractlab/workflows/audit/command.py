"""`extractlab audit`, of a local model or of an endpoint."""

from dataclasses import replace
from pathlib import Path

from extractlab.analysis.report import Report
from extractlab.progress import Progress
from extractlab.workflows.arguments import AttackOptions
from extractlab.workflows.audit.effort import Effort
from extractlab.workflows.audit.options import PriceOptions
from extractlab.workflows.opening import Sources
from extractlab.workflows.remote import Remote


def run_audit(
    remote: Remote | None,
    sources: Sources,
    out: Path | None,
    effort: Effort,
    options: AttackOptions,
    pricing: PriceOptions,
    progress: Progress,
) -> Report:
    sources = replace(sources, task=pricing.task(sources.task))
    if remote is None:
        from extractlab.workflows.audit.local import audit_sources  # it imports Ray Tune, which takes seconds

        return audit_sources(sources, out, effort, options, pricing, progress)
    from extractlab.workflows.audit.endpoint import audit_endpoint

    return audit_endpoint(remote, sources, out, effort, options, pricing, progress)
