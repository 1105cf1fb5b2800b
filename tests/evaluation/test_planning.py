"""Which servings an audit prices, the runs that it lists for them, and what is stored of those."""

from dataclasses import replace

import pytest
import torch

from extractlab.analysis.price_list import PriceList
from extractlab.attacks.interface import PAYS_AGAIN, Attack, Knowledge, Snapshot, Workspace
from extractlab.attacks.planning import Allowance, AttackerHas, Situation
from extractlab.attacks.registry import ATTACKS
from extractlab.defenses import choices
from extractlab.defenses.guard.detectors import Guard
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.methods.coarse import Coarse
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import calibrate
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.serving import AS_IT_IS, DECISION, LABELS, Serving
from extractlab.defenses.signals import Served
from extractlab.evaluation.experiment import Experiment, evaluate
from extractlab.evaluation.goals import Goal
from extractlab.evaluation.prices import price_of, readable
from extractlab.evaluation.result import DEFENSE_COLUMNS
from extractlab.evaluation.runs import Point, Run, Trial, trial_name
from extractlab.evaluation.store import Store
from extractlab.evaluation.task import Metric, Task
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.architectures.mlp import mlp
from extractlab.models.training import Recipe
from extractlab.models.victim import Victim
from extractlab.seeds import generator
from extractlab.targets.interface import HeldOut
from extractlab.targets.local import LocalTarget
from extractlab.targets.offers import Offer
from extractlab.workflows.audit import planning
from extractlab.workflows.audit.measurement import Measurement
from extractlab.workflows.audit.planning import Planner, choose_servings

ROWS, SEEDS = 150, (0, 1)
LOCAL = Situation(Allowance(student=100, fitting=100))
AT_A_FIFTH = Task(Metric.ACCURACY, threshold=0.2)


class Leaning(Defense):
    """Adds its strength to the second class's logit, which changes labels."""

    name = title = "leaning"
    usual_strengths = (5.0, 0.01)

    def serve(self, signals):
        return Served.from_logs((signals.logits + torch.tensor([0, self.strength])).log_softmax(dim=1))


class Ruinous(Leaning):
    name = title = "ruinous"
    usual_strengths = (5.0,)


@pytest.fixture(scope="module")
def experiment():
    """A linear model of two classes, whose labels are the true ones."""
    victim = Victim(mlp((5, 2), dtype=torch.float64), "linear")
    x = 3 * torch.randn(ROWS + 2000, 5, generator=generator(0, "rows")).double()
    rows, held_out = x[:ROWS], HeldOut(x[ROWS:], victim.logits(x[ROWS:]).argmax(dim=1))
    penalty = calibrate(mlp((5, 4, 2), seed=1, dtype=torch.float64), rows, victim.logits(rows)).penalty
    target = LocalTarget(victim, Pipeline(victim.logits, penalty=penalty), held_out, rows, 0)
    student = Blueprint(recipe=Recipe(epochs=3))
    return Experiment(target.for_students(rows), Knowledge.of_rows(rows, 2, student=student))


@pytest.fixture
def menu_of(monkeypatch):
    def choose(experiment, *defenses):
        monkeypatch.setattr(choices, "DEFENSES", {kind.name: kind for kind in defenses})
        return choose_servings(experiment, torch.ones(ROWS), None)

    return choose


@pytest.fixture
def planner_of(monkeypatch):
    def plan(experiment, names, servings, compared=()):
        monkeypatch.setattr(planning, "ATTACKS", {name: ATTACKS[name] for name in names})
        return Planner(experiment, servings, compared, SEEDS, trial_name)

    return plan


def test_a_defense_is_priced_at_its_first_affordable_strength_or_not_at_all(experiment, menu_of):
    menu = menu_of(experiment, Coarse, Ruinous, Leaning)
    assert menu.servings == (AS_IT_IS, Serving(Leaning(strength=0.01)), Serving(Coarse()), LABELS)
    assert [name for name, cost in menu.costs.items() if cost.is_large] == ["ruinous"]


def test_with_a_threshold_its_decision_is_priced_and_the_top_class_costs_too_much(experiment, menu_of):
    menu = menu_of(replace(experiment, task=AT_A_FIFTH))
    assert menu.servings == (AS_IT_IS, DECISION, LABELS)
    assert (menu.costs["decision"].changed, menu.costs["labels"].is_large) == (0, True)


def test_only_probabilities_that_keep_the_labels_give_them_and_the_decisions_away():
    servings = (
        AS_IT_IS,
        Serving(Coarse()),
        Serving(Coarse(input_step=1)),
        Serving(Leaning()),
        DECISION,
        LABELS,
    )
    assert [[other for other in servings if each.gives_away(other)] for each in servings] == [
        *[[DECISION, LABELS]] * 2,
        *[[]] * 4,
    ]


def test_a_defense_that_changes_labels_gets_its_own_attacks_on_them(experiment, planner_of):
    servings = (AS_IT_IS, Serving(Leaning()), Serving(Coarse()), LABELS)
    runs = planner_of(experiment, ["soft", "hard"], servings).runs(LOCAL)
    assert [(run.attack.name, run.serving.name) for run in runs] == [
        *[("soft", each) for each in ("probabilities", "leaning", "coarse")],
        *[("hard", each) for each in ("leaning", "labels")],
    ]


def test_a_copy_from_labels_does_not_count_against_a_defense_that_changes_them(experiment):
    servings = (AS_IT_IS, Serving(Leaning()), Serving(Coarse()), DECISION, LABELS)
    names = tuple(each.name for each in servings)
    so_far = Measurement(None, None, None, servings, PriceList(points=(), baseline=None, servings=names))
    so_far.add(Point("hard", AttackerHas.DATA, each, 0, 10, None) for each in ("labels", "leaning"))
    assert {each: [point.serving for point in readable(so_far.prices.points, each)] for each in names} == {
        "probabilities": ["labels"],
        "leaning": ["leaning"],
        "coarse": ["labels"],
        "decision": [],
        "labels": ["labels"],
    }


def test_with_a_threshold_an_attack_on_labels_learns_the_decisions_that_are_served(experiment, planner_of):
    experiment = replace(experiment, task=AT_A_FIFTH)
    servings = (AS_IT_IS, Serving(Leaning(strength=0.01)), DECISION, LABELS)
    errors = {}
    for run in planner_of(experiment, ["active"], servings).runs(LOCAL):
        (point,) = experiment.carry_out([replace(run, seeds=(0,), budgets=(120,))], Workspace()).points
        errors[point.serving] = 1 - point.scores.agreement.rate
    assert 2 * max(errors["decision"], errors["leaning"]) < errors["labels"]


def test_the_guard_meters_a_search_at_the_threshold(experiment):
    def inside(threshold):
        target = replace(experiment.target, guard=Guard(unit=1.0), threshold=threshold)
        watched = replace(experiment, target=target, task=AT_A_FIFTH)
        run = Run(ATTACKS["fitting_labels"](), DECISION, (0,), (1000,))
        return watched.carry_out([run], Workspace()).points[-1].guard.inside[0]

    assert inside(AT_A_FIFTH.rule) > 10 * inside(None)


def test_an_endpoints_own_decisions_are_copied_where_its_scores_hide_them(experiment):
    """The labels here are the top class, which the threshold on the probabilities does not give."""
    served = replace(experiment, task=replace(AT_A_FIFTH, is_served=True))
    point = served.carry_out([Run(ATTACKS["active"](), DECISION, (0,), (120,))], Workspace()).points[-1]
    plain = experiment.carry_out([Run(ATTACKS["active"](), LABELS, (0,), (120,))], Workspace()).points[-1]
    assert point.scores.agreement == plain.scores.agreement


def test_each_student_is_trained_once_and_its_rows_are_those_of_a_student_alone(experiment, planner_of):
    ads_c = AdsC(strength=3)
    planner = planner_of(
        experiment, ["soft", "hard"], (AS_IT_IS, Serving(ads_c), LABELS), (UNDEFENDED, ads_c)
    )
    runs = planner.runs(LOCAL)
    assert [(run.attack.name, run.serving.name, len(run.trials)) for run in runs] == [
        ("soft", "probabilities", 2),
        ("soft", "ads-c", 2),
        ("hard", "labels", 4),
    ]
    assert planner.in_order(runs) == [
        f"{attack}_{defense}_queries{ROWS}_seed{seed}"
        for defense in ("none_0", "ads-c_3")
        for attack in ("soft", "hard")
        for seed in SEEDS
    ]
    for run in runs:
        assert run.steps == list(run.budgets)
        results = experiment.carry_out([run], Workspace()).results
        for trial in run.trials:
            knowledge = replace(experiment.knowledge, seed=trial.seed)
            (alone,) = evaluate(experiment.behind(trial.defense), run.attack, knowledge, [ROWS])
            row, expected = (
                replace(each, seconds=0).row(DEFENSE_COLUMNS) for each in (results[trial.name], alone.result)
            )
            assert row == expected


@pytest.mark.parametrize(
    ("is_metered", "classes", "servings"), [(False, 3, []), (True, 3, ["ads-c"]), (True, 2, [])]
)
def test_an_attack_that_evades_the_guard_runs_only_where_one_watches(
    experiment, planner_of, is_metered, classes, servings
):
    experiment = replace(experiment, knowledge=replace(experiment.knowledge, classes=classes))
    planner = planner_of(experiment, ["fitting_wary"], (AS_IT_IS, Serving(AdsC(strength=1))))
    assert [run.serving.name for run in planner.runs(replace(LOCAL, is_metered=is_metered))] == servings


def test_the_wary_student_of_labels_takes_half_steps_once_it_is_refined():
    situation = Situation(Allowance(0, 5120), AttackerHas.NOTHING, features=10, is_metered=True)
    assert ATTACKS["fitting_labels_wary"]().plan(situation).budgets[-6:] == (
        3044,
        3620,
        3962,
        4305,
        4712,
        5120,
    )


def test_an_attack_that_gets_no_curve_at_an_endpoint_is_named(experiment, planner_of):
    planner = planner_of(experiment, ["soft", "smoothing"], (AS_IT_IS, LABELS), (UNDEFENDED,))
    endpoint = replace(LOCAL, is_endpoint=True, adaptive=True)
    assert {run.attack.name for run in planner.runs(endpoint) if run.budgets} == {"soft"}
    assert planner.not_run(endpoint) == {PAYS_AGAIN: ("smoothing",)}
    assert planner.not_run(replace(LOCAL, adaptive=True)) == {}


def test_a_wary_attack_is_not_named_beside_the_plain_one_that_cannot_run(experiment, planner_of):
    experiment = replace(experiment, knowledge=replace(experiment.knowledge, input_dim=2000))
    planner = planner_of(experiment, ["fitting_labels", "fitting_labels_wary"], (LABELS,))
    assert list(planner.not_run(replace(LOCAL, is_metered=True)).values()) == [("fitting_labels",)]


class Solver(Attack):
    """Its copy is a plain function."""

    name = title = "solver"
    needs = (Offer.PROBABILITIES,)

    def run(self, oracle, knowledge, budgets, workspace):
        def padded(x):
            return torch.nn.functional.pad(x.double(), (0, 1), value=1)

        logs = torch.zeros(0, 2).double()
        for budget in budgets:
            logs = torch.cat([logs, oracle.probabilities(knowledge.rows[len(logs) : budget]).log()])
            weights = padded(knowledge.rows[:budget]).pinverse() @ logs
            yield Snapshot(lambda x, weights=weights: padded(x) @ weights)


def test_a_copy_that_is_no_network_is_priced_and_its_curve_ends_at_the_last_goal(experiment):
    points = experiment.carry_out([Run(Solver(), AS_IT_IS, SEEDS, (3, 6, 12))], Workspace()).points
    assert [point.queries for point in points] == [3, 6] * 2
    assert price_of(points, "probabilities", Goal.CLONE, experiment.baseline).queries == 6


def test_a_curve_goes_on_while_its_attack_waits_for_a_whole_batch_and_ends_once_it_stops(experiment):
    class Batched(Attack):
        name = title = "batched"

        def run(self, oracle, knowledge, budgets, workspace):
            for budget in budgets:
                seen.append(budget)
                while oracle.queries + 50 <= min(budget, 100):
                    oracle.labels(knowledge.rows[:50])
                yield Snapshot(lambda x: x[:, :2])

    seen, run = [], Run(Batched(), LABELS, (0,), (10, 20, 60, 80, 100, 200, 400))
    assert [point.queries for point in experiment.carry_out([run], Workspace()).points] == [0, 50, 100]
    assert seen[-1] == 200


def test_a_curve_that_reached_every_goal_still_gives_its_trials(experiment):
    run = Run(Solver(), AS_IT_IS, (0,), (6, 12, 24), trials=(Trial("last", 0, 24),))
    result = experiment.carry_out([run], Workspace()).results["last"]
    assert (result.queries, result.agreement) == (24, 1)


@pytest.mark.parametrize("changed", [Solver, Coarse])
@pytest.mark.parametrize("budgets", [(), (6, 12)], ids=["trial", "curve"])
def test_a_stored_run_is_not_reused_once_its_attack_or_its_defense_has_changed(
    experiment, tmp_path, monkeypatch, changed, budgets
):
    def listed():
        trials = () if budgets else (Trial(trial_name(Solver(), Coarse(), 0), 0, 12, Coarse()),)
        return Run(Solver(), Serving(Coarse()), (0,), budgets, trials=trials)

    store = Store(experiment, tmp_path, DEFENSE_COLUMNS)
    saved = store.save(listed(), experiment.carry_out([listed()], Workspace()))
    assert store.finished(listed()) == saved
    monkeypatch.setattr(changed, "version", 2)
    assert store.finished(listed()) is None


def test_a_stored_curve_is_not_reused_for_another_task_strength_or_seed(experiment, tmp_path):
    store, run = Store(experiment, tmp_path, DEFENSE_COLUMNS), Run(Solver(), Serving(Coarse()), (0,), (6, 12))
    store.save(run, experiment.carry_out([run], Workspace()))
    assert store.stored_like(replace(run, budgets=(99,))) == [run]
    assert replace(store, experiment=replace(experiment, task=AT_A_FIFTH)).finished(run) is None
    assert store.finished(replace(run, serving=Serving(Coarse(strength=0.5)))) is None
    assert store.finished(replace(run, seeds=(1,))) is None
