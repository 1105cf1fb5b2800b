"""What commit b8b2644 stored opens whole. make_b8b2644.py says how it was made.

test_serving.py serves its bundles with its keys and its ledger.
"""

import json
import shutil
from pathlib import Path

import pytest

ARCHIVE = Path(__file__).with_name("b8b2644.tar.xz")


@pytest.fixture
def then(working_folder, workdir, monkeypatch):
    """What that commit answered. The test runs in the folder in which it ran."""
    shutil.unpack_archive(ARCHIVE, workdir / "b8b2644", filter="data")
    monkeypatch.chdir(workdir / "b8b2644")
    return json.loads(Path("recorded.json").read_bytes())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_audits_report_is_drawn_again_with_its_prices(then, cli):
    before = {
        name: Path("audit", name).read_bytes() for name in ("results.csv", "curves.csv", "summary.json")
    }
    Path("audit/report.html").unlink()
    for name in before:
        Path("audit", name).unlink()

    cli("report audit")

    assert "lightgbm.txt" in Path("audit/report.html").read_text()
    for name in ("results.csv", "curves.csv"):
        assert Path("audit", name).read_bytes() == before[name]
    now, was = (
        json.loads(each)["prices"]
        for each in (Path("audit/summary.json").read_bytes(), before["summary.json"])
    )
    assert [each["queries"] for each in now] == [each["queries"] for each in was]


@pytest.mark.parametrize("name", ["lightgbm", "xgboost"])
def test_defend_keeps_a_bundle_of_trees(name, then, cli):
    before = contents(f"bundles/{name}")

    cli(then["commands"][name])

    assert contents(f"bundles/{name}") == before


def test_the_keys_keep_their_budgets_and_states(then, cli):
    _, *rows = (line.split() for line in cli("keys list").splitlines())

    assert [(name, spent, budget, state.strip(",")) for name, spent, budget, _, _, state, *_ in rows] == [
        ("alice", "90", "100/life", "active"),
        ("mallory", "0", "9,000/month", "suspended"),
        ("gone", "0", "5/life", "revoked"),
        ("ops", "0", "0/life", "active"),
    ]
