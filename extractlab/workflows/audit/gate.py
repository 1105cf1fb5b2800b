"""Publishes an audit, and holds its prices against the required ones."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from extractlab.analysis.findings import Findings
from extractlab.analysis.price_list import PriceList
from extractlab.analysis.price_wording import COPIES
from extractlab.analysis.report import Report, publish
from extractlab.evaluation.curves import has_guard, unguarded
from extractlab.evaluation.goals import Goal
from extractlab.tracking.entries import summary_entry
from extractlab.tracking.runs import Entry, TrackedRun


def publish_audit(findings: Findings, required: Mapping[Goal, int], folder: Path, run: TrackedRun) -> Report:
    """Write and track the report, and hold the recommended serving's prices against the `required` ones."""
    report = publish(findings, folder)
    assert findings.price_list is not None and report.summary is not None
    run.log(summary_entry(report.summary) | Entry(artifacts=report.files))
    unmet, unshown = _shortfalls(findings.price_list, required)
    return replace(report, unmet=unmet, warnings=(*report.warnings, *unshown))


def _shortfalls(prices: PriceList, required: Mapping[Goal, int]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A sentence on each price that is under what is required, and one on each not known to be over."""
    serving, unmet, unshown = prices.recommendation.serving, [], []
    for goal, least in required.items():
        price, start = prices.prices[serving, goal], f"--require {goal}={least}"
        if price.queries is not None and price.queries < least:
            unmet.append(
                f"{start} is not met: with {serving}, {COPIES[goal]} costs {price.queries:,} queries."
            )
        elif (
            has_guard(serving) and (plain := prices.price(unguarded(serving), goal).queries) and plain < least
        ):
            unshown.append(
                f"{start} passes only with the guard, against a thief with one key. Without it, "
                f"{COPIES[goal]} costs {plain:,} queries."
            )
        elif price.earliest is not None and price.earliest < least:
            unshown.append(
                f"{start} passes by the median, but one run needed only {price.earliest:,} queries."
            )
        elif price.doubt:
            unshown.append(f"{start} passes, but the test rows cannot tell that price.")
        elif price.queries is None and price.tested < least:
            unshown.append(f"{start} passes, but attacks were tried only up to {price.tested:,} queries.")
    return tuple(unmet), tuple(unshown)
