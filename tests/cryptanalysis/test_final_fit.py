"""Fitting all of a copy's weights to points of the victim's boundary."""

from dataclasses import replace

import torch

from extractlab.attacks.cryptanalysis.arrays import Draws
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.prefix import BIAS
from extractlab.attacks.cryptanalysis.reconstruction.fit import (
    BoundaryFitter,
    FitPoints,
    _anchored,
    _Linearised,
    _masks,
    residuals,
)
from extractlab.attacks.cryptanalysis.reconstruction.network import CandidateCopy, SubspaceNetwork
from extractlab.attacks.cryptanalysis.settings import FitSettings
from extractlab.attacks.cryptanalysis.workers import Workers
from extractlab.attacks.gauss_newton.jacobian import PullJacobian
from extractlab.models.architectures.synthetic import balanced

FRAME, BASIS = Frame.around(8, None, None), torch.eye(8, dtype=torch.float64)


def imported(widths):
    return SubspaceNetwork.imported(balanced(widths, 0).requires_grad_(False), FRAME, BASIS)


def boundary(network, count):
    points = CandidateCopy(network, FRAME, BASIS).boundary(count, (1.0, 3.0), Draws(1))
    return FitPoints(points.point, points.classes, torch.full_like(points.point[:, 0], 1e-13))


def test_holding_a_few_weights_still_removes_every_symmetry_and_nothing_else():
    network = imported((8, 6, 5, 3))
    points, every = boundary(network, 2000), _masks(network, None)

    def size_and_rank(masks):
        system = _Linearised(network, points, torch.ones_like(points.error), masks)
        values = torch.linalg.eigvalsh(PullJacobian(system.parts, system.masks).gram())
        return len(values), int((values > 1e-12 * values[-1]).sum())

    size, rank = size_and_rank(every)
    assert size - rank == 6 + 5 + 6 + 1  # the neurons' scales, and the logits' shift and scale
    assert size_and_rank(_anchored(every, network, points)) == (rank, rank)


def test_corrections_let_a_fit_follow_a_curved_valley_faster():
    """The second layer's neurons are nearly always on, so the next layer nearly undoes a mixing of them."""
    first, second, head = imported((8, 8, 8, 3)).layers
    values = SubspaceNetwork((first, second), (0,), 0.0).logits(Draws(2).normal(1000, 8))
    lift = 2.5 * values.std(0) / BIAS
    second[:, -1] += lift
    head[:, -1] -= head[:, :-1] @ lift
    true, mixing = SubspaceNetwork((first, second, head), (0, 0), 0.0), BASIS + 0.1 * Draws(3).normal(8, 8)
    undone = torch.cat([head[:, :-1] @ mixing.inverse(), head[:, -1:]], 1)
    start, points = replace(true, layers=(first, mixing @ second, undone)), boundary(true, 600)

    def miss(settings):
        fitted = BoundaryFitter(settings, None, Workers.here(), lambda _: None).fit(start, points, 6, 0)
        return float(residuals(fitted, points).abs().median())

    assert miss(FitSettings()) < miss(FitSettings(corrections=0)) / 2
