"""What the guard's calibration makes of models that it can meter, and of those that it cannot."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from extractlab.defenses.bundle import Bundle
from extractlab.defenses.guard.buckets import BANDS, TOLERANCES, AnsweredRows, Buckets, GuardReading
from extractlab.defenses.guard.calibration import JUMPS, ONE_LABEL, calibrate_guard
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import calibrate
from extractlab.defenses.registry import make_defense
from extractlab.models.architectures.mlp import mlp
from extractlab.models.victim import Victim
from extractlab.seeds import generator
from extractlab.workflows.opening import Sources, open_sources


@pytest.fixture
def plain(user_files):
    return Bundle(Victim(user_files.network, "victim"), UNDEFENDED, None)


def guard_of(model, data, target=None):
    victim, data = open_sources(Sources(model, data, target))
    return calibrate_guard(Bundle(victim, UNDEFENDED, None), data.rows.x[::2], data.rows.x[1::2])


@pytest.mark.parametrize(("scale", "noise"), [(1, 0.1), (1, 2), (0.3, 0.1)])
def test_honest_rows_stay_far_under_the_tolerance(plain, user_files, scale, noise):
    x, random = torch.from_numpy(user_files.x), generator(0, "test")
    guard = calibrate_guard(plain, x[:200], x[200:])
    rows = scale * (x.repeat(250, 1) + noise * torch.randn(100_000, 8, generator=random))
    margins, buckets = plain.answer(rows, margins=True).margins, Buckets()
    assert 0 < (margins < guard.unit * BANDS[0]).double().mean() < BANDS[0] * TOLERANCES[0] / 4
    for request in zip(rows.split(100), margins.split(100), strict=True):
        buckets = buckets.after(guard.read(*request))
        assert min(buckets.boundary) >= 0


@pytest.mark.parametrize(
    ("model", "obstacle"),
    [
        (RandomForestClassifier(10, random_state=0), JUMPS),
        (HistGradientBoostingClassifier(max_iter=20), JUMPS),
        (LogisticRegression(), None),
    ],
)
def test_trees_cannot_be_metered(user_files, model, obstacle):
    guard = guard_of(model.fit(user_files.x, user_files.y), (user_files.x, user_files.y))
    assert (guard.obstacle, guard.unit is None) == (obstacle, obstacle is not None)
    assert guard.profile is not None


def test_rounded_inputs_and_one_label_cannot_be_metered(plain, user_files):
    x = torch.from_numpy(user_files.x)
    rounding = replace(plain, defense=UNDEFENDED.with_settings(input_step=0.25))
    assert calibrate_guard(rounding, x, x).obstacle == JUMPS
    one_class = x[plain.victim.labels(x) == 0]
    assert calibrate_guard(plain, one_class, one_class).obstacle == ONE_LABEL
    assert calibrate_guard(plain, one_class, x).unit > 0  # a rare class need not be among the held-out rows


def test_a_client_may_send_only_a_rare_class():
    network = mlp((1, 2), dtype=torch.float64)
    network.load_state_dict({"0.weight": torch.tensor([[0.0], [1.0]]), "0.bias": torch.tensor([0.0, -0.1])})
    bundle = Bundle(Victim(network.requires_grad_(False), "fraud"), UNDEFENDED, None)
    rare = torch.linspace(0.101, 0.2, 200, dtype=torch.float64)[:, None]
    x = torch.cat([rare[::40], torch.linspace(-200, -100, 500, dtype=torch.float64)[:, None]])
    guard = calibrate_guard(bundle, x, x + 0.001)
    assert min(Buckets().after(guard.read(rare, bundle.answer(rare, margins=True).margins)).boundary) >= 0


def test_a_table_is_metered_along_its_numbers(user_files):
    table = pd.DataFrame(user_files.x, columns=list("abcdefgh")).assign(shop=["x", "y"] * 200)
    table.loc[::7, "a"] = None
    columns = make_column_transformer((OneHotEncoder(), ["shop"]), remainder=SimpleImputer())
    model = make_pipeline(columns, LogisticRegression()).fit(table, user_files.y)
    guard = guard_of(model, table.assign(label=user_files.y), "label")
    assert guard.unit > 0
    assert guard.profile.columns == tuple(range(8))


def test_margins_are_those_of_the_boundary_that_clients_see(plain, user_files):
    x = torch.from_numpy(user_files.x)
    logits = plain.victim.logits(x)
    penalty = calibrate(mlp((8, 5, 3), seed=1, dtype=torch.float64), x, logits, 1e-4).penalty
    kept, moved = (
        replace(plain, defense=make_defense(name, 3.0), penalty=penalty).answer(x, margins=True)
        for name in ("ads-c", "ads")
    )
    torch.testing.assert_close(kept.margins, -logits.topk(2).values.diff()[:, 0])
    torch.testing.assert_close(moved.margins, -moved.probabilities.log().topk(2).values.diff()[:, 0])


def test_the_memory_of_rows_is_bounded_and_is_each_clients_own():
    answered, reading = AnsweredRows(capacity=2), GuardReading(3, {b"a": 1, b"b": 2, b"c": 3})
    answered.remember("alice", reading)
    assert answered.in_context("alice", reading).near == {b"a": 1}
    assert answered.in_context("bob", reading) == reading
