"""A layer's signs from the rows of the next one, for a layer whose normals have no room to show them.

Such a layer passes its inputs through. Since relu(−z) = relu(z) − z, a next-layer row makes up for each wrong
sign with a known multiple of that row on the inputs, and otherwise leaves the inputs alone. Each row gives
linear equations for which signs are wrong, in the directions in which it is known. So, unlike the test in
`consistency.py`, this needs no row that is known whole.
"""

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import identity, unit
from extractlab.attacks.cryptanalysis.prefix import EstimatedLayer
from extractlab.attacks.cryptanalysis.settings import PersistentSettings


def proven_signs(
    weights: Tensor, vague: Tensor, above: EstimatedLayer, settings: PersistentSettings
) -> Tensor | None:
    """±1 for each of the (n, m) `weights`, or 0 if no row of the layer `above` tells.

    `vague`, (m,) bool, marks the inputs on which some of the weights are guessed. None if signs alone do not
    explain the rows above, as when a neuron is missing.
    """
    count, eye = len(weights), identity(weights.shape[1], weights)
    designs, targets = [], []
    for row, spread in zip(above.rows, above.spread, strict=True):
        unsure = spread[:count].norm(dim=1) > settings.sure_weight
        unknown = torch.cat([spread[count:-1], unit(weights[unsure]).T, eye[:, vague]], 1)
        axes, sizes, _ = torch.linalg.svd(unknown, full_matrices=False)
        known = axes[:, sizes < settings.sure_weight].T
        designs.append(known @ (weights.T * row[:count] * ~unsure))
        targets.append(-known @ row[count:-1])
    design, target = torch.cat(designs), torch.cat(targets)
    if len(target) < 2 * count:
        return None
    # A few of the rows are false, so the equations that they give are weighted down.
    scale = torch.ones_like(target)
    for _ in range(settings.reweightings):
        inverse = torch.linalg.inv(
            (design.T * scale) @ design + settings.sure_weight**2 * identity(count, eye)
        )
        wrong = inverse @ ((design.T * scale) @ target)
        miss = (design @ wrong - target).abs()
        scale = 1 / (1 + (miss / miss.median().clamp_min(settings.sure_weight)).square())
    told = inverse.diagonal().sqrt() * settings.sure_weight < settings.sign_error
    clear = torch.minimum(wrong.abs(), (wrong - 1).abs()) < settings.sign_error
    if miss.median() > settings.sure_weight or (told & clear).double().mean() < settings.complete_share:
        return None
    return torch.where(told & clear, 1 - 2 * wrong.round(), 0.0)


def needed_span(weights: Tensor, vague: Tensor, signs: Tensor) -> Tensor:
    """What the layer must still pass on: its `vague` inputs, and the rows whose `signs` are 0. (p, m)."""
    rows = torch.cat([identity(weights.shape[1], weights)[vague], weights[signs == 0] * ~vague])
    return torch.linalg.qr(rows.T).Q.T
