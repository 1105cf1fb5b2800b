"""Fitting a student to labels."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from extractlab.attacks.fitting.attack import LabelFitting, WaryLabelFitting
from extractlab.attacks.fitting.from_labels import LabelFit
from extractlab.attacks.fitting.label_questions import LabelQuestioner
from extractlab.attacks.fitting.settings import LabelSettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.fitting.student.answers import Labels
from extractlab.attacks.fitting.student.margins import UnitPrior, margins, refined
from extractlab.attacks.fitting.student.network import Activation, Network
from extractlab.attacks.interface import Knowledge, Workspace
from extractlab.models.architectures.stages import Shape
from extractlab.models.architectures.synthetic import balanced
from extractlab.seeds import generator
from extractlab.targets.oracle import Oracle

SPACE = InputSpace.around(8, None, None)
SMALL = replace(LabelSettings(), width=24, batch=256, refined_error=1.0)  # it refines from 3,200 labels on


def fitted(ask, budget, settings=SMALL):
    fit = LabelFit(ask, 0, SPACE, 0, settings, "cpu")
    with torch.no_grad():
        for count in fit.rounds(budget):
            fit.learn(count)
    return fit


def disagreement(fit, ask):
    x = SPACE.inputs(SPACE.reference(50_000, generator(0, "unseen")))
    return float((fit.copy()(x).argmax(dim=1) != ask(x)).double().mean())


def test_a_small_network_is_cloned_with_exactly_the_queries_of_its_rounds():
    victim, asked = balanced((8, 6, 5, 3), 0).requires_grad_(False), []

    def ask(x):
        asked.append(len(x))
        return victim(x).argmax(dim=1)

    fit = fitted(ask, 10_000)
    assert sum(asked) == fit.asked == 10_000
    assert disagreement(fit, ask) < 2e-4


def test_the_wary_student_sends_far_fewer_rows_of_a_small_margin_for_a_good_copy():
    victim, near = balanced((8, 3), 0).requires_grad_(False), {}
    x = SPACE.inputs(SPACE.reference(20_000, generator(0, "unseen")))
    band = (-victim(x).topk(2).values.diff()).quantile(0.01)
    for attack in (LabelFitting(), WaryLabelFitting()):

        def ask(rows, name=attack.name):
            top = victim(torch.from_numpy(rows)).topk(2)
            near[name] = near.get(name, 0) + int((-top.values.diff() < band).sum())
            return top.indices[:, 0]

        with torch.no_grad():
            (found,) = attack.run(Oracle(ask, 2000), Knowledge(8, 3), [2000], Workspace())
        assert (found.model(x).argmax(dim=1) == victim(x).argmax(dim=1)).double().mean() > 0.97
    assert near["fitting_labels_wary"] < near["fitting_labels"] / 2


@pytest.mark.parametrize(
    "ask",
    [lambda x: (x[:, 0] > 0).long(), lambda x: (x[:, 0] > 6).long(), lambda x: (1e6 * x[:, 0]).long() % 3],
    ids=["one feature", "a rare class", "noise"],
)
def test_a_victim_that_needs_no_hidden_unit_or_fits_no_network_leaves_a_finite_student(ask):
    budget = 1281  # its last round is of a single label
    fit = fitted(ask, budget, replace(SMALL, refined_from=80, fewest_refined_steps=100))
    assert fit.asked == budget
    assert all(layer.isfinite().all() for layer in fit.network.layers)


def test_within_a_box_most_questions_lie_inside_it_where_agreement_is_measured():
    low, high = torch.zeros(32, dtype=torch.float64), torch.ones(32, dtype=torch.float64)
    space, source = InputSpace.around(32, None, (low, high)), generator(0, "box")
    network = Network.random(space, Shape((), (16, 16)), 3, Activation.RELU, source)
    network.layers[-1][-1] -= network(space.reference(1000, source)).mean(dim=0)  # so that each class occurs
    x = space.inputs(LabelQuestioner(space, LabelSettings(), source, "cpu").ordinary(network, 1e-3, 1000))
    on_walls = ((x - 0.5).abs() > 0.499).double().mean(dim=1)
    assert on_walls.median() < 0.1


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([(1,), (5, 4), (4, 1, 4)]), st.floats(1, 1e4))
def test_refining_never_raises_the_cost(seed, widths, sharpness):
    source, prior = generator(seed, "refining"), UnitPrior(3.0, 0.1)
    network, x = Network.random(SPACE, Shape((), widths), 3, Activation.RELU, source), SPACE.draw(300, source)
    labels = Labels(x, x[:, :3].argmax(dim=1), sharpness)

    def cost(network):
        return float(torch.nn.functional.softplus(-margins(network, labels)).sum()) + prior.cost(network)

    assert cost(refined(network, labels, prior, 3)) <= cost(network) * (1 + 1e-6)
