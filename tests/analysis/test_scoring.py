import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from extractlab.analysis.copy_record import read_copy_record, score_extraction, write_copy_record
from extractlab.analysis.scoring import Agreement, agreement, random_agreement, served_quality
from extractlab.analysis.wording import percent
from extractlab.cryptanalysis.result import Extraction, StageCost
from extractlab.defenses.defense import Defense, Served
from extractlab.models.victim import Victim


def test_agreement_stands_beside_the_victims_commonest_label():
    assert agreement(torch.tensor([0, 0, 1, 1]), torch.tensor([2, 2, 2, 1])) == Agreement(0.25, 0.75, 4)


def test_served_quality_worked_by_hand():
    clean = torch.tensor([[0.5, 0.5], [0.95, 0.05]], dtype=torch.float64)
    served = torch.tensor([[0.75, 0.25], [0.95, 0.05]], dtype=torch.float64)
    quality = served_quality(Served(served, served.log()), clean.log(), torch.tensor([1, 0]))
    assert (quality.accuracy, quality.low_confidence_share) == (0.5, 0.5)
    assert quality.kl == pytest.approx(math.log(4 / 3) / 4)
    assert quality.calibration_error == pytest.approx((0.75 + 0.05) / 2)


def test_served_kl_is_finite_where_a_served_probability_underflows():
    logits = torch.zeros(1, 2, dtype=torch.float64)
    served = Defense("ads-c", 1e4)(logits, torch.tensor([[0.0, -1]]))
    assert served.probabilities[0, 1] == 0
    assert served_quality(served, logits, torch.tensor([0])).kl == pytest.approx(5000 - math.log(2))


def test_random_inputs_also_vary_a_feature_that_is_constant_in_the_data(user_files):
    examples = torch.from_numpy(user_files.x).index_fill(1, torch.tensor(0), 0.1)
    wrong = copy.deepcopy(user_files.network)
    wrong[0].weight[:, 0] *= -1
    wrong[0].bias -= 0.2 * wrong[0].weight[:, 0]
    assert torch.allclose(wrong(examples), user_files.network(examples))
    assert random_agreement(wrong, Victim(user_files.network, "victim"), examples, seed=0).rate < 0.99


@pytest.mark.parametrize(("error", "status"), [(0, "exact"), (0.01, "approximate")])
def test_a_copy_that_gets_one_label_wrong_is_not_exact(user_files, tmp_path, error, status):
    model = copy.deepcopy(user_files.network)
    model[-1].bias[0] += error
    claim = Extraction(model, 9, "exact", "", 1.0, (StageCost("all", 9, 0.5),), (6,), 0.0)
    x, victim = torch.from_numpy(user_files.x), Victim(user_files.network, "victim")
    record = score_extraction(claim, victim, examples=x[:300], held_out=x[300:], seed=0, max_queries=None)
    assert (record.status, record.random_inputs.rows) == (status, 100_000)
    write_copy_record(record, tmp_path / "result.json")
    assert read_copy_record(tmp_path / "result.json") == record


@given(st.integers(1, 999_999))
def test_a_percentage_is_never_rounded_to_all_or_nothing(count):
    shown = float(percent(count / 1_000_000).rstrip("%"))
    assert 0 < shown < 100
    assert shown == pytest.approx(count / 10_000, abs=0.0501)
