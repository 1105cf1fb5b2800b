"""The simple rivals of ADS-C. Each maps n rows to (n, K) float64 rows that sum to one."""

import math

import torch
from torch import Tensor

from extractlab.defenses.hashing import uniforms

# Keeps the logit of 0 and 1 finite. The Adversarial Robustness Toolbox clips at the same value.
REVERSE_SIGMOID_CLIP = 1e-9


def rounding(probabilities: Tensor, decimals: int) -> Tensor:
    return _normalised(probabilities.round(decimals=decimals))


def top_k_log_probabilities(logits: Tensor, k: int) -> Tensor:
    """Among tied classes the first are kept, as argmax does."""
    dropped = logits.argsort(dim=1, descending=True, stable=True)[:, k:]
    return logits.scatter(1, dropped, -math.inf).log_softmax(dim=1)


def noise(probabilities: Tensor, keys: Tensor, sigma: float) -> Tensor:
    """Gaussian noise drawn from each row's key, (n,), so that repeating a query cannot average it away."""
    draws = torch.special.ndtri(uniforms(keys, "noise", probabilities.shape[1]))
    return _normalised((probabilities + sigma * draws).clamp(min=0))


def reverse_sigmoid(probabilities: Tensor, beta: float, gamma: float) -> Tensor:
    """Lee et al. 2019."""
    shift = beta * ((gamma * probabilities.logit(eps=REVERSE_SIGMOID_CLIP)).sigmoid() - 0.5)
    return _normalised((probabilities - shift).clamp(0, 1))


def _normalised(weights: Tensor) -> Tensor:
    """A row of which nothing is left says nothing, so it becomes uniform."""
    total = weights.sum(dim=1, keepdim=True)
    return torch.where(total > 0, weights / total, 1 / weights.shape[1])
