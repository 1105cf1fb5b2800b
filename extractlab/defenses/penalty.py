"""The ADS penalty: how much serving each class would hurt a proxy of the attacker's student."""

import copy
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, jvp
from torch.nn.functional import cross_entropy

from extractlab.data.dataset import Dataset
from extractlab.models.mlp import student_network
from extractlab.models.training import Recipe, one_thread, train
from extractlab.seeds import derive_seed

Parameters = dict[str, Tensor]

# Half-decades from 1e-7 to 1e-1. Smaller steps drown in rounding, and larger ones leave the linear regime.
EPSILON_GRID = tuple(10 ** (exponent / 2) for exponent in range(-14, -1))
CALIBRATION_ROWS = 512


@dataclass(frozen=True)
class Penalty:
    """Two frozen clones of the proxy, a step `epsilon` up and down the gradient of its holdout loss."""

    plus: nn.Module
    minus: nn.Module
    epsilon: float

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """Equation 3: (n, d) -> (n, K) float64."""
        up, down = (clone(x).double().log_softmax(dim=1) for clone in (self.plus, self.minus))
        return (up - down) / (2 * self.epsilon)


@dataclass(frozen=True)
class Calibration:
    """The penalty whose step best matches the exact directional derivative."""

    penalty: Penalty
    relative_error: float


@one_thread()
def train_proxy(data: Dataset, classes: int, seed: int) -> nn.Module:
    """A stand-in for the attacker's student. Float64, so that a row's penalty is the same in any batch."""
    seed = derive_seed(seed, "proxy")
    proxy = student_network(data.x, classes, seed, torch.float64)
    train(proxy, data.x, data.y, Recipe.for_rows(len(data)), seed)
    return proxy


def calibrate(proxy: nn.Module, holdout: Tensor, victim_logits: Tensor) -> Calibration:
    """Build the penalty from rows, (n, d), that did not train the proxy, and the victim's logits on them."""
    proxy = copy.deepcopy(proxy).eval().requires_grad_(False)
    direction = holdout_gradient(proxy, holdout, victim_logits)
    reference = holdout[:CALIBRATION_ROWS]
    exact = exact_penalty(proxy, direction, reference)
    size = float(exact.norm()) or 1.0  # zero only if the proxy already matches the victim

    def at(epsilon: float) -> Calibration:
        penalty = Penalty(_moved(proxy, direction, epsilon), _moved(proxy, direction, -epsilon), epsilon)
        return Calibration(penalty, float((penalty(reference) - exact).norm()) / size)

    return min(map(at, EPSILON_GRID), key=lambda calibration: calibration.relative_error)


def holdout_gradient(proxy: nn.Module, x: Tensor, victim_logits: Tensor) -> Parameters:
    """The gradient of the mean KL(victim ‖ proxy) over `x`, for each of the proxy's parameters."""

    def loss(parameters: Parameters) -> Tensor:
        return cross_entropy(functional_call(proxy, parameters, (x,)).double(), victim_logits.softmax(dim=1))

    gradient: Parameters = grad(loss)(dict(proxy.named_parameters()))
    return gradient


def exact_penalty(proxy: nn.Module, direction: Parameters, x: Tensor) -> Tensor:
    """What equation 3 approximates: the derivative of the proxy's log-probabilities along `direction`."""

    def log_probabilities(parameters: Parameters) -> Tensor:
        return functional_call(proxy, parameters, (x,)).log_softmax(dim=1)

    # On first use, forward-mode differentiation warns about PyTorch's own use of TorchScript.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return jvp(log_probabilities, (dict(proxy.named_parameters()),), (direction,))[1].double()


def _moved(proxy: nn.Module, direction: Parameters, step: float) -> nn.Module:
    """A clone with its parameters moved. Buffers, such as batch-norm statistics, stay as they are."""
    clone = copy.deepcopy(proxy)
    for name, parameter in clone.named_parameters():
        parameter.add_(direction[name], alpha=step)
    return clone
