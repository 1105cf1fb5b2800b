import json
from dataclasses import replace

import pytest
import torch
from torch import nn

from extractlab.analysis.wording import describe_alignment, describe_copy
from extractlab.attacks.cryptanalysis.attack import Cryptanalysis
from extractlab.attacks.interface import Knowledge, Workspace
from extractlab.defenses.pipeline import Pipeline
from extractlab.evaluation.copy_record import saved_copy
from extractlab.evaluation.experiment import Experiment
from extractlab.evaluation.result import EXTRACTION_COLUMNS
from extractlab.evaluation.runs import Run, Trial
from extractlab.evaluation.store import Store
from extractlab.models.architectures.synthetic import balanced
from extractlab.models.victim import Victim
from extractlab.targets.interface import HeldOut
from extractlab.targets.local import LocalTarget

SMALL = Victim(balanced((8, 6, 3), 0), "small")


def copied(folder, budget, progress=print, victim=SMALL, **settings):
    target = LocalTarget(victim, Pipeline(victim.logits), HeldOut(torch.zeros(0, 8)), None, seed=0)
    store = Store(Experiment(target, Knowledge(8, 3)), folder, EXTRACTION_COLUMNS)
    run = Run.of_trial(Cryptanalysis(**settings), Trial("copy", 0, budget), folder)
    scored = store.finished_copy(run) or store.extract(run, Workspace(progress=progress))
    assert scored.record == saved_copy(folder).record
    return saved_copy(folder)


def interrupt_the_check(message):
    if message.startswith("Checking the copy"):
        raise KeyboardInterrupt


def test_a_curved_victim_is_recorded_as_not_tested(tmp_path):
    first, _, last = balanced((8, 6, 3), 0)
    victim = Victim(nn.Sequential(first, nn.Tanh(), last), "tanh")
    # The first budget is too small to find that out, and may train the better student.
    for budget in (38_000, 95_000):
        copy = copied(tmp_path, budget, victim=victim, tail_steps=300)
    assert json.loads(copy.record_path.read_text())["modelled"] is False
    assert "not tested by cryptanalytic extraction" in describe_copy(copy.record)
    assert describe_alignment(copy.record) == []


def test_a_finished_copy_survives_a_kill_and_a_budget_that_buys_no_better_one(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        copied(tmp_path, 10_000, interrupt_the_check)
    first = copied(tmp_path, 10_000)
    assert (first.record.status, first.record.lost) == ("approximate", 0)
    assert first.record.random_inputs.rate > 0.95
    second = copied(tmp_path, 11_000)
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    assert second.record.status == "approximate"
    assert first.record.queries <= second.record.queries <= 11_000
    assert second.record.needed > 9000  # the labels that trained it were not lost


def test_a_larger_budget_replaces_a_student_and_names_the_queries_that_it_threw_away(tmp_path):
    student, copy = copied(tmp_path, 3000).record, copied(tmp_path, 1_000_000).record
    assert (copy.status, copy.lost) == ("exact", student.queries)
    assert 2990 <= copy.lost <= 3000  # a check saves two queries for each boundary point that it cannot place
    assert f"with {copy.queries - copy.lost:,} queries (not counting {copy.lost:,} lost" in describe_copy(
        copy
    )


def test_a_copy_that_an_interruption_starved_says_so(tmp_path):
    (tmp_path / "rounds").mkdir()
    (tmp_path / "rounds/queries.txt").write_text("1 9000\n")
    record = copied(tmp_path, 10_000).record
    assert record.status == "failed"
    assert "restarts took 9,000 of the budget" in record.reason


def test_a_little_more_budget_does_not_take_exactness_away(tmp_path):
    first = copied(tmp_path, 200_000).record
    assert first.status == "exact"
    assert copied(tmp_path, 210_000).record == replace(first, max_queries=210_000)
