import pytest
import torch

from extractlab.data.loading import load_digits
from extractlab.data.splits import split
from extractlab.defenses.composition import flip_thresholds
from extractlab.defenses.defense import Defense
from extractlab.defenses.penalty import calibrate, train_proxy
from extractlab.defenses.strengths import strength_grid
from extractlab.distillation.attackers import ATTACKERS, distil
from extractlab.errors import RunError
from extractlab.models.mlp import mlp
from extractlab.models.training import Recipe, train
from extractlab.models.victim import train_demo_victim
from extractlab.oracle import Oracle
from extractlab.workflows.trials import Arena, Trial, run_distillation


@pytest.mark.parametrize("name", ATTACKERS)
def test_a_student_copies_a_victim_whose_features_are_badly_scaled(user_files, name):
    scales = torch.logspace(-6, 6, 8, dtype=torch.float64)
    x = (torch.from_numpy(user_files.x) + 1000) * scales
    oracle = Oracle(lambda rows: user_files.network(torch.from_numpy(rows) / scales - 1000).softmax(dim=1))
    student = distil(ATTACKERS[name], oracle, x[:300], classes=3, seed=0)
    assert oracle.queries == 300
    assert (student(x[300:]).argmax(dim=1) == oracle.labels(x[300:])).double().mean() > 0.9


def test_diverged_training_is_an_error_and_not_a_weak_student(user_files):
    x, y = torch.from_numpy(user_files.x).float() * 1e20, torch.from_numpy(user_files.y)
    with pytest.raises(RunError, match="diverged"):
        train(mlp((8, 6, 3)), x, y, Recipe(epochs=2), seed=0)


def test_on_digits_ads_c_hurts_the_soft_student_and_nobody_else():
    splits = split(load_digits(), seed=0)
    victim = train_demo_victim(splits.pool.x, splits.pool.y, 10, seed=0)
    holdout, pool = splits.holdout.x, splits.pool.x
    penalty = calibrate(train_proxy(splits.proxy, 10, seed=0), holdout, victim.logits(holdout)).penalty
    strength = strength_grid(flip_thresholds(victim.logits(pool), penalty(pool)))[-1]
    arena = Arena(victim, penalty, pool, splits.evaluation, seed=0)

    def row(attack, *defense):
        return run_distillation(arena, Trial(attack, Defense(*defense), seed=0))

    undefended, defended, unbudgeted = (
        row("soft"),
        row("soft", "ads-c", strength),
        row("soft", "ads", strength),
    )
    assert undefended.student_accuracy > 0.95
    assert defended.student_accuracy <= undefended.student_accuracy - 0.2
    assert (defended.labels_changed, defended.served_accuracy) == (0, defended.victim_accuracy)
    assert row("hard", "ads-c", strength).student_accuracy == row("hard").student_accuracy
    assert unbudgeted.labels_changed > len(splits.evaluation)
    assert unbudgeted.served_accuracy < 0.5
