from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from extractlab.defenses.defender import DefendedApi

from extractlab.attacks.students import denoiser
from extractlab.attacks.students.attackers import ATTACKERS, distil
from extractlab.attacks.students.means import Means
from extractlab.data.named import load_named
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import calibrate
from extractlab.defenses.pipeline import Pipeline, imitate
from extractlab.defenses.registry import make_defense
from extractlab.errors import InputError, RunError
from extractlab.models.blueprint import Blueprint
from extractlab.models.image import Image
from extractlab.models.mlp import mlp
from extractlab.models.training import Recipe, one_thread, train
from extractlab.models.victim import Victim
from extractlab.seeds import derive_seed
from extractlab.targets.oracle import Oracle

QUICK = Blueprint(recipe=Recipe(epochs=15))
INSTANT = Blueprint(recipe=Recipe(epochs=1))
UNDEFENDED = partial(imitate, UNDEFENDED)
ADS_C = make_defense("ads-c", 30.0)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(denoiser, "RESTORER_STEPS", 100)
    with one_thread():
        yield


@pytest.fixture(scope="module")
@one_thread()
def digits():
    rows, test = load_named("digits")
    victim = Victim(QUICK.fit(rows.x, rows.y, 10, seed=1), "victim")
    proxy, holdout = QUICK.fit(rows.x[135:], rows.y[135:], 10, 2, torch.float64), rows.x[:135]
    defender = Pipeline(victim.logits, calibrate(proxy, holdout, victim.logits(holdout)).penalty, b"secret")

    def against(defense, asks=1):
        oracle = Oracle(DefendedApi(defender, defense), asks * len(rows))
        return oracle, Means(rows.x, 10, 0, QUICK, partial(imitate, defense))

    def accuracy(attack, defense):
        return float((distil(attack, *against(defense))(test.x).argmax(dim=1) == test.y).double().mean())

    def labels_recovered(attack, defense, asks):
        lesson = ATTACKERS[attack](*against(defense, asks))
        return float(
            (lesson.targets.argmax(dim=1) == victim.logits(lesson.rows).argmax(dim=1)).double().mean()
        )

    return SimpleNamespace(accuracy=accuracy, labels_recovered=labels_recovered)


def recording(user_files, budget):
    sent = []

    def answer(rows):
        sent.append(torch.from_numpy(rows))
        return user_files.network(sent[-1]).softmax(dim=1)

    return Oracle(answer, budget), sent


@pytest.mark.parametrize("name", ATTACKERS)
def test_a_student_copies_a_victim_whose_features_are_badly_scaled(user_files, name):
    scales = torch.logspace(-6, 6, 8, dtype=torch.float64)
    x = (torch.from_numpy(user_files.x) + 1000) * scales
    oracle = Oracle(lambda rows: user_files.network(torch.from_numpy(rows) / scales - 1000).softmax(dim=1))
    student = distil(name, oracle, Means(x[:300], 3, 0, QUICK, UNDEFENDED))
    assert oracle.queries == 300 * (16 if name == "smoothing" else 1)
    assert (student(x[300:]).argmax(dim=1) == oracle.labels(x[300:])).double().mean() > 0.9


def test_the_soft_student_is_plain_training_on_the_answers(user_files):
    x, seed = torch.from_numpy(user_files.x), derive_seed(5, "student")
    student = distil("soft", recording(user_files, 400)[0], Means(x, 3, 5, QUICK))
    plain = Blueprint().build(x, 3, seed)
    train(plain, x, user_files.network(x).softmax(dim=1), QUICK.recipe, seed)
    assert torch.equal(student(x), plain(x))


@pytest.mark.parametrize("budget", [1, 37, 400, 1001])
@pytest.mark.parametrize("name", ATTACKERS)
def test_every_attacker_keeps_to_its_budget(user_files, name, budget):
    oracle, sent = recording(user_files, budget)
    distil(name, oracle, Means(torch.from_numpy(user_files.x), 3, 0, INSTANT, UNDEFENDED))
    assert len(torch.cat(sent).unique(dim=0)) == oracle.queries
    assert oracle.queries == (budget if name == "smoothing" else min(budget, 400))


def test_a_small_budget_takes_a_seeded_subset(user_files):
    means = Means(torch.from_numpy(user_files.x), 3, 0)
    first, again, other = (
        ATTACKERS["hard"](recording(user_files, 50)[0], replace(means, seed=seed)).rows for seed in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("scale", [0.0, 0.3])
@pytest.mark.parametrize("name", [name for name in ATTACKERS if name != "hard"])
def test_zeros_and_vectors_that_do_not_sum_to_one_become_distributions(user_files, name, scale):
    def answer(rows):
        x = torch.from_numpy(rows)
        return scale * user_files.network(x).softmax(dim=1).round(decimals=1) * (x[:, :1] > 0)

    x = torch.from_numpy(user_files.x)
    lesson = ATTACKERS[name](Oracle(answer, 800), Means(x, 3, 0, INSTANT, UNDEFENDED))
    assert torch.allclose(lesson.targets.sum(dim=1), torch.ones(len(lesson.rows)).double())
    assert (lesson.targets >= 0).all()
    assert (len(lesson.rows) < len(x)) == (scale > 0)


def test_copies_of_byte_images_are_images():
    x = torch.randint(256, (40, 16), generator=torch.Generator().manual_seed(0)).byte()
    sent = []

    def answer(rows):
        sent.append(torch.from_numpy(rows))
        return (sent[-1][:, :3] / 50).softmax(dim=1)

    distil("smoothing", Oracle(answer, 120), Means(x, 3, 0, Blueprint("cnn", Image(1, 4, 4), Recipe(1))))
    assert torch.equal(torch.cat(sent), torch.cat(sent).byte().double())
    assert len(torch.cat(sent).unique(dim=0)) == 120


@pytest.mark.parametrize(
    ("name", "budget", "message"),
    [("sofft", 9, "sharpen"), ("soft", 0, "one query"), ("denoiser", 9, "imitate")],
)
def test_an_attack_that_cannot_run_spends_nothing(user_files, name, budget, message):
    oracle, sent = recording(user_files, budget)
    with pytest.raises(InputError, match=message):
        distil(name, oracle, Means(torch.from_numpy(user_files.x), 3, 0))
    assert not sent


def test_diverged_training_is_an_error_and_not_a_weak_student(user_files):
    x, y = torch.from_numpy(user_files.x).float() * 1e20, torch.from_numpy(user_files.y)
    with pytest.raises(RunError, match="diverged"):
        train(mlp((8, 6, 3)), x, y, Recipe(epochs=2), seed=0)


@pytest.mark.parametrize("defense", [ADS_C, make_defense("reverse-sigmoid", 1.0)], ids=lambda each: each.name)
def test_on_digits_a_defense_hurts_the_soft_student_and_nobody_else(digits, defense):
    undefended = digits.accuracy("soft", UNDEFENDED)
    assert undefended > 0.93
    assert digits.accuracy("soft", defense) < undefended - 0.15
    for name in ("hard", "sharpen", "smoothing", "denoiser"):
        assert digits.accuracy(name, defense) > undefended - 0.04, name


def test_ads_c_leaves_the_hard_student_as_it_was(digits):
    assert digits.accuracy("hard", ADS_C) == digits.accuracy("hard", UNDEFENDED)


@pytest.mark.parametrize(
    "defense", [make_defense("noise", 0.5), replace(ADS_C, enforcement=0.6)], ids=["noise", "q"]
)
def test_smoothing_redraws_a_random_defense(digits, defense):
    assert digits.labels_recovered("soft", defense, asks=8) < 0.9
    assert digits.labels_recovered("smoothing", defense, asks=8) > 0.95


def test_the_denoiser_restores_labels_that_the_defense_changed():
    """No power and no average undoes this defense, which serves the classes in reverse order of merit."""
    x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    oracle = Oracle(lambda rows: torch.from_numpy(-3 * rows).softmax(dim=1))
    means = Means(x, 3, 0, QUICK, lambda shadow, _, rows: (-shadow(rows).detach()).softmax(dim=1))
    restored = ATTACKERS["denoiser"](oracle, means).targets
    assert (restored.argmax(dim=1) == x.argmax(dim=1)).double().mean() > 0.85
