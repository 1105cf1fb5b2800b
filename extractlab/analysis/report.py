"""report.html: one page that needs no other file and no network."""

import base64
import io
import math
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from extractlab.analysis.comparison import LABELS_ONLY, MAX_ACCURACY_COST
from extractlab.analysis.curves import ExtractionFindings
from extractlab.analysis.figures import (
    curves_figure,
    flip_figure,
    ranking_figure,
    stage_figure,
    switching_figure,
    tradeoff_figure,
)
from extractlab.analysis.findings import Findings
from extractlab.analysis.scoring import CONFIDENT
from extractlab.analysis.switching import QUERIES_PER_FEATURE
from extractlab.analysis.verdict import Verdict
from extractlab.analysis.wording import NOT_TESTED, describe_origins, option_name, percent, points
from extractlab.defenses.composition import DEFAULT_FLOOR
from extractlab.models.mlp import STUDENT_HIDDEN
from extractlab.storage import write_atomic

REPORT_FILE = "report.html"
REPORT_FORMAT = 1


def write_report(findings: Findings, verdict: Verdict, path: Path) -> None:
    comparison = findings.comparison
    strengths = [option.strength for option in comparison.settings_of("ads-c")]
    write_page(
        "report.html",
        path,
        headline=verdict.headline,
        warnings=verdict.warnings,
        findings=findings,
        verdict=verdict,
        comparison=comparison,
        tradeoff_figure=data_uri(tradeoff_figure(comparison)),
        ranking_figure=findings.is_thorough and data_uri(ranking_figure(comparison)),
        flip_figure=data_uri(flip_figure(findings.flip_thresholds, strengths)),
        stage_figure=findings.copy and data_uri(stage_figure(findings.copy.stages)),
        switching_figure=findings.switching and data_uri(switching_figure(findings.switching)),
        queries_per_feature=QUERIES_PER_FEATURE,
        origins=findings.copy and describe_origins(findings.copy),
        not_tested=NOT_TESTED,
        labels_only=LABELS_ONLY,
        max_accuracy_cost=MAX_ACCURACY_COST,
        confident=CONFIDENT,
        floor=DEFAULT_FLOOR,
    )


def write_sweep_report(findings: ExtractionFindings, path: Path) -> None:
    curves = findings.curves
    write_page(
        "sweep.html",
        path,
        findings.failures,
        headline=curves.headline,
        warnings=curves.warnings,
        curves=curves,
        victim=findings.victim,
        figure=data_uri(curves_figure(curves)),
    )


def write_page(
    template: str, path: Path, failures: Mapping[str, str] | None = None, **values: object
) -> None:
    """`failures` gives the cause for each trial that failed."""
    environment = Environment(
        loader=PackageLoader("extractlab.analysis"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=percent, points=points, option_name=option_name, thousands="{:,}".format
    )
    environment.tests["finite"] = math.isfinite
    page = environment.get_template(template).render(
        **values,
        failures=failures,
        student_hidden=STUDENT_HIDDEN,
        version=version("extractlab"),
        format_version=REPORT_FORMAT,
    )
    # A file name that is not valid text must not cost the user the whole report.
    write_atomic(path, page.encode(errors="replace"))


def data_uri(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
