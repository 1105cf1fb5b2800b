"""Levenberg–Marquardt in float64. Once a student has the victim's units, a few steps make it exact."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from extractlab.attacks.damping import Damping
from extractlab.attacks.fitting.student.answers import Logits
from extractlab.attacks.fitting.student.network import Network
from extractlab.attacks.fitting.student.pruning import logit_gradients

BATCH_VALUES = 2**23
MOST_MATRICES, MOST_STEPS = 8, 30  # a matrix takes a hundred times as long as a step, so it serves for many
LEAST_GAIN = 0.6  # a matrix that leaves more of the error than this shows that the units are not yet right
QUICKLY_SOLVED = 1500  # weights, for which a matrix takes less time than a hundred steps of descent
PATIENT_MATRICES, PATIENT_GAIN = 40, 0.98
ROUNDING = 3e-15  # an error that no step can lower


def polished(network: Network, answers: Logits) -> Network:
    """A dense network in float64, after as many steps as gain much. The `answers` hold no served 0."""
    network, damping = (
        network.to(torch.float64),
        Damping(1e-6, least=1e-13, growth=100, shrinking=30, tries=3),
    )
    error = float(answers.error(network(answers.x)))
    # A smooth network's valleys are long and curved.
    patient = network.parameters < QUICKLY_SOLVED and network.activation.smooth
    for _ in range(PATIENT_MATRICES if patient else MOST_MATRICES):
        before = error
        network, error = _with_one_matrix(network, error, answers, damping)
        if error <= ROUNDING or error > (PATIENT_GAIN if patient else LEAST_GAIN) * before:
            break
    return network


def _with_one_matrix(
    start: Network, before: float, answers: Logits, damping: Damping
) -> tuple[Network, float]:
    """The network and its error after all the steps that the normal matrix at `start` is good for."""
    lengths = answers.residuals(start(answers.x)).norm(dim=1, keepdim=True)
    weights = (lengths / (10 * lengths.median() + 1e-300)).clamp(min=1).rsqrt()  # rows far off count less
    normal = _normal_matrix(start, answers.x, weights)
    scale = (normal.diagonal() + 1e-6 * normal.diagonal().mean()).sqrt()
    diagonal = normal.div_(scale).div_(scale[:, None]).diagonal().clone()

    def attempt(ridge: float) -> tuple[Network, float]:
        network, error = start, before
        normal.diagonal().copy_(diagonal + ridge)
        factor, failed = torch.linalg.cholesky_ex(normal)
        for _ in range(0 if failed else MOST_STEPS):
            moved = _stepped(network, answers, weights, factor, scale)
            if not (after := float(answers.error(moved(answers.x)))) < 0.99 * error:
                break
            network, error = moved, after
        return network, error

    return damping.step(attempt, before)


@torch.enable_grad()
def _stepped(network: Network, answers: Logits, weights: Tensor, factor: Tensor, scale: Tensor) -> Network:
    """The network after one step, given the Cholesky `factor` of the normal matrix in units of `scale`."""
    network = network.with_matrices([each.detach().requires_grad_() for each in network.matrices])
    loss = (weights * answers.residuals(network(answers.x))).square().sum() / 2
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, network.matrices)])
    half = torch.linalg.solve_triangular(factor, (gradient / scale)[:, None], upper=False)
    step = torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0] / scale
    parts = zip(network.matrices, step.split([each.numel() for each in network.matrices]), strict=True)
    return network.with_matrices([matrix.detach() - part.view_as(matrix) for matrix, part in parts])


def _normal_matrix(network: Network, x: Tensor, weights: Tensor) -> Tensor:
    """The lower triangle of JᵀJ, (P, P), for the points `x`, (n, d), with these `weights`, (n, 1).

    A row's Jacobian for a layer is its input times the logits' gradients. Summing over the logits first makes
    the products K times cheaper than forming J.
    """
    sizes, total = [each.numel() for each in network.matrices], network.parameters
    normal = weights.new_zeros(total, total)
    blocks = [each.split(sizes, dim=1) for each in normal.split(sizes)]
    rows = max(64, BATCH_VALUES // max(max(layer.shape) for layer in network.layers) ** 2)
    for part, weight in zip(x.split(rows), weights.split(rows), strict=True):
        (inputs, values), slopes = network.trace(part), logit_gradients(network, part)
        inputs = [pad(each, (0, 1), value=1.0) * weight for each in inputs]
        if network.leak is not None:  # it is like a layer with one input and one output
            above = zip(slopes[1:], network.layers[1:], values, strict=False)
            by_leak = [g @ (z.clamp(max=0) @ layer[:-1])[:, :, None] for g, layer, z in above]
            inputs, slopes = [*inputs, weight], [*slopes, torch.stack(by_leak).sum(dim=0)]
        for first, (a, g) in enumerate(zip(inputs, slopes, strict=True)):
            for second in range(first):
                b, h = inputs[second], slopes[second]
                block = (a[:, :, None] * b[:, None]).flatten(1).T @ (g.mT @ h).flatten(1)
                block = block.view(a.shape[1], b.shape[1], g.shape[2], h.shape[2]).permute(0, 2, 1, 3)
                blocks[first][second].add_(block.reshape(sizes[first], sizes[second]))
            blocks[first][first].add_(_diagonal_block(a, g))
    return normal


def _diagonal_block(a: Tensor, g: Tensor) -> Tensor:
    """A layer's own block of JᵀJ. Its symmetry in inputs and in units saves three quarters of the work."""
    (i, j, inputs), (k, m, units) = _pairs(a.shape[1], a.device), _pairs(g.shape[2], a.device)
    block = (a[:, i] * a[:, j]).T @ (g.mT @ g)[:, k, m]
    return block[inputs[:, None, :, None], units[None, :, None, :]].flatten(0, 1).flatten(1)


def _pairs(size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Both indices of each unordered pair, and the place of each pair among them, (size, size)."""
    first, second = torch.tril_indices(size, size, device=device)
    places = first.new_zeros(size, size)
    places[first, second] = places[second, first] = torch.arange(len(first), device=device)
    return first, second, places
