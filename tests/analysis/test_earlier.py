"""What earlier audits left: their prices as a --baseline, and their findings in older formats."""

import json
import shutil
from pathlib import Path

import pytest

from extractlab.analysis.caveats import NO_PRICE_LIST
from extractlab.analysis.earlier import read_earlier
from extractlab.analysis.findings import Page, read_findings, write_findings
from extractlab.analysis.report import republish
from extractlab.errors import InputError
from extractlab.evaluation.goals import Goal
from extractlab.evaluation.task import Metric, TaskOptions
from extractlab.workflows.audit.options import PriceOptions

RELEASE = Path(__file__).parents[1] / "release"
FORMAT_1 = sorted(path.parent for path in RELEASE.glob("fixtures/runs/*/findings.json"))


@pytest.fixture
def audit(tmp_path):
    """A finished audit with findings of format 2."""
    shutil.unpack_archive(RELEASE / "b8b2644.tar.xz", tmp_path, filter="data")
    return tmp_path / "audit"


def edit_summary(folder, **fields):
    path = folder / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_baseline_is_read_from_its_folder_or_its_summary(audit):
    earlier = read_earlier(audit)
    assert earlier == read_earlier(audit / "summary.json")
    assert earlier.prices["probabilities"] == {Goal.USEFUL: 10, Goal.FAITHFUL: 160, Goal.CLONE: None}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"failed": True}, "that audit failed"), ({"prices": [{}]}, "damaged"), ({"metric": "f1"}, "damaged")],
)
def test_a_baseline_without_prices_is_refused(audit, fields, cause):
    edit_summary(audit, **fields)
    with pytest.raises(InputError, match=cause):
        read_earlier(audit)


def test_a_folder_without_a_summary_is_no_baseline(tmp_path):
    with pytest.raises(InputError, match="finished audit's folder"):
        read_earlier(tmp_path)


def test_a_baseline_gives_its_metric_and_threshold_and_refuses_others(audit):
    edit_summary(audit, metric="roc-auc", threshold=0.3)
    options, then = PriceOptions.parse(None, None, None, None, audit), TaskOptions(Metric.ROC_AUC, 0.3)
    assert options.task(TaskOptions()) == options.task(then) == then
    with pytest.raises(InputError, match="had --metric roc-auc"):
        options.task(TaskOptions(Metric.ACCURACY))
    with pytest.raises(InputError, match=r"had --threshold 0\.3"):
        options.task(TaskOptions(threshold=0.5))


def test_format_2_keeps_its_prices_and_loses_a_limit_that_no_attack_showed(audit):
    then, prices = read_earlier(audit).prices, read_findings(audit).price_list
    assert set(then) == set(prices.servings) == {"probabilities", "ads-c", "labels"}
    assert {each: {goal: prices.price(each, goal).queries for goal in Goal} for each in then} == then
    assert (prices.recommendation.limit, prices.bundle) == (None, "bundle")
    assert prices.settings == {"ads-c": "ADS-C at strength 4.4"}


def test_migrated_findings_are_stored_and_read_again_unchanged(audit, tmp_path):
    assert FORMAT_1
    for folder in (audit, *FORMAT_1):
        write_findings(found := read_findings(folder), tmp_path)
        assert repr(read_findings(tmp_path)) == repr(found)  # NaN is not equal to itself


def test_an_audit_of_format_1_says_that_it_has_no_prices_and_advises_nothing(tmp_path):
    folder = next(each for each in FORMAT_1 if read_findings(each).page is Page.ENDPOINT)
    shutil.copy(folder / "findings.json", tmp_path)
    report = republish(tmp_path)
    assert (report.headline, report.in_brief, report.summary) == (NO_PRICE_LIST, (), None)
