import re
from dataclasses import replace

import pytest
from extractlab.analysis.verdict import Evidence, judge

from extractlab.analysis.findings import DataSummary, Findings, ModelSummary, Page
from extractlab.analysis.pages.audit import write
from extractlab.attacks.recovery import StageCost
from extractlab.defenses.methods.ads import Ads
from extractlab.evaluation.copy_record import CopyRecord
from extractlab.evaluation.metrics import Agreement
from extractlab.evaluation.result import Result

ROW = Result(
    attack="soft",
    defense="none",
    strength=0.0,
    seed=0,
    queries=1500,
    seconds=1.0,
    victim_accuracy=0.95,
    served_accuracy=0.95,
    student_accuracy=0,
    agreement=0,
    majority_share=0.1,
    random_agreement=0.5,
    random_majority_share=0.2,
    served_kl=0.0,
    calibration_error=0.01,
    low_confidence_share=0.05,
    labels_changed=0,
)


def setting(defense, strength, *, soft, hard, served=0.95, spread=0.0):
    """Three seeds of each attacker, `spread` apart from the lowest to the highest."""
    common = replace(ROW, defense=defense, strength=strength, served_accuracy=served, served_kl=strength)
    return [
        replace(common, attack=attack, seed=seed, student_accuracy=score, agreement=score)
        for attack, mean in (("soft", soft), ("hard", hard))
        for seed, score in enumerate((mean - spread / 2, mean, mean + spread / 2))
    ]


def findings(rows, status="exact", rate=1.0, name="model.pt"):
    on_random, on_rows = Agreement(rate, 0.2, 100_000), Agreement(rate, 0.1, 500)
    stages = (StageCost("duals", 2_000_000, 9.0),)
    copy = CopyRecord(
        status, "the budget ran out", 2_000_000, 2_000_000, rate, on_random, on_rows, (), 0, "", stages
    )
    extraction = replace(
        ROW,
        attack="cryptanalytic",
        queries=2_000_000,
        agreement=rate,
        status=status,
    )
    splits = DataSummary(name, 500, 1500, 1350, 150, from_test=False)
    return Findings(
        page=Page.AUDIT,
        results=(*rows, extraction),
        model=ModelSummary(name, ""),
        data=splits,
        copies={"cryptanalytic": copy},
        flip_thresholds=(1.0,) * 500,
        diagnosis={"diagnosis": None, "calibration": {"epsilon": 1e-5, "relative_error": 1e-9}},
    )


def with_copy(audit, **changes):
    return replace(audit, copies={"cryptanalytic": replace(audit.copies["cryptanalytic"], **changes)})


UNDEFENDED = setting("none", 0, soft=0.94, hard=0.94)
USUAL = [
    *UNDEFENDED,
    *setting("ads", 9, soft=0.1, hard=0.1, served=0.3),
    *setting("ads-c", 9, soft=0.6, hard=0.94),
]


def test_a_drop_of_the_soft_student_alone_is_not_called_protection():
    verdict = judge(findings(USUAL))
    assert "from 94.0% to 60.0%" in verdict.in_brief[1]
    assert "still reaches 94.0%" in verdict.in_brief[1]
    assert verdict.next_steps[1].startswith("Nothing tested here helps")


def test_ruining_the_model_is_never_recommended():
    comparison = Evidence(findings(USUAL)).comparison
    assert comparison.gain(comparison.settings_of(Ads)[0]) > 0.1
    assert comparison.recommended() is None


def test_among_ties_the_least_harmful_setting_is_recommended():
    rows = [
        *setting("none", 0, soft=0.94, hard=0.8),
        *setting("ads-c", 1, soft=0.9, hard=0.8),
        *setting("ads-c", 3, soft=0.81, hard=0.8, spread=0.02),
        *setting("ads-c", 9, soft=0.6, hard=0.8),
    ]
    assert (
        judge(findings(rows))
        .next_steps[1]
        .startswith("Once that budget rules out extraction, serve ADS-C at strength 3:")
    )


def test_labels_only_is_recommended_when_no_setting_matches_it():
    rows = [*setting("none", 0, soft=0.94, hard=0.8), *setting("ads-c", 1, soft=0.9, hard=0.8)]
    verdict = judge(findings(rows, "failed", 0.1))
    assert verdict.next_steps[1].startswith("Serve labels only")
    assert "still does better, with 90.0%" in verdict.does_not_stop[0]


def test_a_difference_within_the_spread_over_seeds_is_a_tie():
    rows = [
        *setting("none", 0, soft=0.94, hard=0.92, spread=0.03),
        *setting("ads-c", 9, soft=0.92, hard=0.92),
    ]
    verdict = judge(findings(rows))
    assert "nothing measurable" in verdict.stops[0]
    assert verdict.next_steps[1].startswith("Nothing tested here helps")


@pytest.mark.parametrize(
    ("status", "rate", "headline"),
    [
        (
            "approximate",
            0.99999,
            "2,000,000 label-only queries give a copy that agrees with this model on 99.999%",
        ),
        ("failed", 0.1, "1,500 queries give a copy that agrees with this model on 94.0%"),
    ],
)
def test_an_inexact_extraction_is_neither_exact_nor_safe(status, rate, headline):
    verdict = judge(findings(USUAL, status, rate))
    assert verdict.headline.startswith(headline)
    assert "most common label: 10.0%" in verdict.headline
    assert status in verdict.obtains[0]
    assert "the budget ran out" in verdict.obtains[0]
    assert "does not make the model safe" in verdict.does_not_stop[1]


def test_the_verdict_carries_the_warnings_of_the_check_and_doubts_weak_students():
    assert judge(findings(USUAL)).warnings == ()
    assert judge(replace(findings(USUAL), warnings=("Near chance.",))).warnings == ("Near chance.",)
    weak = [*setting("none", 0, soft=0.5, hard=0.5), *setting("ads-c", 9, soft=0.3, hard=0.5)]
    assert "far less accurate than the model" in judge(findings(weak)).warnings[0]


def test_a_model_that_extraction_was_not_run_on_is_not_called_safe(tmp_path):
    audit = replace(
        findings(USUAL), results=tuple(USUAL), copies={}, untested={"cryptanalytic": "it has convolutions"}
    )
    verdict = judge(audit)
    assert verdict.headline.endswith("not tested by cryptanalytic extraction.")
    assert "it has convolutions. That is no evidence" in verdict.in_brief[0]
    write(audit, tmp_path / "report.html")
    assert "<b>Not tested</b>" in (tmp_path / "report.html").read_text()


def test_the_report_needs_no_other_file_and_keeps_names_as_text(tmp_path):
    audit = findings(USUAL, name="<script>alert(1)</script>")
    write(audit, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert re.findall(r'(?:src|href)="(\w+):', page) == ["data"] * 4
    assert page.index(judge(audit).headline) < page.index("<img")


@pytest.mark.parametrize(("status", "rate"), [("approximate", 0.99), ("failed", 0.1)])
def test_a_victim_that_the_attack_cannot_model_is_not_tested_by_it(tmp_path, status, rate):
    audit = findings(USUAL, status, rate)
    audit = with_copy(audit, modelled=False)
    verdict = judge(audit)
    for text in (verdict.headline, verdict.in_brief[0], verdict.does_not_stop[1]):
        assert "not tested by cryptanalytic extraction" in text
    assert "only a student trained on labels" in verdict.in_brief[0]
    assert "that extraction used" not in verdict.next_steps[0]
    write(audit, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<b>not tested by cryptanalytic extraction</b>" in page
    assert status not in page


def test_defenses_are_ranked_by_their_best_attacker_and_ties_by_their_harm():
    def knowing(rows, score):
        return [*rows, replace(rows[0], attack="denoiser", student_accuracy=score)]

    audit = findings(
        [
            *knowing(setting("none", 0, soft=0.94, hard=0.85), 0.94),
            *knowing(setting("ads-c", 9, soft=0.3, hard=0.85), 0.9),
            *knowing(setting("top-k", 3, soft=0.85, hard=0.85), 0.8),
            *knowing(setting("mad", 1, soft=0.7, hard=0.851), 0.8),
        ]
    )
    ranked = [
        (rank, "labels" if each.labels_only else each.defense.name)
        for rank, each in Evidence(audit).comparison.ranked()
    ]
    assert ranked == [(1, "mad"), (1, "top-k"), (1, "labels"), (4, "ads-c"), (5, "none")]
    verdict = judge(replace(audit, thorough=True))
    assert verdict.ranking[4].split() == ["4", "90.0%", "denoiser", "95.0%", "ADS-C", "at", "strength", "9"]
    assert "The denoiser attacker, who knows the defense, does better, with 90.0%" in verdict.in_brief[1]


@pytest.mark.parametrize(
    ("copied", "on_random", "effect"),
    [(0.95, 1.0, "does not help"), (0.94, 0.97, "blurs the copy"), (0.9, 0.9, "hinders this attack")],
)
def test_moving_the_boundary_helps_only_if_the_copy_loses_more_than_clients(copied, on_random, effect):
    audit = findings(USUAL)
    plain = replace(Evidence(audit).extraction, student_accuracy=0.95, random_agreement=1.0)
    moved = replace(
        plain,
        variant="input_step=0.5",
        settings={"input_step": 0.5},
        served_accuracy=0.94,
        student_accuracy=copied,
        random_agreement=on_random,
    )
    (text,) = judge(replace(audit, results=(*USUAL, moved, plain))).shifts
    assert "costs honest clients 1.0 points" in text
    assert effect in text


def test_lost_queries_do_not_make_the_model_look_costlier_to_copy():
    found = findings(USUAL)
    stages = (StageCost("duals", 1_400_000, 9.0), StageCost("interrupted", 600_000, 0.0))
    verdict = judge(with_copy(found, stages=stages))
    assert "with 1,400,000 queries" in verdict.headline
    assert "far below the 1,400,000" in verdict.next_steps[0]
    assert "not counting 600,000 lost" in verdict.obtains[0]


def test_a_cost_of_exactly_two_points_is_affordable():
    rows = [*UNDEFENDED, *setting("ads", 1, soft=0.5, hard=0.5, served=480 / 500)]
    comparison = Evidence(findings([replace(row, victim_accuracy=490 / 500) for row in rows])).comparison
    assert comparison.helps(comparison.settings_of(Ads)[0])
