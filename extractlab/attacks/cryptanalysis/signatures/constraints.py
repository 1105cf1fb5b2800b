"""What a dual point says about the row of the neuron that made it, and what several say together.

A dual says that the neuron is zero there, and that its gradient lies in the plane of the two normals.
Both are linear constraints on the row. Each is divided by its error, and the row has a Gaussian
prior. Coordinates that no dual has seen then simply keep their prior spread.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TensorTable, identity, unit
from extractlab.attacks.cryptanalysis.boundary.duals import Duals
from extractlab.attacks.cryptanalysis.prefix import LocalFeatures, with_bias
from extractlab.attacks.cryptanalysis.settings import SignatureSettings

# The spread of a weight that no dual has seen, where those seen are about 1. Trained weights have heavy
# tails.
PRIOR = 3.0
# Tests form Gram matrices, which square the constraints: beyond this, float64 would lose the prior.
ERROR_FLOOR = 3e-7
POINT_ERROR_FLOOR = 1e-12  # the same for a solve by QR, which does not square them
LEAST_BEND = 0.15  # limits how much tighter `sharpening` makes a test


@dataclass(frozen=True)
class Signatures(TensorTable):
    """Partial signatures of n duals over m features and the constant."""

    dual: Tensor  # (n,) index among all duals
    constraints: Tensor  # (n, r + 1, m + 1): the last row is the position
    sharpness: Tensor  # (n,) how much more precise the position is than ERROR_FLOOR lets it show
    plane: Tensor  # (n, 2, m + 1): maps a row to its gradient along the mean normal and along the bend
    lifted: Tensor  # (n, 2, m + 1): the smallest rows whose gradients are those two directions
    half_angle: Tensor  # (n,) between the normals
    bend_noise: Tensor  # (n,) the share of the constraints' variance that grows with the bend's gradient
    size: Tensor  # (n,) the length of a typical row's gradient
    faint: Tensor  # (n,) a gradient shorter than this could not have made the bend
    information: Tensor  # (n,) minus the log-probability that a random row meets the constraints

    @classmethod
    def of(
        cls, index: Tensor, duals: Duals, local: LocalFeatures, settings: SignatureSettings
    ) -> "Signatures":
        """The signatures of `duals`, which are those numbered `index`. `local` holds their features."""
        plane, gradient = duals.plane(), local.gradient
        size = gradient.flatten(1).norm(dim=1)  # the length of a typical row's gradient
        own_error = (
            settings.error_margin
            * duals.plane_error
            * torch.where(duals.inferred, settings.inferred_penalty, 1.0)
        )
        plane_error = torch.hypot(
            size * own_error.clamp_min(ERROR_FLOOR), local.gradient_variance.sum(1).sqrt()
        )
        features = with_bias(local.value)
        length = features.norm(dim=1)
        exact_error = torch.hypot(
            settings.error_margin * size * duals.point_error, local.value_variance.sum(1).sqrt()
        )
        exact_error = exact_error.maximum(POINT_ERROR_FLOOR * length)
        point_error = exact_error.maximum(ERROR_FLOOR * length)

        within = plane @ gradient
        constraints = gradient.new_zeros(len(gradient), gradient.shape[1] + 1, gradient.shape[2] + 1)
        off_plane = gradient.baddbmm(plane.mT, within, alpha=-1)
        constraints[:, :-1, :-1] = off_plane.div_(plane_error[:, None, None])
        constraints[:, -1] = features / point_error[:, None]

        lifted = within
        if not local.is_input:
            gram = gradient.mT @ gradient
            gram.diagonal(dim1=1, dim2=2).add_(1e-11 * size[:, None] ** 2)
            lifted = _solved(torch.linalg.cholesky_ex(gram.mT).L, within.mT).mT
        lifted = torch.cat([lifted, -(lifted @ local.value[:, :, None]) / features[:, -1:, None]], 2)
        half_angle = ((duals.after - duals.before).norm(dim=1) / 2).clamp_max(1).asin()
        bend_noise = (size * own_error / plane_error) ** 2
        faint = torch.maximum(settings.least_gradient * size, 5 * plane_error)
        information = information_of(constraints)
        return cls(
            index,
            constraints,
            point_error / exact_error,
            _pad(within),
            lifted,
            half_angle,
            bend_noise,
            size,
            faint,
            information,
        )

    def sharpening(self, row: Tensor, duals: Tensor) -> Tensor:
        """What to multiply χ² by, now that the row is known. Rows broadcast against `duals`.

        Only the bend's direction is noisy, so a gradient that lies mostly along the normals must fit more
        tightly.
        """
        bend = (self.plane[duals, 1] * row).sum(-1) / self.size[duals]
        noise = self.bend_noise[duals]
        return 1 / (1 - noise + noise * bend.square().clamp(LEAST_BEND**2, 4))


@dataclass(frozen=True)
class RowPosterior(TensorTable):
    """Estimates of n rows, of length about √(known coordinates), with errors of `spread` times N(0, 1)."""

    row: Tensor  # (n, m + 1)
    spread: Tensor  # (n, m + 1, m + 1)


def row_posterior(constraints: Tensor, lead: Tensor) -> RowPosterior:
    """The posterior of n rows, each under (c, m + 1) `constraints`, with `lead` · row fixed and positive.

    Constraints alone would be met best by the zero row. `lead` is any functional that the true row does not
    zero.
    """
    prior = identity(lead.shape[1], lead).expand(len(lead), -1, -1)
    upper = torch.linalg.qr(torch.cat([constraints, prior / PRIOR], 1), mode="r").R
    factor = torch.linalg.solve_triangular(upper, prior, upper=True)
    direction = unit(lead[:, None] @ factor)
    row = factor @ direction.mT
    spread = factor - row @ direction
    known = (lead.shape[1] - spread.square().sum((1, 2)) / PRIOR**2).clamp_min(1)
    return RowPosterior(unit(row[:, :, 0]) * known.sqrt()[:, None], spread)


def misfit(row: Tensor, spread: Tensor, constraints: Tensor) -> tuple[Tensor, Tensor]:
    """χ² of (..., c, m + 1) `constraints` under a posterior, and the information that its spread absorbs.

    `row` is (..., m + 1) and `spread` (..., m + 1, q). Leading axes broadcast.
    """
    residual, freedom = constraints @ row[..., None], constraints @ spread
    factor = _gram_factor(freedom)
    shift = _solved(factor, freedom.mT @ residual)
    # Summed from the residuals, since the closed form would subtract two numbers near 1e13.
    chi_square = (residual - freedom @ shift).square().sum((-1, -2)) + shift.square().sum((-1, -2))
    return chi_square.nan_to_num(torch.inf), _half_log_det(factor)


def information_of(constraints: Tensor) -> Tensor:
    """Minus the log-probability that a random row of the usual length meets the constraints, up to a
    constant."""
    return _half_log_det(_gram_factor(constraints))


def along_a_normal(mean: Tensor, bend: Tensor, half_angle: Tensor) -> Tensor:
    """Whether a gradient with these parts in a dual's plane is one of its two normals.

    Two duals that merely share a patch, or a pattern of the deeper layers, match in exactly that way.
    """
    off = (bend.abs() * half_angle.cos() - mean.abs() * half_angle.sin()).abs()
    return off <= 0.05 * torch.hypot(mean, bend)


def _pad(gradients: Tensor) -> Tensor:
    return torch.nn.functional.pad(gradients, (0, 1))


def _gram_factor(matrices: Tensor) -> Tensor:
    gram = matrices.mT @ matrices
    gram.diagonal(dim1=-2, dim2=-1).add_(1)
    return torch.linalg.cholesky_ex(gram.mT).L  # the transpose is already in LAPACK's order


def _solved(factor: Tensor, right: Tensor) -> Tensor:
    """What `torch.cholesky_solve` gives, without its copy of every factor."""
    solve = torch.linalg.solve_triangular
    return solve(factor.mT, solve(factor, right, upper=False), upper=True)


def _half_log_det(factor: Tensor) -> Tensor:
    return factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
