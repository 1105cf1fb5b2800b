import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extractlab.analysis.distillation.grid import grids
from extractlab.analysis.distillation.ranking import rank_settings
from extractlab.analysis.distillation.tables import harm, ranking
from extractlab.analysis.findings import DataSummary, Findings, Page
from extractlab.analysis.pages.distillation import write
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.registry import make_defense

NONE, STRICT, ADS = UNDEFENDED, make_defense("ads-c", 3), make_defense("ads", 1)


def judge(rows):
    return rank_settings(grids(rows)[0], 1000)


def named(line):
    return "labels" if line.option.labels_only else line.option.defense.name


def written(path, title, notes, rows, evaluation_rows, **more):
    data = DataSummary(evaluation=evaluation_rows)
    fields = {
        "title": title,
        "notes": tuple(notes),
        "results": tuple(rows),
        "data": data,
    }
    summary = write(Findings(page=Page.DISTILLATION, **fields, **more), path)
    return summary.headline, summary.warnings


@pytest.fixture
def baseline(trials):
    return trials(NONE, [0.80, 0.81]) + trials(NONE, [0.80, 0.81], attack="hard")


def test_a_soft_label_drop_alone_is_not_protection(trials):
    found = judge(trials(NONE, [0.80, 0.81]) + trials(STRICT, [0.3, 0.3]))
    assert found.headline.startswith("No hard-label attacker was run") and "30" not in found.headline
    assert {(line.rank, line.helps) for line in found.lines} == {(None, None)}
    assert "no evidence of protection" in found.warnings[0]


def test_the_hard_student_undoes_the_soft_label_drop(trials, baseline):
    found = judge(baseline + trials(STRICT, [0.3, 0.3], kl=0.8))
    assert found.headline.startswith("Nothing tested here helps")
    assert [(named(line), line.rank) for line in found.lines] == [
        ("none", 1),
        ("ads-c", 1),
        ("labels", 1),
    ]
    assert harm(found).texts[1][2:] == ["0.80", "2.0%", "80.0%"]


def test_labels_only_is_a_candidate_and_the_least_harmful_tie_is_named(trials):
    rows = trials(NONE, [0.80, 0.81]) + trials(NONE, [0.70, 0.71], attack="hard")
    assert judge(rows).headline.startswith("Labels only lowers the best student from 80.5% to 70.5%")
    assert judge(rows + trials(STRICT, [0.3, 0.3], kl=0.8)).headline.startswith("ADS-C at strength 3 lowers")


def test_labels_only_is_judged_by_every_attacker_that_met_top_1(trials):
    rows = trials(NONE, [0.80, 0.81]) + trials(NONE, [0.70, 0.71], attack="hard")
    assert "did not meet smoothing" in judge(rows + trials(NONE, [0.8, 0.8], attack="smoothing")).warnings[0]
    found = judge(rows + trials(make_defense("top-k", 1), [0.80, 0.81], attack="smoothing"))
    assert found.headline.startswith("Nothing tested here helps")
    assert [(named(line), line.option.best.attack) for line in found.lines] == [
        ("none", "soft"),
        ("labels", "smoothing"),
    ]


def test_what_the_trials_leave_open_is_not_counted_for_a_defense(trials, baseline):
    def helps(rows):
        return next(line.helps for line in judge(rows).lines if named(line) == "ads")

    soft, hard = (trials(ADS, [0.5, 0.5], 0.01, attack=attack) for attack in ("soft", "hard"))
    assert helps(baseline + soft + hard) is True
    assert helps(baseline + soft) is None
    assert helps(baseline + hard) is None
    assert helps(baseline + soft[:1] + hard[:1]) is None
    assert helps(baseline + soft + hard + trials(NONE, [0.9, 0.9], attack="sharpen")) is None
    assert helps(soft + hard) is None
    assert "that can be judged" in judge(baseline + soft).headline


def test_an_attack_counts_with_its_best_settings(trials):
    def rows(steps, accuracies):
        return trials(NONE, accuracies, settings=NONE.settings | {"attack_steps": steps})

    (grid,) = grids(rows(1, [0.5, 0.9]) + rows(2, [0.8, 0.7]) + rows(3, [0.6, 0.6]))
    assert grid.cell(NONE, "soft").values("student_accuracy") == [0.8, 0.7]


@given(st.data())
def test_any_part_of_a_grid_is_ranked(paper_rows, data):
    (grid,) = grids(data.draw(st.lists(st.sampled_from(paper_rows), min_size=1, max_size=40)))
    found = rank_settings(grid, 1000)
    assert len(ranking(grid, found).texts) == len(harm(found).texts) >= len(grid.settings)


def test_the_page_stands_alone_and_keeps_users_text_as_text(paper_rows, tmp_path):
    path = tmp_path / "report.html"
    headline, _ = written(path, "<i>$x^$", ["<script>"], paper_rows[:8], 200)
    page = path.read_text()
    assert headline in page and "&lt;i&gt;$x^$" in page and "<script>" not in page
    assert "analysis/paper_main.py" in page and not re.search("https?://", page)


def test_each_budget_is_reported_apart(trials, tmp_path):
    rows = trials(STRICT, [0.4], max_queries=10) + trials(STRICT, [0.6], max_queries=2000)
    headline, warnings = written(tmp_path / "report.html", "t", [], rows, 200)
    assert "60.0%" in headline and "2,000 queries" in headline
    assert any("one seed" in warning for warning in warnings)
    page = (tmp_path / "report.html").read_text()
    assert "(at most 10 queries)" in page and "<td>40.0%</td>" in page and "No trial was undefended" in page


def test_no_setting_is_credited_while_a_trial_has_failed(trials, tmp_path):
    rows = trials(NONE, [0.80, 0.81]) + trials(NONE, [0.70, 0.71], attack="hard") + trials(STRICT, [0.3, 0.3])
    assert any(line.helps for line in judge(rows).lines)
    assert not any(line.helps for line in rank_settings(grids(rows)[0], 1000, complete=False).lines)
    headline, _ = written(tmp_path / "report.html", "t", [], rows, 1000, failures={"sharpen": "No memory"})
    assert headline.startswith("No setting is judged")
