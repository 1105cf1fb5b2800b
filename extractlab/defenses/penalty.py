"""The ADS penalty: how much serving each class would hurt a proxy of the attacker's student."""

import copy
import math
import warnings
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, jvp
from torch.nn.functional import cross_entropy

from extractlab.defenses.signals import Signal
from extractlab.errors import InputError
from extractlab.models.architectures.mlp import is_plain, lean_forward
from extractlab.models.inference import as_input, chunk_rows, outputs
from extractlab.models.placement import DeviceCopies
from extractlab.rows.numbers import Standardise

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
    takes_gpu: bool = False  # large clones run on this process's GPU, even for rows on the CPU

    def for_workers(self) -> "Penalty":
        """The penalty with its clones moved to the CPU, where any worker can receive them and use its GPU."""
        return Penalty(self.plus.cpu(), self.minus.cpu(), self.epsilon, takes_gpu=True)

    @cached_property
    def _copies(self) -> tuple[DeviceCopies, DeviceCopies]:
        return DeviceCopies(), DeviceCopies()

    def _outputs(self, x: Tensor) -> list[Tensor]:
        pairs = zip(self._copies, (self.plus, self.minus), strict=True)
        return [outputs(*copies.placed(clone, x, self.takes_gpu)).to(x.device) for copies, clone in pairs]

    def __call__(self, x: Tensor) -> Tensor:
        """Equation 3: (n, d) -> (n, K) float64, on the device of `x`."""
        return self.with_surrogate(x)[0]

    def signals(self, x: Tensor, needs: frozenset[Signal]) -> tuple[Tensor | None, Tensor | None]:
        """The penalty and the surrogate, each at the least cost that `needs` allow."""
        if "surrogate" in needs:
            return self.with_surrogate(x)
        return self.up_to_a_shift(x) if "penalty" in needs else None, None

    @torch.no_grad()
    def up_to_a_shift(self, x: Tensor) -> Tensor:
        """The penalty plus some number for each row. That is cheaper, and no served answer depends on it."""
        match (*self.plus.children(), *self.minus.children()):
            case (Standardise() as standardise, nn.Sequential() as plus, _, nn.Sequential() as minus) if (
                is_plain(plus)
            ):
                # The clones differ only in their parameters, so they standardise alike.
                rows = standardise(x.to(standardise.centre.device))
                up, down = (lean_forward(chain, rows).to(x.device, torch.float64) for chain in (plus, minus))
            case _:
                up, down = self._outputs(x)
        return up.sub_(down).div_(2 * self.epsilon)

    def with_surrogate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The penalty, and the probabilities of the proxy, which lies midway between its clones."""
        up, down = (each.log_softmax(dim=1) for each in self._outputs(x))
        return (up - down) / (2 * self.epsilon), ((up + down) / 2).softmax(dim=1)


@dataclass(frozen=True)
class StepFit:
    """How the finite difference at one step compares with the exact derivative, over the reference rows."""

    epsilon: float
    relative_error: float  # the norm of their difference over the norm of the exact one
    cosine: float
    magnitude_ratio: float  # of their norms


@dataclass(frozen=True)
class Calibration:
    """The penalty at the chosen step, and how every step that was tried fared (appendix B)."""

    penalty: Penalty
    relative_error: float
    gradient_norm: float
    curve: tuple[StepFit, ...]

    def to_json(self) -> dict[str, Any]:
        """The chosen step's `StepFit` fields, `gradient_norm`, and `curve`: a `StepFit` for each step."""
        curve = [asdict(fit) for fit in self.curve]
        chosen = next(fit for fit in curve if fit["epsilon"] == self.penalty.epsilon)
        return chosen | {"gradient_norm": self.gradient_norm, "curve": curve}


def calibrate(
    proxy: nn.Module, holdout: Tensor, victim_logits: Tensor, epsilon: float | None = None
) -> Calibration:
    """Build the penalty from rows, (n, d), that did not train the proxy, and the victim's logits on them.

    The step is `epsilon`, or else the one with the least relative error. `proxy` is left as it is.
    """
    if epsilon is not None and not 0 < epsilon < math.inf:
        raise InputError(
            f"epsilon must be a finite number above 0, not {epsilon}. Leave it out to calibrate."
        )
    proxy = copy.deepcopy(proxy).eval().requires_grad_(False)
    _check_holdout(proxy, holdout, victim_logits)
    direction = holdout_gradient(proxy, holdout, victim_logits)
    gradient_norm = math.hypot(*(float(part.double().norm()) for part in direction.values()))
    reference = holdout[: min(CALIBRATION_ROWS, chunk_rows(holdout))]
    exact = exact_penalty(proxy, direction, reference)

    def at(step: float) -> Penalty:
        return Penalty(_moved(proxy, direction, step), _moved(proxy, direction, -step), step)

    steps = sorted({*EPSILON_GRID, epsilon} if epsilon else EPSILON_GRID)
    fits = (_fit(step, at(step)(reference), exact) for step in steps)
    curve = tuple(fit for fit in fits if math.isfinite(fit.relative_error))
    allowed = [fit for fit in curve if epsilon in (None, fit.epsilon)]
    if not allowed:
        raise InputError(
            "The penalty is not finite. Look for NaN or extreme values in the holdout rows and in the "
            "victim's logits, and leave epsilon out to calibrate it."
        )
    best = min(allowed, key=lambda fit: fit.relative_error)
    return Calibration(at(best.epsilon), best.relative_error, gradient_norm, curve)


@torch.enable_grad()  # `torch.func.grad` would take a second to import PyTorch's compiler
def holdout_gradient(proxy: nn.Module, x: Tensor, victim_logits: Tensor) -> Parameters:
    """The gradient of the mean KL(victim ‖ proxy) over `x`, for each of the proxy's parameters."""
    parameters = {name: each.detach().requires_grad_() for name, each in proxy.named_parameters()}
    for each in parameters.values():
        each.grad = torch.zeros_like(each)
    for rows, logits in zip(x.split(chunk_rows(x)), victim_logits.split(chunk_rows(x)), strict=True):
        predicted = functional_call(proxy, parameters, (as_input(proxy, rows),)).double()
        loss = cross_entropy(predicted, logits.to(predicted).softmax(dim=1), reduction="sum") / len(x)
        loss.backward(inputs=list(parameters.values()))
    return {name: each.grad for name, each in parameters.items() if each.grad is not None}


def exact_penalty(proxy: nn.Module, direction: Parameters, x: Tensor) -> Tensor:
    """What equation 3 approximates: the derivative of the proxy's log-probabilities along `direction`."""

    def log_probabilities(parameters: Parameters) -> Tensor:
        return functional_call(proxy, parameters, (as_input(proxy, x),)).double().log_softmax(dim=1)

    # On first use, forward-mode differentiation warns about PyTorch's own use of TorchScript.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return jvp(log_probabilities, (dict(proxy.named_parameters()),), (direction,))[1].to(x.device)


def _check_holdout(proxy: nn.Module, holdout: Tensor, victim_logits: Tensor) -> None:
    if not len(holdout):
        raise InputError("The proxy's holdout has no rows. Give it some that did not train the proxy.")
    expected = (len(holdout), outputs(proxy, holdout[:1]).shape[1])
    if victim_logits.shape != expected:
        raise InputError(
            f"The victim's logits must have a row for each holdout row and a column for each of the "
            f"proxy's classes, {expected}, not {tuple(victim_logits.shape)}."
        )


def _fit(epsilon: float, estimate: Tensor, exact: Tensor) -> StepFit:
    # A norm is zero only if the proxy already matches the victim, or the step is lost in rounding.
    size, estimated = float(exact.norm()) or 1.0, float(estimate.norm())
    cosine = float((estimate * exact).sum()) / (size * (estimated or 1.0))
    return StepFit(epsilon, float((estimate - exact).norm()) / size, cosine, estimated / size)


def _moved(proxy: nn.Module, direction: Parameters, step: float) -> nn.Module:
    """A clone with its parameters moved. Buffers, such as batch-norm statistics, stay as they are."""
    clone = copy.deepcopy(proxy)
    for name, parameter in clone.named_parameters():
        parameter.add_(direction[name], alpha=step)
    return clone
