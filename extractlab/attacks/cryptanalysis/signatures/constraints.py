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
from extractlab.attacks.cryptanalysis.jacobians import Jacobians
from extractlab.attacks.cryptanalysis.prefix import LocalFeatures, with_bias
from extractlab.attacks.cryptanalysis.settings import SignatureSettings

# The spread of a weight that no dual has seen, where those seen are about 1. Trained weights have heavy
# tails.
PRIOR = 3.0
# Tests form Gram matrices, which square the constraints: beyond this, float64 would lose the prior.
ERROR_FLOOR = 3e-7
POINT_ERROR_FLOOR = 1e-12  # the same for a solve by QR, which does not square them
GRAM_ROUNDING = 1e-15  # relative to the diagonal
LEAST_BEND = 0.15  # limits how much tighter `sharpening` makes a test


@dataclass(frozen=True)
class Signatures(TensorTable):
    """Partial signatures of n duals over m features and the constant.

    A dual's constraints are an (r + 1, m + 1) matrix. They are formed only when needed, a few at a time.
    """

    dual: Tensor  # (n,) index among all duals
    jacobian: Jacobians
    normals: Tensor  # (n, 2, r): an orthonormal basis of the plane, the mean normal and the bend
    plane_error: Tensor  # (n,) by which the constraints on the gradient are divided
    position: Tensor  # (n, m + 1): the last constraint, that the row is zero at the dual
    sharpness: Tensor  # (n,) how much more precise the position is than ERROR_FLOOR lets it show
    plane: Tensor  # (n, 2, m + 1): maps a row to its gradient along the mean normal and along the bend
    weight: Tensor  # (n, m): how strongly the constraints on the gradient bear on each feature
    half_angle: Tensor  # (n,) between the normals
    bend_noise: Tensor  # (n,) the share of the constraints' variance that grows with the bend's gradient
    size: Tensor  # (n,) the length of a typical row's gradient
    faint: Tensor  # (n,) a gradient shorter than this could not have made the bend

    @classmethod
    def of(
        cls, index: Tensor, duals: Duals, local: LocalFeatures, settings: SignatureSettings
    ) -> "Signatures":
        """The signatures of `duals`, which are those numbered `index`. `local` holds their features."""
        normals, size = duals.plane(), local.squared_length.sum(1).sqrt()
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
        return cls(
            dual=index,
            jacobian=local.jacobian,
            normals=normals,
            plane_error=plane_error,
            position=features / point_error[:, None],
            sharpness=point_error / exact_error,
            plane=_pad(local.jacobian.along(normals)),
            weight=local.squared_length.sqrt() / plane_error[:, None],
            half_angle=((duals.after - duals.before).norm(dim=1) / 2).clamp_max(1).asin(),
            bend_noise=(size * own_error / plane_error) ** 2,
            size=size,
            faint=torch.maximum(settings.least_gradient * size, 5 * plane_error),
        )

    @property
    def constraint_numbers(self) -> int:
        """The size of one dual's constraints, or of their Gram matrix if that is larger."""
        return (max(self.jacobian.rank, self.jacobian.features) + 1) * (self.jacobian.features + 1)

    def constraints(self, duals: Tensor) -> Tensor:
        """The constraints of the `duals`, (c,), written out: (c, r + 1, m + 1). The last is the position."""
        gradient = self.jacobian[duals].dense()
        off_plane = gradient.baddbmm(self.normals[duals].mT, self.plane[duals, :, :-1], alpha=-1)
        constraints = gradient.new_zeros(len(duals), gradient.shape[1] + 1, gradient.shape[2] + 1)
        constraints[:, :-1, :-1] = off_plane.div_(self.plane_error[duals, None, None])
        constraints[:, -1] = self.position[duals]
        return constraints

    def chi_square(self, row: Tensor, duals: Tensor) -> Tensor:
        """How badly the `duals`, (c,), fit a `row` that is taken to be exact: (c,)."""
        gradient, normals = self.jacobian[duals].gradients(row[None, :-1]), self.normals[duals]
        off_plane = (gradient - gradient @ normals.mT @ normals)[:, 0].norm(dim=1) / self.plane_error[duals]
        return off_plane.square() + (self.position[duals] @ row).square()

    def joint_planes(self, duals: Tensor) -> Tensor:
        """One square matrix, (m + 1, m + 1), that says of a row's gradient what all the `duals` do.

        It includes a sliver of the prior, without which rounding could make its Gram matrix indefinite.
        """
        scale = 1 / self.plane_error[duals]
        within = (self.plane[duals] * scale[:, None, None]).flatten(0, 1)
        gram = torch.nn.functional.pad(self.jacobian[duals].summed_gram(scale), (0, 1, 0, 1))
        gram = gram.addmm_(within.T, within, alpha=-1)
        gram.diagonal().mul_(1 + GRAM_ROUNDING).add_(0.01 / PRIOR**2)
        factor, failed = torch.linalg.cholesky_ex(gram, upper=True)
        if not failed:
            return factor
        squares, axes = torch.linalg.eigh(gram)
        return squares.clamp_min(0).sqrt()[:, None] * axes.T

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
    shift = solved(factor, freedom.mT @ residual)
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


def solved(factor: Tensor, right: Tensor) -> Tensor:
    """What `torch.cholesky_solve` gives, without its copy of every factor."""
    solve = torch.linalg.solve_triangular
    return solve(factor.mT, solve(factor, right, upper=False), upper=True)


def _half_log_det(factor: Tensor) -> Tensor:
    return factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
