"""What every registered attack owes `evaluate`, and what `evaluate` owes every attack."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from extractlab.attacks.interface import Attack, Family, Knowledge, Snapshot, Workspace
from extractlab.attacks.planning import AttackerHas
from extractlab.attacks.registry import ATTACKS
from extractlab.attacks.students import denoiser
from extractlab.attacks.students.student import QueryPool
from extractlab.attacks.variations import with_more_rows
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.registry import make_defense
from extractlab.errors import InputError
from extractlab.evaluation.batches import batches
from extractlab.evaluation.experiment import Experiment, evaluate
from extractlab.evaluation.result import (
    DEFENSE_COLUMNS,
    ENDPOINT_COLUMNS,
    EXTRACTION_COLUMNS,
    Result,
    read_result,
    write_result,
)
from extractlab.evaluation.runs import Run, Trial
from extractlab.evaluation.store import Store
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.training import Recipe
from extractlab.models.victim import Victim
from extractlab.rows.numbers import NUMBERS
from extractlab.targets.interface import HeldOut
from extractlab.targets.local import LocalTarget
from extractlab.targets.offers import Client, Offer, Offers
from extractlab.targets.oracle import BudgetSpent, Oracle

# tests/text/test_text_students.py holds the attacks on text to this contract.
ON_NUMBERS = {name: kind for name, kind in ATTACKS.items() if kind.suits(NUMBERS)}
every_attack = pytest.mark.parametrize("kind", ON_NUMBERS.values(), ids=list(ON_NUMBERS))
# A wary attack is a plain one with other settings.
DISTINCT = {name: kind for name, kind in ON_NUMBERS.items() if not kind.wary_variant_of}
every_distinct_attack = pytest.mark.parametrize("kind", DISTINCT.values(), ids=list(DISTINCT))


@pytest.fixture
def setup(user_files, monkeypatch):
    monkeypatch.setattr(denoiser, "RESTORER_STEPS", 100)
    victim = Victim(user_files.network, "victim")
    x, y = torch.from_numpy(user_files.x), torch.from_numpy(user_files.y)
    target = LocalTarget(victim, Pipeline(victim.logits), HeldOut(x[300:], y[300:]), x[:300], seed=0)
    knowledge = Knowledge.of_rows(
        x[:300], 3, student=Blueprint(recipe=Recipe(epochs=30)), backbone=torch.asinh
    )
    return target.for_students(x[:300]), knowledge


def quick(kind):
    return kind(**{"tail_steps": 300} if "tail_steps" in kind.model_fields else {})


@every_distinct_attack
def test_an_attack_gives_a_copy_within_each_budget_and_the_same_for_the_same_seed(kind, setup):
    target, knowledge = setup
    budgets = [60, 250, 900] if kind.family is Family.STUDENT else [1000, 3000]
    results = [copy.result for copy in evaluate(target, quick(kind), knowledge, budgets)]
    assert [result.max_queries for result in results] == budgets
    assert all(0 < result.queries <= result.max_queries for result in results)
    assert [result.queries for result in results] == sorted(result.queries for result in results)
    assert results[-1].agreement > max(0.85, results[-1].majority_share)
    (alone,) = evaluate(target, quick(kind), knowledge, budgets[:1])
    assert replace(alone.result, seconds=0) == replace(results[0], seconds=0)


@every_distinct_attack
def test_an_attack_asks_for_no_more_than_it_says_it_needs(kind, setup):
    _, knowledge = setup
    sent = []

    def answer(rows):
        sent.append(torch.from_numpy(rows))
        probabilities = setup[0].victim.logits(sent[-1]).softmax(dim=1)
        return probabilities if kind.reads_probabilities() else probabilities.argmax(dim=1)

    class Spied(LocalTarget):
        def _answer(self, client):
            return answer

    evaluate(Spied(**vars(setup[0])), quick(kind), knowledge, [600])
    own = (torch.cat(sent)[:, None] == knowledge.rows).all(dim=2).any(dim=1)
    assert bool(own.all()) != kind.makes_inputs()


@every_attack
def test_an_attack_that_does_not_apply_gives_the_targets_reason(kind, setup):
    target, knowledge = setup
    assert kind.name.isidentifier() and kind.title
    assert kind().applies(Offers(), knowledge) is None
    for offer in Offer:
        lacking = Offers({offer: "it is shy"})
        assert kind().applies(lacking, knowledge) == ("it is shy" if offer in kind.needs else None)
    for offer in kind.needs:
        with pytest.raises(InputError, match=f"{kind.name} does not apply to this model: it is shy"):
            evaluate(replace(target, offers=Offers({offer: "it is shy"})), kind(), knowledge, [10])


def test_an_adaptive_student_on_a_curve_is_the_student_of_that_budget_alone(setup):
    target, knowledge = setup
    _, on_curve = evaluate(target, ATTACKS["sharpen"](), knowledge, [40, 120])
    (alone,) = evaluate(target, ATTACKS["sharpen"](), knowledge, [120])
    assert replace(on_curve.result, seconds=0) == replace(alone.result, seconds=0)


def test_the_budgets_of_an_attack_in_rounds_share_one_run_and_equal_their_own(setup):
    experiment, attack = Experiment(*setup), ATTACKS["boundary"]()
    runs = [Run.of_trial(attack, Trial(f"boundary{budget}", 0, budget)) for budget in (80, 50, 20)]
    grouped = batches(runs, experiment.knowledge, 2)
    assert [[run.steps for run in batch] for batch in grouped] == [[[20, 80]], [[50]]]
    together = experiment.carry_out(grouped[0], Workspace()).results
    for run in (runs[0], runs[2]):
        alone = experiment.carry_out([run], Workspace()).results[run.name]
        assert replace(together[run.name], seconds=0) == replace(alone, seconds=0)


def test_curves_of_small_students_train_together_and_each_ends_where_it_would_alone(setup):
    class Stalling(ATTACKS["soft"]):
        name = "stalling"

        def run(self, *arguments):
            return (replace(each, stalled=True) for each in super().run(*arguments))

    experiment = Experiment(*setup)
    runs = [Run(kind(), seeds=(0, 1), budgets=(10, 40)) for kind in (Stalling, ATTACKS["hard"])]
    assert batches(runs, experiment.knowledge, 2) == [runs]
    together = experiment.carry_out(runs, Workspace()).points
    stalled, whole = (experiment.carry_out([run], Workspace()).points for run in runs)
    assert (len(stalled), len(whole), set(together)) == (2, 4, {*stalled, *whole})


def test_no_attack_can_spend_a_later_budget_on_an_earlier_copy(setup):
    class Greedy(Attack):
        name = title = "greedy"

        def run(self, oracle, knowledge, budgets, workspace):
            oracle.labels(knowledge.rows[: budgets[-1]])
            yield Snapshot(lambda x: x)

    with pytest.raises(BudgetSpent):
        evaluate(setup[0], Greedy(), setup[1], [10, 20])


def test_an_attacks_setting_is_not_taken_for_the_defenses_of_the_same_name(setup):
    class Tempered(ATTACKS["soft"]):
        temperature: float = 9.0

    defense = make_defense(temperature=2)
    (copy,) = evaluate(setup[0].behind(defense), Tempered(), setup[1], [20])
    assert (copy.result.served_with, copy.result.row(DEFENSE_COLUMNS)["attack_temperature"]) == (defense, 9)


def test_an_unknown_attack_is_named_beside_those_there_are():
    with pytest.raises(InputError, match=r"no attack 'sofft'.*sharpen"):
        ATTACKS.named("sofft")


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(0, 9))
def test_a_pool_pays_for_each_row_once_and_keeps_the_rows_of_a_smaller_budget(budgets, seed):
    oracle, before = Oracle(lambda x: x[:, 0]), set()
    pool = QueryPool(oracle, torch.arange(30.0)[:, None], seed, probabilities=False)
    for oracle.max_queries in sorted(budgets):
        rows, labels = pool.ask()
        assert rows[:, 0].tolist() == labels.tolist()
        assert oracle.queries == len(rows) == min(30, oracle.max_queries)
        assert before <= (before := set(labels.tolist()))


def test_changed_labels_are_counted_against_the_victim_on_the_unrounded_input(setup):
    target, knowledge = setup
    network, x, rounded = target.victim.network, knowledge.rows, target.behind(make_defense(input_step=4))
    with rounded.oracle(Client("test", (Offer.PROBABILITIES,))) as oracle:
        served = torch.cat([oracle.probabilities(half) for half in x.chunk(2)])
    assert torch.allclose(served, network((x / 4).round() * 4).softmax(dim=1))
    counted = rounded.reference(oracle, False).labels_changed - rounded.reference(None, False).labels_changed
    assert counted == (served.argmax(dim=1) != network(x).argmax(dim=1)).sum() > 0


@pytest.mark.parametrize("columns", [DEFENSE_COLUMNS, ENDPOINT_COLUMNS, EXTRACTION_COLUMNS])
def test_a_stored_result_keeps_its_columns_and_any_new_setting(columns, setup, tmp_path):
    target, knowledge = setup
    (copy,) = evaluate(target.behind(make_defense("top-k", 2)), ATTACKS["soft"](), knowledge, [50])
    result = replace(copy.result, settings={**copy.result.settings, "novelty": 0.5})
    write_result(result, columns, tmp_path / "trial.json")
    row = read_result(tmp_path / "trial.json", columns).row(columns)
    assert row == result.row(columns) == Result.from_row(row).row(columns)
    assert (list(row), row["novelty"], row["queries"]) == ([*columns, "novelty"], 0.5, 50)
    (tmp_path / "trial.json").write_text((tmp_path / "trial.json").read_text().replace("student_acc", "x"))
    with pytest.raises(InputError, match="is damaged"):
        read_result(tmp_path / "trial.json", columns)


def test_an_extraction_that_starts_again_is_not_charged_for_its_earlier_runs(setup, tmp_path):
    class Brief(Attack):
        name = title = "brief"
        family = Family.EXTRACTION

        def run(self, oracle, knowledge, budgets, workspace):
            oracle.labels(knowledge.rows[:40])
            yield Snapshot(lambda x: x)

    store = Store(Experiment(*setup), tmp_path, DEFENSE_COLUMNS)
    for budget in (50, 60):
        run = Run.of_trial(Brief(), Trial("brief", 0, budget), tmp_path / "brief")
        assert store.finished(run) is None
        assert store.extract(run, Workspace()).result.queries == 40
        assert store.finished(run).results["brief"].queries == 40


def test_a_stored_extraction_is_not_reused_once_its_attack_has_changed(setup, tmp_path, monkeypatch):
    store, kind = Store(Experiment(*setup), tmp_path, DEFENSE_COLUMNS), ATTACKS["cryptanalytic"]
    run = Run.of_trial(quick(kind), Trial("copy", 0, 500), tmp_path / "copy")
    queries = store.extract(run, Workspace()).result.queries
    assert store.finished_copy(run)
    assert store.finished_copy(replace(run, attack=kind(tail_steps=301))) is None
    monkeypatch.setattr(kind, "version", kind.version + 1)
    assert store.finished_copy(run) is None
    assert (
        store.extract(run, Workspace()).result.queries == store.finished_copy(run).result.queries == queries
    )


@pytest.mark.parametrize("name", ["soft", "linear", "active", "pretrained"])
def test_past_its_own_rows_an_attack_asks_about_new_ones(name, setup):
    target, knowledge = setup
    (own,) = evaluate(target, ATTACKS[name](), knowledge, [190])
    first, last = evaluate(
        target, ATTACKS[name](), with_more_rows(knowledge, AttackerHas.DATA, 500), [190, 500]
    )
    assert first.result.agreement == own.result.agreement
    assert last.result.queries == 500
