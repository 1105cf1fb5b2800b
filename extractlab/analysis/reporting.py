"""findings.json, and from it results.csv and report.html, for every command that reports."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from extractlab.analysis.curves import ExtractionFindings
from extractlab.analysis.distillation_report import DistillationFindings, write_distillation_report
from extractlab.analysis.endpoint_report import EndpointFindings, write_endpoint_report
from extractlab.analysis.findings import Findings
from extractlab.analysis.report import REPORT_FILE, write_page, write_report, write_sweep_report
from extractlab.analysis.results import RESULTS_FILE, Row, write_results
from extractlab.analysis.verdict import judge
from extractlab.storage import read_record, write_record

FINDINGS_FILE, FINDINGS_FORMAT = "findings.json", 1
REPORTED = (FINDINGS_FILE, RESULTS_FILE, REPORT_FILE)


@dataclass(frozen=True)
class Incomplete:
    """Trials failed, and the others support no verdict."""

    title: str
    rows: tuple[Row, ...]
    failures: Mapping[str, str]


AnyFindings = Findings | EndpointFindings | DistillationFindings | ExtractionFindings | Incomplete
_KINDS: dict[str, type[AnyFindings]] = {
    "audit": Findings,
    "endpoint": EndpointFindings,
    "distillation": DistillationFindings,
    "extraction": ExtractionFindings,
    "incomplete": Incomplete,
}


@dataclass(frozen=True)
class Report:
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


def publish(findings: AnyFindings, folder: Path) -> Report:
    kind = next(name for name, kind in _KINDS.items() if isinstance(findings, kind))
    # JSON has no infinity or NaN, so they are stored as text.
    fields = json.loads(json.dumps(asdict(findings)), parse_constant=str)
    write_record(folder / FINDINGS_FILE, FINDINGS_FORMAT, {"kind": kind, **fields})
    _write_rows(findings, folder)
    return _write_page(findings, folder)


def republish(folder: Path) -> Report:
    """Draw the page again. A results.csv that is there may hold the user's own columns, so it stays."""
    findings = read_record(folder / FINDINGS_FILE, FINDINGS_FORMAT, _parse)
    if not (folder / RESULTS_FILE).exists():
        _write_rows(findings, folder)
    return _write_page(findings, folder)


def _parse(fields: dict[str, Any]) -> AnyFindings:
    adapter: TypeAdapter[AnyFindings] = TypeAdapter(_KINDS[fields.pop("kind")])
    return adapter.validate_python(fields)


def _write_rows(findings: AnyFindings, folder: Path) -> None:
    rows: Any = findings.rows
    if rows:
        write_results(rows, folder / RESULTS_FILE)


def _write_page(findings: AnyFindings, folder: Path) -> Report:
    path = folder / REPORT_FILE
    match findings:
        case Findings():
            verdict = judge(findings)
            write_report(findings, verdict, path)
            return Report(folder, verdict.headline, verdict.warnings, verdict.in_brief)
        case EndpointFindings():
            write_endpoint_report(findings, path)
            return Report(folder, findings.headline, findings.warnings, findings.in_brief)
        case DistillationFindings():
            headline, left_open = write_distillation_report(findings, path)
            warnings = (*findings.warnings, *left_open)
        case ExtractionFindings():
            write_sweep_report(findings, path)
            headline, warnings = findings.curves.headline, findings.curves.warnings
        case Incomplete():
            headline, warnings = "There is no verdict.", ()
            write_page(
                "incomplete.html",
                path,
                findings.failures,
                title=findings.title,
                headline=headline,
                warnings=(),
            )
    failed = (f"The trial {name} failed. {cause}" for name, cause in findings.failures.items())
    return Report(folder, headline, (*warnings, *failed))
