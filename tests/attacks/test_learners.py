"""The attackers of the price list are at least as good as the few lines that a thief would write."""

import json
from dataclasses import replace

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression

from extractlab.attacks.interface import Knowledge, Workspace
from extractlab.attacks.registry import ATTACKS
from extractlab.attacks.students import kernel, linear_boundary
from extractlab.attacks.students.student import Student
from extractlab.data.public.catalog import load_digits
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.joint_training import JointTrainer
from extractlab.models.training import Recipe
from extractlab.progress import Progress
from extractlab.rows.numbers import NUMBERS
from extractlab.rows.pictures import Image, Pictures
from extractlab.targets.oracle import Oracle
from extractlab.workflows.backbone import open_backbone

# A wary attack is a plain one with other settings.
LEARNERS = [
    name
    for name, kind in ATTACKS.items()
    if kind.suits(NUMBERS) and not (issubclass(kind, Student) or kind.wary_variant_of or kind.resumes)
]


def copy_of(name, answer, knowledge, budget):
    oracle = Oracle(lambda rows: answer(torch.from_numpy(rows)), budget)
    (snapshot,) = ATTACKS[name]().run(oracle, knowledge, [budget], Workspace())
    return snapshot.model


def rows(count, dim, seed=0):
    return torch.randn(count, dim, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_a_linear_model_is_cloned_from_one_answer_more_than_its_features():
    weights, x, fresh = rows(8, 3, 1), rows(100, 8), rows(2000, 8, 2)
    copy = copy_of("linear_odds", lambda x: (x @ weights).softmax(dim=1), Knowledge.of_rows(x, 3), 12)
    assert torch.allclose(copy(fresh).softmax(dim=1), (fresh @ weights).softmax(dim=1), atol=1e-3)


def test_trees_on_log_odds_follow_steps_more_closely_than_scikit_learns_defaults():
    def odds(x):
        return 2.0 * (x[:, 0] > 1) + 1.5 * (x[:, 1] < -0.5) + x[:, 2] - 5

    def answer(x):
        return torch.stack([1 - odds(x).sigmoid(), odds(x).sigmoid()], dim=1)

    x, fresh = rows(160, 10), rows(2000, 10, 1)
    ours = copy_of("trees_odds", answer, Knowledge.of_rows(x, 2), 160)(fresh).diff(dim=1)[:, 0]
    theirs = torch.from_numpy(HistGradientBoostingRegressor().fit(x, odds(x)).predict(fresh))
    assert (ours - odds(fresh)).abs().mean() < (theirs - odds(fresh)).abs().mean()


def test_the_active_learner_needs_half_the_labels_of_logistic_regression_on_random_rows():
    digits = load_digits()
    x, y, fresh, truth = digits.x[:1300], digits.y[:1300], digits.x[1300:], digits.y[1300:]
    copy = copy_of(
        "active", lambda asked: y[torch.cdist(asked, x).argmin(dim=1)], Knowledge.of_rows(x, 10), 100
    )
    theirs = LogisticRegression(max_iter=500).fit(x[:1200:6], y[:1200:6]).score(fresh, truth)
    assert (copy(fresh).argmax(dim=1) == truth).double().mean() > theirs


def test_asking_on_its_own_boundary_halves_the_errors_of_random_inputs(user_files):
    network, fresh = user_files.network, rows(20_000, 8, 1)
    errors = {
        name: (
            copy_of(name, network, Knowledge(8, 3), 1500)(fresh).argmax(dim=1) != network(fresh).argmax(dim=1)
        ).sum()
        for name in ("boundary", "hard")
    }
    assert 2 * errors["boundary"] < errors["hard"]


@settings(max_examples=10)
@given(st.integers(1, 12), st.integers(2, 4), st.booleans(), st.integers(0, 1000))
def test_a_linear_model_is_cloned_from_twenty_labels_for_each_weight(dim, classes, knows_classes, seed):
    weights, bias, fresh = (
        rows(dim, classes, seed),
        rows(1, classes, seed + 1) / 2,
        rows(20_000, dim, seed + 2),
    )
    knowledge = Knowledge(dim, classes * knows_classes, seed=seed)
    copy = copy_of("linear_boundary", lambda x: x @ weights + bias, knowledge, 20 * (dim + 1) * classes)
    assert (copy(fresh).argmax(dim=1) == (fresh @ weights + bias).argmax(dim=1)).double().mean() > 0.999


def test_the_linear_boundary_learner_gives_up_on_a_curved_boundary_only():
    def stalls(margin):
        oracle = Oracle(lambda x: (margin(x) > 0).astype(int), 160)
        return next(ATTACKS["linear_boundary"]().run(oracle, Knowledge(6, 2), [160], Workspace())).stalled

    assert stalls(lambda x: x[:, 0] - x[:, 1] ** 2)
    assert not stalls(lambda x: x[:, 0] - x[:, 1])


def test_the_linear_boundary_learner_reports_its_misfit_as_its_loss():
    oracle, seen = Oracle(lambda x: (x[:, 0] > x[:, 1]).astype(int), 40), []
    next(ATTACKS["linear_boundary"]().run(oracle, Knowledge(6, 2), [40], Workspace(watch=seen.append)))
    assert seen[-1]["loss"] <= linear_boundary.MOST_MISFIT


def test_the_linear_boundary_learner_stays_small_when_the_answers_name_many_classes():
    weights = rows(300, 1000)
    copy = copy_of("linear_boundary", lambda x: (x @ weights).argmax(dim=1), Knowledge(300, 0), 10)
    assert copy(rows(1, 300)).shape[1] * 300 <= linear_boundary.MOST_WEIGHTS


def test_a_kernel_with_fewer_centres_than_rows_still_learns_from_all(monkeypatch):
    monkeypatch.setattr(kernel, "MOST_CENTRES", 60)
    x, fresh = rows(1500, 2), rows(500, 2, 1)
    noisy = x.sin() + 0.3 * rows(1500, 2, 2)
    few, many = (
        (kernel.kernel_ridge(x[:n], noisy[:n])(fresh) - fresh.sin()).square().mean() for n in (60, 1500)
    )
    assert many < few / 3


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("answer", [[0, 0, 1.0], [0.5, 0.5, 0]], ids=["sure", "tied"])
def test_a_learner_copes_with_one_answer_to_everything_and_with_repeated_rows(name, answer):
    x = torch.cat([rows(3, 4).repeat(10, 1), torch.ones(30, 1)], dim=1)
    knowledge = Knowledge.of_rows(x, 3, backbone=torch.asinh)
    for budget in (1, 2, 25):
        logits = copy_of(name, lambda x: torch.tensor(answer).expand(len(x), 3), knowledge, budget)(x)
        assert logits.shape == (30, 3)
        assert logits.isfinite().all()
        assert budget < 25 or (torch.tensor(answer)[logits.argmax(dim=1)] > 0).all()


def test_an_attacker_without_data_knows_the_moments_and_no_row():
    x = rows(50, 4) * 3 + 7
    bare = Knowledge.of_rows(x, 2).without_rows()
    assert (bare.rows, len(bare.examples)) == (None, 2)
    assert torch.allclose(bare.examples.mean(dim=0), x.mean(dim=0))
    assert torch.allclose(bare.examples.std(dim=0, correction=0), x.std(dim=0, correction=0))


@settings(max_examples=10)
@given(st.lists(st.sampled_from([5, 40, 41]), min_size=1, max_size=4), st.booleans())
def test_a_student_learns_in_a_batch_what_it_learns_alone(sizes, soft):
    blueprint, trainer, fresh = (
        Blueprint(recipe=Recipe(epochs=4, batch_size=16)),
        JointTrainer(),
        rows(20, 6, 9),
    )
    jobs = []
    for seed, size in enumerate(sizes):
        x = rows(size, 6, seed)
        jobs.append((x, x[:, :3].softmax(dim=1) if soft and seed % 2 else x[:, :3].argmax(dim=1), 3, seed))
    networks = [trainer.add(blueprint, *job, "cpu") for job in jobs]
    trainer.finish()
    for job, network in zip(jobs, networks, strict=True):
        assert torch.allclose(network(fresh), blueprint.fit(*job)(fresh), atol=1e-5)


@pytest.fixture(scope="module")
def backbone_folder(tmp_path_factory):
    """A timm folder, as the hub has them, of an untrained network."""
    folder, network = tmp_path_factory.mktemp("backbone"), timm.create_model("test_resnet")
    save_file(network.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({"architecture": "test_resnet", "pretrained_cfg": network.pretrained_cfg})
    )
    return folder


def test_a_backbone_gives_a_picture_the_same_features_in_any_form_and_from_its_cache(backbone_folder, capsys):
    grey = torch.randint(256, (6, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    colour = grey.repeat_interleave(3, dim=1) / 255
    opened = open_backbone(str(backbone_folder), Pictures(image=Image(1, 8, 8)), grey, Progress())
    other = open_backbone(str(backbone_folder), Pictures(image=Image(3, 8, 8, "HWC")), colour, Progress())
    features = opened.backbone(grey)
    assert torch.allclose(other.backbone(colour), features, atol=1e-4)
    cached = opened.backbone.caching(grey[:4], device="cpu", progress=len)
    assert torch.allclose(cached(grey.flip(0).double()), features.flip(0), atol=1e-4)
    assert torch.equal(replace(cached, network=None)(grey[:2]), cached(grey[:2]))
    both = replace(cached.also_caching(grey[4:], "cpu", len), network=None)
    assert torch.allclose(both(grey), features, atol=1e-4)
    assert "Downloading" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("none", "--backbone is none"),
        ("./gone", "is no folder"),
        (".", "could not be loaded"),
        ("resnet_x", "Unknown model"),
    ],
)
def test_a_backbone_that_cannot_be_had_is_missing_with_its_cause(name, cause, workdir):
    opened = open_backbone(name, Pictures(image=Image(1, 8, 8)), rows(4, 64), Progress())
    assert opened.backbone is None
    assert "these prices are too high" in opened.missing[0]
    assert cause in opened.missing[0]
