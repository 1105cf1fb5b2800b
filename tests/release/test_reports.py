"""`extractlab report` gives the verdict, the page and the table of each folder that the release finished."""

import json
import re
import shutil
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

RUNS = {
    "audit": "audit",
    "audit-thorough": "audit",
    "audit-pictures": "audit",
    "audit-function": "audit",
    "audit-incomplete": "incomplete",
    "audit-url": "endpoint",
    "audit-url-labels": "endpoint",
    "sweep": "distillation",
    "sweep-pictures": "distillation",
    "sweep-smoke": "distillation",
    "sweep-some-fail": "distillation",
    "sweep-all-fail": "incomplete",
    "sweep-extraction": "extraction",
}

NO_PRICES = (
    "Warning: This report has no price list, and its query counts may be far above the cheapest attack's. "
    "Run the same audit again to add one.\n\n"
)

# "At no strength" meant never, which no reader understood. Nor did they a count of neurons for a tree.
REWORDED = re.compile(
    r"Plain ADS reaches 5% [^;]*?at no strength\. |However strong, .*? of the labels\. "
    r"|^Layer \d of the copy: 0 neurons from geometry, \d+ from training\.$"
)


def shown(path):
    """A page's sentences and cells in their order, with each picture's description in its place."""
    page = BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")
    assert page.find("meta", attrs={"name": "extractlab-format-version"})["content"] == "1"
    for picture in page.find_all("img"):
        picture.replace_with(picture["alt"])
    texts = (" ".join(text.split()) for text in page.body.stripped_strings)
    texts = (REWORDED.sub("", text) for text in texts)
    return [re.sub(r"^extractlab \d\S*", "extractlab", text) for text in texts if text]


@pytest.mark.parametrize(("name", "kind"), RUNS.items(), ids=RUNS)
def test_a_report_is_redrawn_with_the_same_verdict_and_numbers(name, kind, recorded, released, cli, results):
    run = recorded(f"runs/{name}")
    folder = Path(run["folder"])
    assert json.loads((folder / "findings.json").read_bytes())["kind"] == kind
    (folder / "report.html").unlink()
    (folder / "results.csv").unlink(missing_ok=True)
    for path in Path().glob("*.safetensors"):  # a report needs no model
        path.unlink()

    printed = cli(f"report {folder}")

    assert (NO_PRICES in printed) == (kind in ("audit", "endpoint"))
    assert printed.replace(NO_PRICES, "") == run["printed"]

    texts = iter(shown(folder / "report.html"))
    assert (
        next((text for text in shown(released / folder / "report.html") if text not in texts), None) is None
    )
    if (released / folder / "results.csv").exists():
        now, then = results(folder)
        assert now == then


def test_a_moved_folder_is_reported_and_its_edited_table_stays(recorded, cli):
    run = recorded("runs/audit-url-labels")
    shutil.move(run["folder"], "moved")
    Path("moved/results.csv").write_text("my own columns\n")

    assert cli("report moved").replace(NO_PRICES, "") == run["printed"].replace(run["folder"], "moved")
    assert Path("moved/results.csv").read_text() == "my own columns\n"
