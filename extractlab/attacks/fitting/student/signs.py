"""Turns round the units that have settled on the mirror image of one of the victim's neurons."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from extractlab.attacks.fitting.student.network import Activation, Network
from extractlab.attacks.fitting.student.pruning import eliminate, inverse_of, sensitivity


def unflipped(network: Network, x: Tensor, tolerance: float) -> Network:
    """The network with each unit turned round whose mirror image fits, and without those that made up for it.

    For each activation but tanh, f(z) - f(-z) is linear. So a unit may settle with the wrong sign, and others
    carry the difference. Given a linear path past the layer, these drop out, and the path shows the signs.
    """
    if network.activation is Activation.TANH:
        return network
    network, linear = network.to(torch.float64), 1 + network.slope
    for depth in reversed(range(len(network.widths))):
        inputs, _ = network.trace(x)
        layers, hidden, below = list(network.layers), inputs[depth + 1], pad(inputs[depth], (0, 1), value=1.0)
        width, effect = hidden.shape[1], sensitivity(network, hidden, depth + 1)
        outgoing = torch.cat(
            [layers[depth + 1][:-1], pad(layers[depth + 1][-1:], (0, 0, below.shape[1] - 1, 0))]
        )
        kept, outgoing = eliminate(torch.cat([hidden, below], dim=1), outgoing, width, effect, tolerance)
        units = kept[kept < width]
        incoming, outgoing, path = layers[depth][:, units], outgoing[: len(units)], outgoing[len(units) :]
        # Turning unit i round adds (1 + slope) z_i v_i to the path. Find the set that cancels it.
        spread = torch.cov(below[:, :-1].T, correction=0).reshape(len(path) - 1, -1)
        normal = (incoming[:-1].T @ spread @ incoming[:-1]) * (outgoing @ effect @ outgoing.T)
        right = ((incoming[:-1].T @ spread @ path[:-1]) * (outgoing @ effect)).sum(dim=1)
        flips = -inverse_of(normal) @ right / linear > 0.5
        path = path + linear * incoming[:, flips] @ outgoing[flips]
        incoming = torch.where(flips, -incoming, incoming)
        layers[depth], layers[depth + 1] = _with_path(incoming, outgoing, path, below, effect, tolerance)
        network = network.with_layers(layers)
    return network


def _with_path(
    incoming: Tensor, outgoing: Tensor, path: Tensor, below: Tensor, effect: Tensor, tolerance: float
) -> tuple[Tensor, Tensor]:
    """Two layers in which units that are always on carry what is left of the linear `path`, (m + 1, w)."""
    values, vectors = torch.linalg.eigh(effect)
    carried = below @ path
    mean = carried.mean(dim=0)
    left, sizes, _ = torch.linalg.svd(
        (carried - mean) @ vectors * values.clamp(min=0).sqrt(), full_matrices=False
    )
    signals = left[:, sizes / len(below) ** 0.5 > 3 * tolerance] * len(below) ** 0.5  # (n, r), of unit spread
    on = signals - 2 * signals.amin(dim=0) + 4  # far enough from zero for any activation to be linear
    weights = inverse_of(below.T @ below) @ (below.T @ on)
    carriers = signals.T @ (carried - mean) / len(below)
    bias = mean - on.mean(dim=0) @ carriers
    return torch.cat([incoming, weights], dim=1), torch.cat([outgoing, carriers, bias[None]])
