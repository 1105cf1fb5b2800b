"""Each rival against an implementation that shares no code with it."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from scipy.stats import kstest
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy

from extractlab.defenses.methods.mad import mad_targets
from extractlab.defenses.registry import make_defense
from extractlab.defenses.signals import Signals

EXAMPLE = torch.tensor([[0.7, 0.2, 0.07, 0.03]], dtype=torch.float64)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def rows(count, classes):
    """From nearly uniform to overconfident."""
    return (normal(count, classes) * torch.logspace(-1, 1.2, count)[:, None]).softmax(dim=1)


def serve(defense, p, **extras):
    return defense(Signals(p.log(), **extras)).probabilities


@pytest.fixture(scope="module")
def toolbox():
    with warnings.catch_warnings(action="ignore"):  # about the frameworks that are not installed
        from art.defences import postprocessor
    return postprocessor


@pytest.mark.parametrize(
    ("defense", "expected"),
    [
        (make_defense("rounding", 1), [0.7, 0.2, 0.1, 0]),
        (make_defense("top-k", 2), [7 / 9, 2 / 9, 0, 0]),
        (make_defense("top-k", 9), [0.7, 0.2, 0.07, 0.03]),
        (make_defense("reverse-sigmoid", 0.21), [0.64757, 0.20095, 0.09048, 0.06099]),
        (make_defense("modelguard-w", 1), [0.3001, 0.0999, 0.3, 0.3]),
    ],
)
def test_worked_examples(defense, expected):
    assert serve(defense, EXAMPLE)[0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("decimals", [1, 3])
def test_rounding_is_the_toolboxs_renormalised(toolbox, decimals):
    p = rows(200, 10)
    theirs = toolbox.Rounded(decimals)(p.numpy())
    assert np.allclose(
        serve(make_defense("rounding", decimals), p), theirs / theirs.sum(axis=1, keepdims=True)
    )


def test_a_row_that_rounds_to_nothing_is_uniform():
    assert (serve(make_defense("rounding", 1), rows(2, 100)[:1]) == 0.01).all()


@pytest.mark.parametrize(("beta", "gamma"), [(0.21, 0.2), (3, 0.5)])
@pytest.mark.parametrize("classes", [2, 10])
def test_reverse_sigmoid_is_the_toolboxs(toolbox, beta, gamma, classes):
    p = rows(200, classes)
    theirs = toolbox.ReverseSigmoid(beta, gamma)(p.numpy())
    assert np.allclose(serve(make_defense("reverse-sigmoid", beta, gamma=gamma), p), theirs)


def test_noise_is_gaussian_and_independent_across_classes():
    count, sigma = 4000, 0.01
    q = serve(make_defense("noise", sigma), torch.full((count, 2), 0.5), keys=torch.arange(count))
    assert kstest((q[:, 0] - q[:, 1]) / (sigma * 2**0.5), "norm").pvalue > 1e-3


def candidates(top, classes):
    members = torch.tensor([each for each in itertools.product((0, 1), repeat=classes) if each[top]]).double()
    return members / members.sum(dim=1, keepdim=True)


@pytest.mark.parametrize("classes", [2, 5])
def test_mad_chooses_the_set_that_turns_the_autograd_gradient_most(classes):
    head, features, p = nn.Linear(6, classes).double(), normal(12, 6, seed=1), rows(12, classes)
    head.load_state_dict({"weight": normal(classes, 6, seed=2), "bias": normal(classes, seed=3)})

    def direction(row, target):
        parts = torch.autograd.grad(cross_entropy(head(row), target), list(head.parameters()))
        gradient = torch.cat([part.flatten() for part in parts])
        return gradient / gradient.norm()

    surrogate = head(features).softmax(dim=1).detach()
    chosen = mad_targets(p, surrogate, p.argmax(dim=1))
    for row, clean, s, target in zip(features, p, surrogate, chosen, strict=True):
        options = candidates(int(clean.argmax()), classes)
        turns = torch.stack([(direction(row, y) - direction(row, clean)).square().sum() for y in options])
        assert torch.allclose(turns, 2 - 2 * cosine_similarity(s - options, s - clean))
        assert turns[(options == target).all(dim=1)].item() == pytest.approx(turns.max().item())


def test_mads_search_among_many_classes_comes_close_to_trying_every_set():
    p = rows(200, 13).roll(1, dims=1)
    s = (p.log() + 2 * normal(200, 13, seed=1)).softmax(dim=1)
    options = [candidates(top, 13) for top in range(13)]
    top = p.argmax(dim=1)

    def cosine(row, y):
        return cosine_similarity(s[row] - y, (s - p)[row][None], eps=1e-100)

    found = mad_targets(p, s, top)
    excess = torch.cat([cosine(row, found[row]) - cosine(row, options[top[row]]).min() for row in range(200)])
    assert (excess < 1e-6).double().mean() > 0.97
    assert excess.max() < 0.01


def test_mad_stops_at_its_target_or_at_epsilon():
    p, s = rows(50, 5), normal(50, 5, seed=1).softmax(dim=1)
    target, q = mad_targets(p, s, p.argmax(dim=1)), serve(make_defense("mad", 1), p, surrogate=s)
    whole, moved, left = ((a - b).abs().sum(dim=1) for a, b in ((target, p), (q, p), (target, q)))
    assert whole.min() < 1 < whole.max()
    assert torch.allclose(moved, whole.clamp(max=1))
    assert torch.allclose(moved + left, whole)


def modelguard_program(p, epsilon):
    """Over q and u, where u ≥ |q − p|."""
    classes, top = len(p), p.argmax()
    eye, ones, zeros = np.eye(classes), np.ones((1, classes)), np.zeros((1, classes))
    leads = np.delete(eye - eye[top], top, axis=0)
    return linprog(
        np.r_[np.log(p + 1e-6), zeros[0]],
        A_ub=np.block([[eye, -eye], [-eye, -eye], [zeros, ones], [leads, 0 * leads]]),
        b_ub=np.r_[p, -p, epsilon, np.full(classes - 1, -1e-4)],
        A_eq=np.c_[ones, zeros],
        b_eq=[1],
        options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
    )


@pytest.mark.parametrize("epsilon", [1e-5, 0.1, 0.5, 1, 1.7, 2])
@pytest.mark.parametrize("classes", [2, 3, 10, 100])
def test_modelguard_reaches_the_optimum_of_its_linear_program(classes, epsilon):
    tied = (normal(4, classes, seed=1).round() * torch.arange(4)[:, None]).softmax(dim=1)
    p = torch.cat([rows(8, classes), tied])
    for clean, q in zip(p.numpy(), serve(make_defense("modelguard-w", epsilon), p).numpy(), strict=True):
        program = modelguard_program(clean, epsilon)
        if program.status == 2:  # infeasible
            assert q == pytest.approx(clean)
            continue
        assert q @ np.log(clean + 1e-6) == pytest.approx(program.fun, abs=1e-7)
        assert np.abs(q - clean).sum() <= epsilon + 1e-8
        assert (q[clean.argmax()] - np.delete(q, clean.argmax()) >= 1e-4 - 1e-10).all()
