"""Points on a student's own decision boundary. Finding them costs no query."""

import torch
from torch import Tensor

from extractlab.attacks.fitting.student.network import Network

DRAWS_PER_PAIR = 4  # with two classes, half of the draws have the same label at both ends
FEWEST_DRAWN = 512  # points among which the ends are chosen, so that rare classes occur


def pairs_across(labels: Tensor, count: int, source: torch.Generator) -> Tensor:
    """Up to `count` pairs of indices into `labels`, (n,), as (2, pairs). Each class is as often an end."""
    labels = labels.cpu()
    weights = 1 / labels.bincount()[labels].double()
    draws = 2 * DRAWS_PER_PAIR * max(1, count)
    ends = torch.multinomial(weights, draws, replacement=True, generator=source).view(2, -1)
    return ends[:, labels[ends[0]] != labels[ends[1]]][:, :count]


def least_sure(logits: Tensor, count: int) -> Tensor:
    """The indices of the `count` rows of `logits`, (n, K), whose top two classes are closest."""
    top = logits.topk(2).values
    return (top[:, 1] - top[:, 0]).topk(count).indices


def near_boundary(network: Network, x: Tensor, count: int, steps: int, source: torch.Generator) -> Tensor:
    """Up to `count` points near which the label changes, by bisection between rows of `x`, (n, d)."""
    labels = network(x).argmax(dim=1)
    first, second = pairs_across(labels, count, source)
    near, far, wanted = x[first], x[second], labels[first]
    for _ in range(steps if len(near) else 0):
        middle = (near + far) / 2
        same = (network(middle).argmax(dim=1) == wanted)[:, None]
        near, far = torch.where(same, middle, near), torch.where(same, far, middle)
    return (near + far) / 2


@torch.enable_grad()
def onto_boundary(network: Network, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For points near the boundary, (n, d): where the top two logits are level, the step that puts the first
    ahead by 1, and its class.
    """
    x = x.clone().requires_grad_()
    top = network(x).topk(2)
    margin = (top.values[:, 0] - top.values[:, 1]).to(x)
    (normal,) = torch.autograd.grad(margin.sum(), x)
    step = normal / normal.square().sum(dim=1, keepdim=True).clamp(min=1e-4)  # a flat student has no normal
    return (x - margin[:, None] * step).detach(), step, top.indices[:, 0]
