"""The span of the first layer's rows that have not been found yet, which makes normals cheaper meanwhile.

Write a normal as a combination of the known rows plus a rest that is orthogonal to them. The rest comes from
the missing rows alone. So where a known neuron is off, its coefficient also comes from them alone, and is a
linear function of the rest. One regression for each known neuron gives both its sign and that function.
"""

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import batches, identity
from extractlab.attacks.cryptanalysis.boundary.duals import Segments
from extractlab.attacks.cryptanalysis.prefix import EstimatedLayer, with_bias
from extractlab.attacks.cryptanalysis.settings import PersistentSettings
from extractlab.attacks.cryptanalysis.signs.orientation import Orientation


def with_missing_rows(
    layer: EstimatedLayer, segments: Segments, settings: PersistentSettings
) -> EstimatedLayer | None:
    """The first `layer` with its signs, and that span as persistent units. None if no normal shows them."""
    weights, normals = layer.rows[:, :-1], segments.normal
    if not 0 < len(weights) < weights.shape[1]:
        return None
    error = float(torch.hypot(segments.error.median(), layer.spread.norm(dim=2).median()))
    shares = normals @ torch.linalg.pinv(weights)
    _, sizes, axes = torch.linalg.svd(normals - shares @ weights, full_matrices=False)
    axes = axes[sizes > settings.margin * error * len(normals) ** 0.5]
    if not 0 < len(axes) <= settings.most_missing * weights.shape[1]:
        return None
    above = with_bias(segments.middle()) @ layer.rows.T > 0
    (slopes_above, miss_above), (slopes_below, miss_below) = (
        _regression(normals @ axes.T, shares, side, settings.margin * error) for side in (above, ~above)
    )
    off_below = miss_below <= miss_above
    if (torch.minimum(miss_above, miss_below) > settings.margin * error).any():
        return None
    span = axes + torch.where(off_below[:, None], slopes_below, slopes_above).T @ weights
    signs = torch.where(off_below, 1.0, -1.0).double()
    return Orientation(signs, torch.linalg.qr(span.T).Q.T).applied(layer).without_errors()


def _regression(rest: Tensor, shares: Tensor, side: Tensor, untested: float) -> tuple[Tensor, Tensor]:
    """Fit each column of `shares`, (s, n), to the `rest`, (s, u), on its own `side`, (s, n) bool.

    Returns the slopes, (n, u), and the typical miss, (n,). That is `untested` with too few rows to tell.
    """
    parts = batches(side.shape[1], rest.numel())
    gram = torch.cat([(rest.T * side.T[part, None]) @ rest for part in parts])
    ridge = 1e-14 * len(rest) * identity(rest.shape[1], rest)
    slopes = torch.linalg.solve(gram + ridge, (shares * side).T @ rest)
    miss = (shares - rest @ slopes.T).abs().masked_fill(~side, torch.nan).nanmedian(0).values
    return slopes, torch.where(side.sum(0) > 3 * rest.shape[1] + 8, miss, untested)
