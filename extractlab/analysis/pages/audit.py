"""The page of a local audit: the price list, the comparison of defenses, and the label-only extraction."""

import math
from pathlib import Path
from statistics import fmean

from extractlab.analysis.comparison import MAX_ACCURACY_COST
from extractlab.analysis.figures import (
    flip_figure,
    ranking_figure,
    stage_figure,
    switching_figure,
    tradeoff_figure,
)
from extractlab.analysis.findings import Findings
from extractlab.analysis.pages.prices import NO_PRICE_LIST, page_values, summarise
from extractlab.analysis.pages.rendering import Summary, data_uri, write_page
from extractlab.analysis.switching import QUERIES_PER_FEATURE
from extractlab.analysis.verdict import Evidence, judge
from extractlab.analysis.wording import NOT_TESTED, describe_origins
from extractlab.defenses.composition import DEFAULT_FLOOR
from extractlab.defenses.methods.ads import Ads
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.evaluation.copy_record import CopyRecord


def write(findings: Findings, path: Path) -> Summary:
    evidence, verdict = Evidence(findings), judge(findings)
    comparison, copy = evidence.comparison, evidence.copy
    budgeted = comparison.settings_of(AdsC)
    if findings.price_list:
        summary = summarise(findings, findings.price_list, verdict.warnings, verdict.in_brief)
    else:
        summary = Summary(verdict.headline, (NO_PRICE_LIST, *verdict.warnings), verdict.in_brief)
    write_page(
        "audit.html",
        path,
        findings,
        summary,
        **page_values(findings),
        evidence=evidence,
        verdict=verdict,
        comparison=comparison,
        strongest=budgeted[-1],
        plain_ads=comparison.settings_of(Ads),
        tradeoff_figure=data_uri(tradeoff_figure(comparison)),
        ranking_figure=findings.thorough and data_uri(ranking_figure(comparison)),
        flip_figure=data_uri(flip_figure(findings.flip_thresholds, [each.strength for each in budgeted])),
        stage_figure=copy and data_uri(stage_figure(copy.stages)),
        switching_figure=findings.switching and data_uri(switching_figure(findings.switching)),
        queries_per_feature=QUERIES_PER_FEATURE,
        origins=_origins(copy) if copy else (),
        not_modelled=NOT_TESTED,
        max_accuracy_cost=MAX_ACCURACY_COST,
        flippable=fmean(map(math.isfinite, findings.flip_thresholds)),
        floor=DEFAULT_FLOOR,
    )
    return summary


def _origins(copy: CopyRecord) -> list[str]:
    if any(layer.geometric or layer.persistent for layer in copy.layers):
        return describe_origins(copy)
    return [
        "It recovered none of the model's weights. Its copy is only a network that was trained on labels."
    ]
