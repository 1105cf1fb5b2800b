"""Where geometry stalls: keep the layers that it found, and train the rest from labels."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from extractlab.cryptanalysis.arrays import Draws
from extractlab.cryptanalysis.boundary import View
from extractlab.cryptanalysis.candidate import Copy
from extractlab.cryptanalysis.network import Network, affine
from extractlab.cryptanalysis.prefix import Prefix
from extractlab.oracle import BudgetSpent

WIDTH = 96
SCALES = (1.0, 1.0, 1.0, 3.0)
PHASES = 4  # the first asks about random inputs, the others about the student's own boundary
BATCH = 256
RATE = 5e-3


def train_tail(view: View, basis: Tensor, prefix: Prefix, labels: int, steps: int, draws: Draws) -> Copy:
    """Spend up to `labels` queries and `steps` steps of Adam on the layers above `prefix`."""
    frame = view.frame
    features: list[Tensor] = []
    answers: list[Tensor] = []

    def ask(points: Tensor) -> None:
        answers.append(view(points))
        features.append(prefix.features(frame.clip(points) @ basis).float())

    for start in range(0, labels // PHASES + 1, 4096):
        ask(frame.sample(min(4096, labels // PHASES + 1 - start), SCALES, draws))
    x = torch.cat(features)
    mean, spread = x.mean(0), x.std(0, correction=0).clamp_min(1e-3)
    classes = int(torch.cat(answers).max()) + 1
    layers = [
        _initial(WIDTH, x.shape[1], draws),
        _initial(WIDTH, WIDTH, draws),
        _initial(classes, WIDTH, draws),
    ]
    copy = Copy(Network((), (), 0.0), frame, basis)
    for phase in range(PHASES):
        x, y = (torch.cat(features) - mean) / spread, torch.cat(answers)
        known = y < classes
        _adam(layers, x[known], y[known], prefix.slope, steps // PHASES, RATE / 2**phase, draws)
        first = layers[0].detach().double()
        weight = first[:, :-1] / spread
        first = torch.cat([weight, first[:, -1:] - weight @ mean.double()[:, None] / 4], 1)
        tail = (first, *(layer.detach().double() for layer in layers[1:]))
        persistent = (*(layer.persistent for layer in prefix.layers), 0, 0)
        copy = replace(
            copy, network=Network((*(layer.rows for layer in prefix.layers), *tail), persistent, prefix.slope)
        )
        if phase < PHASES - 1:
            with suppress(BudgetSpent):
                near = copy.boundary(labels // PHASES // 4, SCALES, draws)
                for _ in range(4):
                    ask(
                        near.point
                        + 0.3
                        / 2**phase
                        * (draws.normal(len(near), 1) * near.across + draws.normal(*near.point.shape))
                    )
    return copy


def _initial(width: int, fan_in: int, draws: Draws) -> Tensor:
    return (draws.normal(width, fan_in + 1) / (fan_in + 16) ** 0.5).float().requires_grad_()


def _adam(
    layers: list[Tensor], x: Tensor, y: Tensor, slope: float, steps: int, rate: float, draws: Draws
) -> None:
    optimiser = torch.optim.Adam(layers, rate, fused=True)
    with torch.enable_grad():
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = rate * min(1, 2 * (1 - step / steps))
            rows = draws.integers(len(x), BATCH)
            hidden = x[rows]
            for layer in layers[:-1]:
                hidden = torch.nn.functional.leaky_relu(affine(hidden, layer), slope)
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(4 * affine(hidden, layers[-1]), y[rows]).backward()
            optimiser.step()
