"""Publishes an audit, tracks whether it met the required prices, and ends one that has failed."""

from pathlib import Path

from extractlab.analysis.findings import Findings
from extractlab.analysis.report import Report, publish
from extractlab.errors import RunError
from extractlab.tracking.entries import summary_entry
from extractlab.tracking.runs import Entry, TrackedRun


def publish_audit(findings: Findings, folder: Path, run: TrackedRun) -> Report:
    """Write and track the report. It raises if no attacker beat a constant answer."""
    report = publish(findings, folder)
    assert report.summary is not None
    gate = "failed" if report.unmet else "passed" if report.met else "none"
    run.log(
        Entry(tags={"extractlab.gate": gate, "extractlab.gate.text": " ".join(report.unmet or report.met)})
    )
    if report.folder == folder:  # or else the folder's run keeps its finished figures, as the folder does
        run.log(summary_entry(report.summary) | Entry(artifacts=report.files))
    if report.summary["failed"]:
        advice = report.summary["recommendation"]["text"]
        raise RunError(f"{report.headline} {advice} The report is {report.report_path}.")
    return report
