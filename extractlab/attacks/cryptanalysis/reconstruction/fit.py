"""Fitting all weights at once to boundary points, by Levenberg–Marquardt with Cauchy weights.

A preconditioner costs far more than a step, so it is kept while it serves.
Of a large network, only the weights that geometry left in doubt are fitted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TINY, TensorTable, unit, where
from extractlab.attacks.cryptanalysis.frame import magnitude
from extractlab.attacks.cryptanalysis.prefix import with_bias
from extractlab.attacks.cryptanalysis.reconstruction.network import SubspaceNetwork, affine
from extractlab.attacks.cryptanalysis.settings import FitSettings
from extractlab.attacks.cryptanalysis.workers import Workers
from extractlab.attacks.gauss_newton.curvature import Preconditioner, curvature
from extractlab.attacks.gauss_newton.damping import Damping
from extractlab.attacks.gauss_newton.jacobian import PullJacobian
from extractlab.attacks.gauss_newton.solver import gauss_newton_step

ROUNDING = 1e-11  # the ridge, relative to the diagonal, that keeps the rescaling of neurons from mattering
ROUNDING_MISS = 1e-13  # residuals below this are the rounding of the copy itself


@dataclass(frozen=True)
class FitPoints(TensorTable):
    """Points on the victim's boundary to which a copy is fitted, in the subspace's coordinates."""

    point: Tensor  # (n, r)
    classes: Tensor  # (n, 2)
    error: Tensor  # (n,) relative to the point's magnitude


def residuals(network: SubspaceNetwork, fit_points: FitPoints) -> Tensor:
    """How far the copy's boundary passes from each point, relative to the point's magnitude."""
    distance = network.trace(fit_points.point, fit_points.classes).distance() / magnitude(fit_points.point)
    return distance.nan_to_num(10.0).clamp(-10, 10)


def doubtful_weights(
    network: SubspaceNetwork, errors: Sequence[Tensor], at: FitPoints, settings: FitSettings
) -> tuple[Tensor, ...]:
    """For each hidden layer, the weights to fit: a block of those whose `errors` move the boundary most."""
    effects = [
        (error[: len(own)] > settings.sure_error) * error[: len(own)] ** 2 * own
        for error, own in zip(errors, _sensitivities(network, at), strict=False)
    ]
    ranked = (
        torch.cat([*(effect.flatten() for effect in effects), at.error.new_zeros(1)])
        .sort(descending=True)
        .values
    )
    room = max(settings.block // 2, settings.block - network.layers[-1].numel() - 1)
    return tuple(effect > ranked[min(room, len(ranked) - 1)] for effect in effects)


def count_weights(network: SubspaceNetwork, chosen: Sequence[Tensor] | None) -> int:
    """How many weights are fitted: the output layer's, and the `chosen` or all of the hidden layers'."""
    return sum(int(mask.sum()) for mask in _masks(network, chosen))


def _masks(network: SubspaceNetwork, chosen: Sequence[Tensor] | None) -> list[Tensor]:
    layers = zip(network.layers, network.free_rows(), strict=True)
    every = [torch.ones_like(layer[:rows], dtype=torch.bool) for layer, rows in layers]
    return every if chosen is None else [*chosen, every[-1]]


def _sensitivities(network: SubspaceNetwork, at: FitPoints) -> list[Tensor]:
    """For each weight of each layer, the sum over the points of its squared effect on their residuals."""
    system = _Linearised(network, at, torch.ones_like(at.error), _masks(network, None))
    return [pull.T**2 @ inputs**2 for pull, inputs in system.parts]


def _anchored(masks: list[Tensor], network: SubspaceNetwork, fit_points: FitPoints) -> list[Tensor]:
    """The masks without one weight for each change that leaves all labels as they are.

    Those are the scale of each neuron, and the shift and scale of the logits. They turn as the weights move,
    which would spoil the preconditioner after one step. A scale is held by the weight that the points show
    best, since another may be only a guess.
    """
    *hidden, output = (mask.clone() for mask in masks)
    shown = _sensitivities(network, fit_points)
    for mask, layer, own in zip(hidden, network.layers, shown, strict=False):
        whole = where(mask.all(1))
        mask[whole, (layer[whole] ** 2 * own[whole]).argmax(1)] = False
    head, own = network.layers[-1], shown[len(hidden)]
    commonest = own[:, -1].argmax()
    output[commonest] = False
    output.view(-1)[((head - head[commonest]) ** 2 * own).argmax()] = False
    return [*hidden, output]


class BoundaryFitter:
    """Fits one network again and again as points are added, keeping its preconditioner."""

    def __init__(
        self,
        settings: FitSettings,
        chosen: Sequence[Tensor] | None,
        workers: Workers,
        progress: Callable[[str], None],
    ) -> None:
        """`chosen` says which weights of each hidden layer to fit, if not all."""
        self.settings, self._chosen, self._workers, self._progress = settings, chosen, workers, progress
        self._inverse: Preconditioner | None = None
        self._weights, self._masks = 0, list[Tensor]()  # for which that was made
        self._work = 0  # of all its factorisations: points times weights squared

    @property
    def is_spent(self) -> bool:
        """Whether another factorisation would take longer than the fit is worth."""
        return self._work > self.settings.most_work

    @property
    def _is_dense(self) -> bool:
        return self._weights <= self.settings.most_dense + 1  # with a Leaky ReLU's slope

    def fit(
        self, network: SubspaceNetwork, fit_points: FitPoints, steps: int, newest: int
    ) -> SubspaceNetwork:
        """Fit the network to the points in at most `steps` steps.

        The Cauchy scale starts above nearly all residuals, and above half of those of the `newest` points, so
        that a region with a wrong weight can pull it right. It then shrinks, so that points which no weight
        can explain stop mattering.
        """
        misses, floor = (
            residuals(network, fit_points).abs(),
            3 * float(fit_points.error.median()) + ROUNDING_MISS,
        )
        scale = max(float(misses.quantile(0.98)), float(misses[-max(newest, 1) :].median()))
        damping = Damping(10.0, least=0.01, growth=10, shrinking=4, tries=4)
        start, first_misses, idle = network, misses, 0
        patience = 2 if self._chosen is None else 1  # steps in a row without gain, after which the fit ends
        weights = count_weights(network, self._chosen)
        if self._weights != weights + bool(network.slope):
            self._inverse, self._weights = None, weights + bool(network.slope)
        for _ in range(steps):
            self._progress(
                f"Fitting {weights:,} weights to {len(misses):,} boundary points, "
                f"now {float(misses.median()):.0e} off"
            )
            if self._inverse is None:
                if self.is_spent:
                    break
                self._masks = _masks(network, self._chosen)
                if misses.median() < self.settings.anchored_below:
                    self._masks = _anchored(self._masks, network, fit_points)
            cost, gain = _cost(misses, (3 * fit_points.error).clamp_min(scale)), 0.0
            attempt = partial(self._attempt, _MovedNetwork(network, misses), fit_points, scale)
            trial, trial_cost = damping.step(attempt, cost)
            if trial_cost < cost:
                network, misses, gain = trial.network, trial.misses, 1 - trial_cost / cost
            if (misses > floor).double().mean() < self.settings.left_off:
                break
            bulk, most = float(misses.median()), float(misses.quantile(0.98))
            stale = not trial.converged and self._is_dense and gain < 0.5 and bulk > floor
            # Far from the solution every step changes the equations, so old factors are not worth trying.
            if stale or bulk > self.settings.far_miss or not self._is_dense:
                self._inverse = None
            # While the points far out are still being pulled in, the scale waits for them.
            cooled = max(
                3 * bulk,
                float(misses.quantile(self.settings.bulk)),
                min(scale / self.settings.cooling, most) if gain < 0.3 else scale / self.settings.cooling,
            )
            idle = idle + 1 if gain < 0.05 and not stale and cooled > scale / 1.5 else 0
            if scale < floor or idle >= patience:
                break
            scale = min(scale, cooled)
        # Points that no weight can reach may have cost more precision than the steps won back.
        scales = (3 * fit_points.error).clamp_min(
            min(scale, 3 * float(first_misses.quantile(self.settings.bulk)))
        )
        return network if _cost(misses, scales) <= _cost(first_misses, scales) else start

    def _attempt(
        self, start: "_MovedNetwork", fit_points: FitPoints, scale: float, damping: float
    ) -> tuple["_MovedNetwork", float]:
        """The best network of one step and its corrections, and its cost.

        The cost has long valleys that curve, since one layer can undo a change of another to first order. A
        long step along one leaves its floor, and only the steps back to the floor show what it has gained.
        """
        settings, trial, trials = self.settings, start, list[tuple[_MovedNetwork, float]]()
        scales = (3 * fit_points.error).clamp_min(scale)
        iterations = settings.gradient_steps if self._is_dense else settings.large_gradient_steps
        for _ in range(1 + settings.corrections):
            own = scales.clamp_min(float(trial.misses.quantile(settings.bulk))) if trials else scales
            # Scaled so that the best points weigh 1 at any Cauchy scale, which keeps old factors valid.
            weight = own.min() / torch.hypot(own, trial.misses)
            system = _Linearised(trial.network, fit_points, weight, self._masks)
            jacobian = PullJacobian(system.parts, system.masks, self._workers.compute)
            ridge = damping * float(own.min()) ** 2 + ROUNDING * jacobian.diagonal
            if self._inverse is None:
                self._inverse = curvature(jacobian, settings.most_dense + 1).inverse(ridge)
                self._work += self._is_dense * len(fit_points) * len(ridge) ** 2
            most = round(settings.correcting_share * iterations) if trials else iterations
            step, converged = gauss_newton_step(
                jacobian, system.residual, ridge, self._inverse, most, settings.step_accuracy
            )
            moved = system.moved(step)
            trial = _MovedNetwork(
                moved, residuals(moved, fit_points).abs(), trial.converged if trials else converged
            )
            trials.append((trial, _cost(trial.misses, scales)))
            unforeseen = trial.misses - ((system.residual + jacobian.times(step)) / weight).abs()
            if unforeseen.abs().median() < settings.straight_below * trial.misses.median() or (
                trials[-1][1] < settings.good_step * _cost(start.misses, scales)
            ):
                break
        return min(trials, key=lambda each: each[1])


@dataclass(frozen=True)
class _MovedNetwork:
    network: SubspaceNetwork
    misses: Tensor  # (n,)
    converged: bool = True  # the solver did, for the step that led here


def _cost(misses: Tensor, scales: Tensor) -> float:
    return float((misses / scales).square().log1p().mean()) + TINY


class _Linearised:
    """The weighted Jacobian of the residuals. A layer's part is, per point, its pull times its input."""

    def __init__(
        self, network: SubspaceNetwork, fit_points: FitPoints, root_weight: Tensor, masks: list[Tensor]
    ) -> None:
        self.network = network
        trace = network.trace(fit_points.point, fit_points.classes)
        size, distance = magnitude(fit_points.point), trace.distance().nan_to_num(0.0)
        usable = distance.abs() < 10 * size
        distance = torch.where(usable, distance, 0.0)
        self.residual = root_weight * distance / size
        factor = torch.where(usable, root_weight / (size * trace.gradient.norm(dim=1)), 0.0).nan_to_num(
            0.0, 0.0
        )
        # Inputs are taken on the copy's boundary. That adds the derivative of 1/‖∇g‖, without which
        # shrinking the output layer to zero would look like a perfect step.
        inputs = fit_points.point - distance[:, None] * unit(trace.gradient)
        self.parts = [(factor[:, None] * trace.pulls[0], with_bias(inputs))]
        by_slope = torch.zeros_like(factor)
        for depth, gain in enumerate(trace.gains):
            values = affine(inputs, network.layers[depth])
            by_slope += (trace.output_pulls[depth] * values * (gain < 1)).sum(1)
            inputs = values * gain
            self.parts.append((factor[:, None] * trace.pulls[depth + 1], with_bias(inputs)))
        self.parts = [
            (pull[:, :rows], x) for (pull, x), rows in zip(self.parts, network.free_rows(), strict=True)
        ]
        if network.slope:
            self.parts.append(((factor * by_slope)[:, None], torch.ones_like(factor)[:, None]))
            masks = [*masks, torch.ones_like(masks[-1][:1, :1])]
        self.masks = masks
        self.places = [where(mask.flatten()) for mask in masks]  # of the fitted weights, in each part

    def moved(self, step: Tensor) -> SubspaceNetwork:
        changes = step.split([len(places) for places in self.places])
        layers = tuple(
            layer.flatten().index_put((places,), layer.flatten()[places] + change).view(layer.shape)
            for layer, places, change in zip(self.network.layers, self.places, changes, strict=False)
        )
        slope = (
            min(max(self.network.slope + float(changes[-1]), 1e-6), 1 - 1e-6) if self.network.slope else 0.0
        )
        return replace(self.network, layers=layers, slope=slope)
