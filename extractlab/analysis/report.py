"""Writes what a run leaves for its user: findings.json, and from it results.csv and report.html."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from extractlab.analysis.findings import FINDINGS_FILE, Findings, Page, read_findings, write_findings
from extractlab.analysis.pages import audit, distillation, endpoint, extraction
from extractlab.analysis.pages.rendering import Summary, write_page
from extractlab.evaluation.result import RESULTS_FILE, write_results

REPORT_FILE = "report.html"
REPORTED = (FINDINGS_FILE, RESULTS_FILE, REPORT_FILE)


@dataclass(frozen=True)
class Report:
    """What `extractlab.audit` returns, and what the commands print."""

    folder: Path
    headline: str
    warnings: tuple[str, ...] = ()
    in_brief: tuple[str, ...] = ()  # paragraphs for a terminal

    @property
    def report_path(self) -> Path:
        return self.folder / REPORT_FILE

    @property
    def results_path(self) -> Path:
        return self.folder / RESULTS_FILE


def publish(findings: Findings, folder: Path) -> Report:
    write_findings(findings, folder)
    _write_results(findings, folder)
    return _write_page(findings, folder)


def republish(folder: Path) -> Report:
    """Draw the page again. A results.csv that is there may hold the user's own columns, so it stays."""
    findings = read_findings(folder)
    if not (folder / RESULTS_FILE).exists():
        _write_results(findings, folder)
    return _write_page(findings, folder)


def _write_results(findings: Findings, folder: Path) -> None:
    if findings.results:
        write_results(findings.results, findings.page.columns, folder / RESULTS_FILE)


def _write_incomplete(findings: Findings, path: Path) -> Summary:
    summary = Summary("There is no verdict.")
    write_page("incomplete.html", path, findings, summary)
    return summary


_PAGES: dict[Page, Callable[[Findings, Path], Summary]] = {
    Page.AUDIT: audit.write,
    Page.ENDPOINT: endpoint.write,
    Page.DISTILLATION: distillation.write,
    Page.EXTRACTION: extraction.write,
    Page.INCOMPLETE: _write_incomplete,
}


def _write_page(findings: Findings, folder: Path) -> Report:
    summary = _PAGES[findings.page](findings, folder / REPORT_FILE)
    failed = (f"The trial {name} failed. {cause}" for name, cause in findings.failures.items())
    return Report(folder, summary.headline, (*summary.warnings, *failed), summary.in_brief)
