"""The scripts in analysis/, on a real MLflow store."""

import copy
import json
import re
import runpy
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extractlab.analysis.replicates import SOFT
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.evaluation.result import DEFENSE_COLUMNS
from extractlab.storage import write_record
from extractlab.tracking.entries import result_entry
from extractlab.tracking.runs import Entry, tracked_run
from paper import relaxation_charts, student_charts, tables
from paper.grid import Unanswerable, paper_grids
from paper.script import studies
from paper.tracked import read_sweeps

ROOT = Path(__file__).parents[2]
ODD_NAME = r"$\nonsense{$ <b>|"
OF_TRIALS = (
    *(student_charts.main_result, student_charts.decomposition_bars, student_charts.temperatures),
    *(student_charts.fidelity, student_charts.floors),
    *(tables.operating_points, tables.matched_kl, tables.exchange_rates, tables.predicted_costs),
    *(relaxation_charts.enforcement, relaxation_charts.channels, relaxation_charts.sacrifices),
)


@pytest.fixture(scope="module")
def store(tmp_path_factory, new_store, paper_rows, diagnosis_record, trials):
    folder = tmp_path_factory.mktemp("paper")
    anchor = trials(UNDEFENDED, [0.5])

    def record(name, rows, diagnosis=diagnosis_record, folder_id=None, **setup):
        write_record(folder / "diagnosis.json", 1, diagnosis)
        params = {"kind": "distillation", "name": name, "data": "cifar10", "smoke": False, "student": "a"}
        with tracked_run("sweep", name, folder_id or uuid.uuid4().hex) as run:
            run.log(Entry(params=params | setup, artifacts=[folder / "diagnosis.json"]))
            for place, row in enumerate(rows):
                run.log_trial(f"{place:02}", result_entry(row, DEFENSE_COLUMNS))

    retrained = copy.deepcopy(diagnosis_record)
    retrained["diagnosis"]["confidence"]["margin"] *= 1.01
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_TRACKING_URI", new_store(folder / "mlflow.db"))
        record("main", anchor, folder_id="main")  # superseded by the next line
        record("main", paper_rows[:12], folder_id="main")
        record(ODD_NAME, paper_rows[:2] + paper_rows[12:])
        record("main", [replace(anchor[0], max_queries=50)], smoke=True)
        record("student", anchor, student="b")
        record("retrained", anchor, retrained)
    return folder


@pytest.fixture
def script(store, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}/mlflow.db")
    monkeypatch.chdir(ROOT)

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, "--out", str(tmp_path), *arguments])
        runpy.run_path(str(ROOT / "analysis" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_rows_come_back_as_written_and_only_sweeps_of_one_setup_are_joined(script, paper_rows):
    sweeps = read_sweeps()
    assert sweeps[0].results == tuple(paper_rows[:12])
    found = studies(sweeps)
    assert [[each.name for each in study.sweeps] for study in found] == [
        ["main", ODD_NAME],
        ["student"],
        ["retrained"],
    ]
    assert [row.student_accuracy for row in found[0].grid.cell(UNDEFENDED, SOFT).results] == pytest.approx(
        [0.79, 0.81]
    )
    assert len({study.folder for study in found}) == 3


def test_every_table_and_figure_is_drawn_with_its_numbers(script, tmp_path):
    for path in sorted((ROOT / "analysis").glob("paper_*.py")):
        assert "skipped" not in script(path.name, "--sweep", "main", "--sweep", ODD_NAME)
    (folder,) = tmp_path.iterdir()
    figures = {f"figure{number:02}" for number in (*range(2, 8), *range(9, 17))}
    assert {path.stem for path in folder.glob("*.png")} == figures
    assert all(path.with_suffix(".json").is_file() for path in folder.iterdir())
    numbers = json.loads((folder / "figure09.json").read_text())
    ads = numbers["panels"][0]["series"][0]
    assert (numbers["format_version"], numbers["source"]["seeds"], ads["label"]) == (1, [0, 1], "ADS")
    assert ads["x"] + ads["y"] + ads["std"] == pytest.approx(
        [0.9, 0.7, 0.3, 0.8, 0.7, 0.3, *[0.02 / 2**0.5] * 3]
    )
    table = (folder / "table2.md").read_text()
    assert "| ADS-C at strength 3 | 0.0 | 60.0 ± 1.4% | 20.0 ± 0.0 |" in table and r"\<b\>\|" in table

    printed = script("paper_softening.py", "--sweep", "main")
    assert "figure11: skipped" in printed and "tune/cifar10/softener.yaml" in printed
    assert not list(folder.glob("figure11.*"))


def test_smoke_runs_are_read_only_on_request_and_marked(script, tmp_path):
    script("paper_main.py", "--smoke")
    (folder,) = tmp_path.iterdir()
    assert folder.name.startswith("smoke-") and folder.name.endswith("-50-queries")
    assert "SMOKE TEST, NOT A RESULT" in (folder / "attackers.md").read_text()


def test_a_wrong_name_or_store_is_explained(script, tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        script("paper_main.py", "--sweep", "mian")
    assert f"named mian. It has: {ODD_NAME}, main, retrained, student." in capsys.readouterr().err
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/absent.db")
    with pytest.raises(SystemExit, match="2"):
        script("paper_main.py")
    assert "no MLflow store" in capsys.readouterr().err and not list(tmp_path.iterdir())


@given(st.data())
def test_any_part_of_a_grid_gives_numbers_or_a_reason(paper_rows, data):
    (grid,) = paper_grids(data.draw(st.lists(st.sampled_from(paper_rows), min_size=1, max_size=40)))
    for build in OF_TRIALS:
        with suppress(Unanswerable):
            assert not re.search(r"\b(nan|inf)\b", repr(build(grid)))
