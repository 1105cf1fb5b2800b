"""Adding the neurons that a fitted copy still lacks, where its residuals point to them."""

from dataclasses import replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TINY, Draws, identity, unit
from extractlab.attacks.cryptanalysis.boundary.duals import Duals
from extractlab.attacks.cryptanalysis.frame import magnitude
from extractlab.attacks.cryptanalysis.prefix import BIAS, with_bias
from extractlab.attacks.cryptanalysis.reconstruction.fit import FitPoints, residuals
from extractlab.attacks.cryptanalysis.reconstruction.network import SubspaceNetwork
from extractlab.attacks.cryptanalysis.settings import GrowthSettings
from extractlab.models.descent import Adam, minimise


def grown(
    network: SubspaceNetwork, fit_points: FitPoints, duals: Duals, draws: Draws, settings: GrowthSettings
) -> tuple[SubspaceNetwork, list[int]]:
    """The network with a few more neurons, and the hidden layer of each.

    Candidates start as the bends of `duals`, and climb towards explaining more of the residuals.
    """
    fit_points = (
        fit_points[draws.integers(len(fit_points), settings.points)]
        if len(fit_points) > settings.points
        else fit_points
    )
    misses = residuals(network, fit_points)
    scale = misses.abs().quantile(0.9).clamp_min(TINY)
    misses = (misses / scale).clamp(-3, 3)
    trace, inputs = (
        network.trace(fit_points.point, fit_points.classes),
        network.activations(fit_points.point)[0],
    )
    size = magnitude(fit_points.point)[:, None]
    duals = duals[draws.integers(len(duals), settings.candidates)]
    found = []
    for depth, (features, jacobian) in enumerate(_linearised(network, duals.point)):
        gram = jacobian.mT @ jacobian
        gram = gram + 1e-3 * (gram.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + TINY) * identity(
            gram.shape[1], gram
        )
        weights = unit(torch.linalg.solve(gram, (duals.plane()[:, 1:] @ jacobian)[:, 0]))
        rows = torch.cat([weights, -(weights * features).sum(1, keepdim=True) / BIAS], 1)
        # What the next layer can do with a new feature: the few strongest patterns of its pulls.
        pulls = trace.pulls[depth + 1] / trace.gradient.norm(dim=1, keepdim=True).clamp_min(TINY)
        left, strengths, _ = torch.linalg.svd(pulls.nan_to_num(0.0, 0.0, 0.0), full_matrices=False)
        pulls = left[:, strengths > 0.05 * strengths[0]][:, :12]
        found += [
            (score, depth, row)
            for score, row in _best_rows(rows, with_bias(inputs[depth]) / size, pulls, misses, settings)
        ]
    chosen = sorted(found, key=lambda candidate: -candidate[0])[: settings.new_neurons]
    # From the top down, so that the layers below still have the features that the rows were made for.
    for _, depth, row in sorted(chosen, key=lambda candidate: -candidate[1]):
        network = _with_neuron(network, depth, row, draws, settings)
    return network, [depth for _, depth, _ in chosen]


def _linearised(network: SubspaceNetwork, points: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each hidden layer's inputs at the points, (n, m), and their Jacobian, (n, r, m)."""
    inputs, gains = network.activations(points)
    jacobians = [identity(points.shape[1], points).expand(len(points), -1, -1)]
    for layer, gain in zip(network.layers[:-2], gains, strict=False):
        jacobians.append(jacobians[-1] @ layer[:, :-1].T * gain[:, None])
    return list(zip(inputs, jacobians, strict=False))


def _best_rows(
    rows: Tensor, inputs: Tensor, pulls: Tensor, misses: Tensor, settings: GrowthSettings
) -> list[tuple[float, Tensor]]:
    """The rows whose kink, beyond what is linear in `inputs`, explains most of the `misses`."""
    inputs, pulls, misses, rows = inputs.float(), pulls.float(), misses.float(), rows.float()
    left, strengths, _ = torch.linalg.svd(inputs, full_matrices=False)
    linear = left[:, strengths > 1e-4 * strengths[0]]

    def kinks(rows: Tensor) -> Tensor:
        values = (inputs @ rows.T).abs()
        return values - linear @ (linear.T @ values)

    def scores(rows: Tensor) -> Tensor:
        values = kinks(rows)
        return (((pulls.T * misses) @ values).square() / (pulls.T.square() @ values.square() + 1e-12)).sum(0)

    rows = rows[scores(rows).topk(min(4 * settings.new_neurons, len(rows))).indices].requires_grad_()
    rate = settings.ascent_rate / rows.shape[1] ** 0.5
    minimise(lambda: -scores(rows).log1p().sum(), Adam([rows]), [()] * settings.ascent_steps, lambda _: rate)
    rows = rows.detach()
    score, shapes = scores(rows).nan_to_num(0.0), unit(kinks(rows).T)
    kept: list[int] = []
    for index in score.argsort(descending=True).tolist():
        if score[index] > 0 and not ((shapes[kept] @ shapes[index]).abs() > settings.similar).any():
            kept.append(index)
    # A neuron is added as off on its commoner side.
    rows = rows * -(inputs @ rows.T).median(0).values.sign()[:, None]
    return [(float(score[index]), rows[index].double()) for index in kept]


def _with_neuron(
    network: SubspaceNetwork, depth: int, row: Tensor, draws: Draws, settings: GrowthSettings
) -> SubspaceNetwork:
    """Put `row` first in its layer. Layers above that pass all inputs through pass the new one too."""
    layers, persistent, free = list(network.layers), list(network.persistent), network.free_rows()
    layers[depth] = torch.cat([row[None], layers[depth]])
    place = 0
    for above in range(depth + 1, len(layers)):
        layer = layers[above]
        column = (
            settings.first_weight
            * draws.normal(len(layer), 1)
            * layer[:, :-1].square().mean(1, keepdim=True).sqrt()
        )
        layer = layers[above] = torch.cat([layer[:, :place], column, layer[:, place:]], 1)
        if free[above] == len(layer):
            break
        layers[above] = torch.cat([layer[: free[above]], identity(layer.shape[1], layer)[:-1]])
        persistent[above] += 1
        place += free[above]
    return replace(network, layers=tuple(layers), persistent=tuple(persistent))
