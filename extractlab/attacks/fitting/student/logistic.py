"""Logistic regression by Newton's method, for labels that lie so near the boundary that descent crawls.

Such a point is in doubt between two classes only, which makes the Hessian cheap. scikit-learn's Newton solver
does not use that, and so takes several times as long.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot, pad

MOST_STEPS, MOST_HALVINGS = 30, 20
CONVERGED = 1e-2  # the share of the loss that a further step promises to gain
ROUNDING = 1e-12  # of the Hessian's largest entry: a ridge that keeps it positive definite
LEAST_DOUBT = 1e-6  # the product of two classes' probabilities, below which a point adds no curvature


def refitted(layer: Tensor, x: Tensor, labels: Tensor, penalty: float) -> Tensor:
    """From `layer`, (d + 1, K), whose last row is the bias, to the one that fits points, (n, d), best.

    The loss is the summed cross-entropy, plus half the squared weights times `penalty`. It is all float64.
    """
    x, truth = pad(x.to(layer), (0, 1), value=1.0), one_hot(labels, layer.shape[1])

    def loss(layer: Tensor) -> float:
        return float(cross_entropy(x @ layer, labels, reduction="sum") + penalty / 2 * layer.square().sum())

    layer = min((layer / 2**halvings for halvings in range(MOST_HALVINGS)), key=loss)
    for _ in range(MOST_STEPS):
        probabilities, before = (x @ layer).softmax(dim=1), loss(layer)
        gradient = x.T @ (probabilities - truth) + penalty * layer
        hessian = _hessian(x, probabilities)
        hessian.diagonal().add_(penalty + ROUNDING * hessian.max())
        by_class = torch.cholesky_solve(gradient.T.reshape(-1, 1), torch.linalg.cholesky(hessian))
        step = by_class.view(layer.T.shape).T
        tried = (layer - step / 2**halvings for halvings in range(MOST_HALVINGS))
        layer = next((each for each in tried if loss(each) < before), layer)
        if float((gradient * step).sum()) < CONVERGED * before:
            break
    return layer


def _hessian(x: Tensor, probabilities: Tensor) -> Tensor:
    """Of the cross-entropy, with the weights in the order of their classes: (K d, K d) for `x`, (n, d)."""
    classes, dim = probabilities.shape[1], x.shape[1]
    hessian = x.new_zeros(classes, dim, classes, dim)
    for first in range(classes):
        doubts = probabilities[:, first, None] * probabilities[:, :first]
        for second in (doubts > LEAST_DOUBT).any(dim=0).nonzero()[:, 0].tolist():
            (rows,) = torch.where(doubts[:, second] > LEAST_DOUBT)
            block = x[rows].T @ (doubts[rows, second, None] * x[rows])
            hessian[first, :, first] += block
            hessian[second, :, second] += block
            hessian[first, :, second] = hessian[second, :, first] = -block
    return hessian.view(classes * dim, classes * dim)
