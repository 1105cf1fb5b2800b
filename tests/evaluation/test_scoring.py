import copy
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from extractlab.analysis.wording import describe_copy, describe_origins, percent
from extractlab.attacks.interface import Knowledge
from extractlab.attacks.recovery import Extraction, LayerOrigin, StageCost
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.registry import make_defense
from extractlab.defenses.signals import Served, Signals
from extractlab.evaluation.copy_record import SavedCopy, record_copy, rescored, save_copy, saved_copy
from extractlab.evaluation.metrics import Agreement, agreement, random_agreement, served_quality
from extractlab.models.architectures.mlp import mlp
from extractlab.models.victim import Victim
from extractlab.targets.interface import HeldOut
from extractlab.targets.local import LocalTarget
from extractlab.targets.random_inputs import inside


def score_extraction(claim, victim, *, examples, held_out, seed, max_queries, bounds=None):
    rows = torch.zeros(0, victim.input_dim) if held_out is None else held_out[inside(held_out, bounds)]
    target = LocalTarget(victim, Pipeline(victim.logits), HeldOut(rows), examples, seed, bounds)
    knowledge = Knowledge(victim.input_dim, victim.classes, examples=examples, bounds=bounds, seed=seed)
    return record_copy(claim, target.reference(None, precise=True), knowledge, max_queries, {})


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
    served = make_defense("ads-c", 1e4)(Signals(logits, torch.tensor([[0.0, -1]])))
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
    save_copy(claim.model, record, tmp_path)
    assert saved_copy(tmp_path).record == record


def test_a_saved_copy_is_no_longer_exact_once_more_rows_show_a_wrong_label(user_files, tmp_path):
    x, victim = torch.from_numpy(user_files.x), Victim(user_files.network, "victim")
    claim = Extraction(user_files.network, 9, "exact", "", 1.0, (), (6,), 0.0)
    record = score_extraction(claim, victim, examples=x, held_out=None, seed=0, max_queries=9)
    reference = LocalTarget(victim, Pipeline(victim.logits), HeldOut(x), x, 0).reference(None, precise=True)
    saved, labels = SavedCopy(claim.model, record, tmp_path), reference.labels.clone()
    assert rescored(saved, reference).status == "exact"
    labels[-1] = (labels[-1] + 1) % 3
    later = rescored(saved, replace(reference, random=lambda: [(x, labels)]))
    assert (later.status, later.random_inputs.rate, later.random_inputs.rows) == (
        "approximate",
        399 / 400,
        400,
    )


@given(st.integers(1, 999_999))
def test_a_percentage_is_never_rounded_to_all_or_nothing(count):
    shown = float(percent(count / 1_000_000).rstrip("%"))
    assert 0 < shown < 100
    assert shown == pytest.approx(count / 10_000, abs=0.0501)


def test_with_bounds_a_copy_is_scored_inside_them_only(user_files, tmp_path):
    victim, x = Victim(user_files.network, "victim"), torch.from_numpy(user_files.x)

    def right_inside(rows):
        return user_files.network(rows.clamp(-1, 2))

    assert random_agreement(right_inside, victim, x, 0, 5000).rate < 1
    assert random_agreement(right_inside, victim, x, 0, 5000, (-1, 2)).rate == 1
    claim = Extraction(user_files.network, 9, "exact", "", 1.0, (), (6,), 0.0)
    record = score_extraction(claim, victim, examples=x, held_out=x, seed=0, max_queries=9, bounds=(20, 21))
    assert record.held_out is None
    assert "100,000 uniform inputs inside the box [20, 21]" in describe_copy(record)
    save_copy(claim.model, record, tmp_path)
    assert saved_copy(tmp_path).record == record


def test_a_layer_that_passes_all_its_inputs_through_has_no_rank():
    model = mlp((8, 5, 7, 6, 3), dtype=torch.float64).requires_grad_(False)
    model[0].weight[:2] = model[0].weight[2:4] + model[0].weight[3:5]  # it reads a subspace of 3
    layers = (LayerOrigin(2, 3, 0), LayerOrigin(2, 5, 0), LayerOrigin(3, 2, 1))
    claim = Extraction(model, 9, "approximate", "", 1.0, (), (5, 7, 6), 0.0, layers)
    record = score_extraction(claim, Victim(model, "v"), examples=None, held_out=None, seed=0, max_queries=9)
    assert record.span_ranks == (None, None, 2)
    first, _, last = describe_origins(record)
    assert "passes all its inputs through" in first
    assert last.endswith("3 neurons from geometry, 1 from training; a persistent span of rank 2.")


def test_a_served_zero_counts_as_a_tiny_probability_and_a_clean_zero_as_nothing():
    logits = torch.tensor([[0.75, 0.25, 0.0]], dtype=torch.float64).log()
    quality = served_quality(make_defense("top-k", 1)(Signals(logits)), logits, torch.tensor([0]))
    assert quality.kl == pytest.approx(0.75 * math.log(0.75) + 0.25 * math.log(0.25 / 1e-12))
