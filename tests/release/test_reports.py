"""`extractlab report` opens each kind of folder that the release finished, and loses none of its results."""

from pathlib import Path

import pytest
from bs4 import BeautifulSoup

RUNS = (
    *("audit", "audit-thorough", "audit-pictures", "audit-function", "audit-incomplete"),
    *("audit-url", "audit-url-labels"),
    *("sweep", "sweep-some-fail", "sweep-all-fail", "sweep-extraction"),
)


@pytest.mark.parametrize("name", RUNS)
def test_a_report_is_drawn_again_with_the_same_table(name, stored_run, released, cli, results):
    _, folder = stored_run(name)
    for path in (folder / "report.html", folder / "results.csv", *Path().glob("*.safetensors")):
        path.unlink(missing_ok=True)  # a report needs no model

    cli(f"report {folder}")

    page = BeautifulSoup((folder / "report.html").read_text(encoding="utf-8"), "html.parser")
    assert page.find("meta", attrs={"name": "extractlab-format-version"})
    if (released / folder / "results.csv").exists():
        now, then = results(folder)
        assert now == then


def test_a_moved_folder_is_reported_and_its_edited_table_stays(stored_run, cli):
    folder = stored_run("audit-url-labels")[1].rename("moved")
    (folder / "results.csv").write_text("my own columns\n")

    cli("report moved")

    assert (folder / "report.html").exists()
    assert (folder / "results.csv").read_text() == "my own columns\n"
