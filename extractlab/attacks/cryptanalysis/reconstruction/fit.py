"""Fitting all weights at once to boundary points, by Levenberg–Marquardt with Cauchy weights.

Each step is solved by conjugate gradients, which never form the Jacobian. The normal equations cost
P² per point, so they are factorised only as a preconditioner, in blocks, and kept while they serve.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TINY, TensorTable, unit
from extractlab.attacks.cryptanalysis.frame import magnitude
from extractlab.attacks.cryptanalysis.prefix import with_bias
from extractlab.attacks.cryptanalysis.reconstruction.network import SubspaceNetwork, affine
from extractlab.attacks.cryptanalysis.settings import FitSettings

PANEL = 256  # rows and columns of the Jacobian per product, so that only one triangle is computed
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


class Fitter:
    """Fits one network again and again as points are added, keeping its preconditioner."""

    def __init__(self, settings: FitSettings) -> None:
        self.settings = settings
        self._factors: list[Tensor] = []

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
        scale, damping = max(float(misses.quantile(0.98)), float(misses[-max(newest, 1) :].median())), 10.0
        start, first_misses = network, misses
        if sum(map(len, self._factors)) != network.parameters() + bool(network.slope):
            self._factors = []
        for _ in range(steps):
            scales = (3 * fit_points.error).clamp_min(scale)
            # Scaled so that the best points weigh 1 at any Cauchy scale, which keeps old factors valid.
            system = _Linearised(
                network, fit_points, scales.min() / torch.hypot(scales, misses), self.settings
            )
            cost, gain, converged = _cost(misses, scales), 0.0, True
            for _ in range(5):
                ridge = damping * float(scales.min()) ** 2 + ROUNDING * system.diagonal
                self._factors = self._factors or system.factorise(ridge)
                step, converged = system.solve(ridge, self._factors)
                trial = system.moved(step)
                trial_misses = residuals(trial, fit_points).abs()
                if _cost(trial_misses, scales) < cost:
                    gain = 1 - _cost(trial_misses, scales) / cost
                    network, misses, damping = trial, trial_misses, max(damping / 3, 1.0)
                    break
                damping *= 10
            bulk, most = float(misses.median()), float(misses.quantile(0.98))
            stale = not converged and len(self._factors) == 1 and gain < 0.5 and bulk > floor
            # Far from the solution every step changes the equations, so old factors are not worth trying.
            if stale or (bulk > self.settings.far_miss and len(self._factors) == 1):
                self._factors = []
            # While the points far out are still being pulled in, the scale waits for them.
            cooled = max(
                3 * bulk,
                float(misses.quantile(self.settings.bulk)),
                min(scale / self.settings.cooling, most) if gain < 0.3 else scale / self.settings.cooling,
            )
            if scale < floor or (gain < 0.05 and not stale and cooled > scale / 1.5):
                break
            scale = min(scale, cooled)
        # Points that no weight can reach may have cost more precision than the steps won back.
        scales = (3 * fit_points.error).clamp_min(
            min(scale, 3 * float(first_misses.quantile(self.settings.bulk)))
        )
        return network if _cost(misses, scales) <= _cost(first_misses, scales) else start


def _cost(misses: Tensor, scales: Tensor) -> float:
    return float((misses / scales).square().log1p().mean()) + TINY


class _Linearised:
    """The weighted Jacobian of the residuals. A layer's part is, per point, its pull times its input."""

    def __init__(
        self, network: SubspaceNetwork, fit_points: FitPoints, root_weight: Tensor, settings: FitSettings
    ) -> None:
        self.network, self.settings = network, settings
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
        self.sizes = [pull.shape[1] * inputs.shape[1] for pull, inputs in self.parts]
        self.diagonal = torch.cat([(pull.T**2 @ inputs**2).flatten() for pull, inputs in self.parts])

    def moved(self, step: Tensor) -> SubspaceNetwork:
        changes = step.split(self.sizes)
        layers = tuple(
            layer + torch.nn.functional.pad(change, (0, layer.numel() - len(change))).view_as(layer)
            for layer, change in zip(self.network.layers, changes, strict=False)
        )
        slope = (
            min(max(self.network.slope + float(changes[-1]), 1e-6), 1 - 1e-6) if self.network.slope else 0.0
        )
        return replace(self.network, layers=layers, slope=slope)

    def solve(self, ridge: Tensor, factors: list[Tensor]) -> tuple[Tensor, bool]:
        """The damped Gauss–Newton step, and whether conjugate gradients converged on it."""

        def precondition(vector: Tensor) -> Tensor:
            pieces = zip(factors, vector[:, None].split([len(factor) for factor in factors]), strict=True)
            solve = torch.linalg.solve_triangular
            return torch.cat(
                [solve(f.T, solve(f, piece, upper=False), upper=True)[:, 0] for f, piece in pieces]
            )

        rest = -self._transposed(self.residual)
        step, direction = torch.zeros_like(rest), precondition(rest)
        energy = start = rest @ direction
        for _ in range(self.settings.gradient_steps * (1 if len(factors) == 1 else 3)):
            if not energy > self.settings.step_accuracy**2 * start:
                return step, True
            image = self._transposed(self._times(direction)) + ridge * direction
            length = energy / (direction @ image)
            step, rest = step + length * direction, rest - length * image
            eased = precondition(rest)
            energy, previous = rest @ eased, energy
            direction = eased + energy / previous * direction
        return step, False

    def factorise(self, ridge: Tensor) -> list[Tensor]:
        """Cholesky factors of the diagonal blocks of the normal equations. Blocks end between neurons."""
        transposed = [(pulls.T.contiguous(), inputs.T.contiguous()) for pulls, inputs in self.parts]
        neurons = [(pull, inputs) for pulls, inputs in transposed for pull in pulls]
        blocks: list[list[tuple[Tensor, Tensor]]] = [[]]
        for neuron in neurons:
            if sum(len(inputs) for _, inputs in [*blocks[-1], neuron]) > self.settings.block and blocks[-1]:
                blocks.append([])
            blocks[-1].append(neuron)
        factors = []
        for block, own in zip(blocks, ridge.split([sum(len(x) for _, x in b) for b in blocks]), strict=True):
            gram = torch.diag(own + TINY)
            columns = gram.new_empty(len(gram), min(4 * PANEL, len(self.residual)))
            for start in range(0, len(self.residual), 4 * PANEL):
                rows = slice(start, start + 4 * PANEL)
                jacobian = columns[:, : len(self.residual[rows])]  # transposed
                pieces = jacobian.split([len(inputs) for _, inputs in block])
                for (pull, inputs), piece in zip(block, pieces, strict=True):
                    torch.mul(pull[rows], inputs[:, rows], out=piece)
                for low in range(0, len(gram), PANEL):
                    high = low + PANEL
                    gram[low:high, low:].addmm_(jacobian[low:high], jacobian[low:].T)
            factor, failed = torch.linalg.cholesky_ex(gram.T)
            factors.append(torch.diag(gram.diagonal().sqrt()) if failed else factor)
        return factors

    def _times(self, vector: Tensor) -> Tensor:
        pieces = zip(self.parts, vector.split(self.sizes), strict=True)
        return torch.stack(
            [((pull @ piece.view(pull.shape[1], -1)) * x).sum(1) for (pull, x), piece in pieces]
        ).sum(0)

    def _transposed(self, vector: Tensor) -> Tensor:
        return torch.cat([((pull * vector[:, None]).T @ inputs).flatten() for pull, inputs in self.parts])
