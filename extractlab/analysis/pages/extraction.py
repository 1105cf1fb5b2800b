"""The page of an extraction sweep: agreement against queries, for each attack and setting."""

from pathlib import Path

from extractlab.analysis.curves import gather_curves
from extractlab.analysis.figures import curves_figure
from extractlab.analysis.findings import Findings
from extractlab.analysis.pages.prices import sweep_values
from extractlab.analysis.pages.rendering import Summary, data_uri, write_page


def write(findings: Findings, path: Path) -> Summary:
    curves = gather_curves(findings.results, findings.bounds)
    summary = Summary(f"{findings.caveat} {curves.headline}".strip(), curves.warnings)
    write_page(
        "extraction.html",
        path,
        findings,
        summary,
        curves=curves,
        figure=data_uri(curves_figure(curves)),
        **sweep_values(findings),
    )
    return summary
